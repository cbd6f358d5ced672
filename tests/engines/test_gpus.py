"""Cards are known by the names that people and nvidia-smi use, and the rest are said to be unknown."""

import pytest

import ckptfix
from tests.support import EXAMPLE, NEMOTRON, codes, run_cli

GIB, MIB = 1 << 30, 1 << 20


def verify(**options):
    return ckptfix.verify(NEMOTRON, quick=True, **options)


@pytest.mark.parametrize(
    ("name", "gpu", "gib"),
    [
        ("a100-40gb", "sm80", 40),
        ("NVIDIA A100-SXM4-40GB", "sm80", 40),
        ("NVIDIA A100 80GB PCIe", "sm80", 80),
        ("NVIDIA H100 80GB HBM3", "sm90", 80),
        ("NVIDIA H100 NVL", "sm90", 94),
        ("NVIDIA H20", "sm90", 96),
        ("H200", "sm90", 140),
        ("NVIDIA GH200 480GB", "sm90", 96),
        ("RTX PRO 4500", "sm120", 32),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "sm120", 96),
        ("NVIDIA GeForce RTX 5090", "sm120", 32),
        ("NVIDIA RTX 6000 Ada Generation", "sm89", 48),
        ("NVIDIA RTX A6000", "sm86", 48),
        ("NVIDIA A10G", "sm86", 22),
        ("NVIDIA L4", "sm89", 22),
        ("l40s", "sm89", 45),
        ("gb10", "sm121", 120),
        ("Jetson AGX Thor", "sm110", 122),
        ("t4", "sm75", 15),
        ("Tesla T4", "sm75", 15),
    ],
)
def test_a_card_is_known_by_its_names(name, gpu, gib):
    report = verify(gpu=name)
    assert (report.deployment.gpu, round(report.memory.gpu_bytes / GIB)) == (gpu, gib)


@pytest.mark.parametrize(("size", "expected"), [("80GB", 80 * GIB), ("24", 24 * GIB), ("81559MiB", 81559 * MIB)])
def test_a_size_can_be_given_for_any_card(size, expected):
    assert verify(gpu="sm89").memory.fits is None
    assert [verify(gpu=gpu, gpu_memory=size).memory.gpu_bytes for gpu in ("sm89", "h200")] == [expected] * 2


@pytest.mark.parametrize("options", [{"gpu": "h1000x"}, {"gpu": "h100,,b200"}, {"gpu_memory": "a lot"}])
def test_nonsense_is_a_usage_error(options):
    with pytest.raises(ckptfix.CkptfixError, match="--gpu") as failure:
        verify(**options)
    assert failure.value.exit_code == 2


@pytest.mark.parametrize(
    ("answer", "tp", "name", "mib"),
    [
        ("NVIDIA H100 80GB HBM3, 9.0, 81559 MiB", 1, "h100-80gb", 81559),
        ("NVIDIA GB10, 12.1, [N/A]", 1, "gb10", 122500),
        ("NVIDIA RTX 2000 Ada Generation, 8.9, 16380 MiB", 1, "sm89", 16380),
        ("NVIDIA L40S, 8.9, 46068 MiB\nNVIDIA L4, 8.9, 23034 MiB", 1, "l40s", 46068),
        ("NVIDIA L40S, 8.9, 46068 MiB\nNVIDIA L4, 8.9, 23034 MiB", 2, "l4", 23034),
    ],
)
def test_the_smallest_card_in_use_is_detected(answer, tp, name, mib, on_machine):
    on_machine(answer)
    report = verify(tp=tp)
    assert (report.fleet[0].gpu, report.memory.gpu_bytes) == (name, mib * MIB)
    assert report.deployment.origins["gpu"] == "detected"


@pytest.mark.parametrize("gpu", ["mi300x", "AMD Instinct MI355X", "NVIDIA X900"])
def test_a_gpu_whose_kernels_are_unknown_is_not_judged(gpu):
    report = verify(gpu=gpu)
    assert report.ok and "gpu-unknown" in codes(report, "warning") and report.kernel is None
    assert "keys-skipped" in codes(ckptfix.verify(EXAMPLE, quick=True, gpu=gpu))


def test_the_last_line_says_that_an_amd_card_was_not_judged():
    printed = run_cli("verify", NEMOTRON, "--quick", "--gpu", "mi300x").stdout
    assert "NOT JUDGED on mi300x: run ckptfix trial" in printed and "OK" not in printed


def test_an_amd_card_gets_no_layout_that_needs_cuda(out):
    report = ckptfix.convert(EXAMPLE, out, gpu="mi300x", dry_run=True)
    assert report.target == "bf16" and {"gpu-unknown", "output-much-larger"} <= codes(report, "warning")


def test_a_later_capability_is_not_judged():
    report = verify(gpu="sm130")
    assert "gpu-unknown" in {item.code for item in report.findings}
    assert (report.ok, report.fleet[0].ok, report.fleet[0].basis) == (True, None, None)
