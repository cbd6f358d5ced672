"""One output for several kinds of GPU, and an output that moves to a deployment it was not made for."""

import os

import ckptfix
from ckptfix.engines import fleet, resolution
from tests.support import EXAMPLE, NEMOTRON, codes, files_of, named, run_cli, verify_files

FLEET = {"gpu": "a100,h100,b200", "vllm": "0.27.0"}


def test_each_card_has_its_own_verdict():
    report = verify_files(NEMOTRON, quick=True, **FLEET)
    assert [(launch.gpu, launch.ok) for launch in report.fleet] == [("a100", True), ("h100", True), ("b200", False)]
    assert not report.ok and report.findings[0].message.startswith("On b200: ")


def test_one_output_serves_on_all_with_each_cards_own_flags(out):
    report = ckptfix.convert(NEMOTRON, out, **FLEET)
    assert [launch.serve[3:] for launch in report.fleet] == [[], [], ["--moe-backend", "flashinfer_cutlass"]]
    for launch in report.fleet:
        assert verify_files(out, gpu=launch.gpu, engine_flags=launch.serve).ok
    assert verify_files(out).fleet == report.fleet
    assert "# b200\n" in run_cli("verify", out, "--quick").stdout


def test_the_output_is_the_one_that_the_least_able_card_takes(out):
    assert ckptfix.convert(EXAMPLE, out, gpu="h100,mi300x", dry_run=True).target == "bf16"


def test_a_backend_does_not_follow_the_checkpoint_to_another_gpu(out, tmp_path):
    ckptfix.convert(NEMOTRON, out, gpu="b200", vllm="0.27.0")
    ckptfix.convert(NEMOTRON, tmp_path / "named", gpu="b200", vllm="0.27.0", moe_backend="flashinfer_cutlass")
    for output in (out, tmp_path / "named"):
        at_home, elsewhere = verify_files(output), verify_files(output, gpu="a100")
        assert at_home.ok and at_home.serve[3:] == ["--moe-backend", "flashinfer_cutlass"]
        assert elsewhere.ok and elsewhere.serve[3:] == []


def test_the_right_bytes_are_current_whichever_deployment_they_were_made_for(out):
    ckptfix.convert(NEMOTRON, out, gpu="h100", vllm="0.34.0")
    before = files_of(out)
    again = ckptfix.convert(NEMOTRON, out, gpu="b200", vllm="0.35.0")
    assert again.current and again.serve[3:] == ["--moe-backend", "flashinfer_cutlass"] and files_of(out) == before


def test_other_bytes_are_not(out):
    ckptfix.convert(EXAMPLE, out)
    assert codes(ckptfix.convert(EXAMPLE, out, vllm="0.22.0")) == {"destination-stale"}


def test_verify_warns_where_the_installed_vllm_would_fail(out, monkeypatch):
    ckptfix.convert(EXAMPLE, out, vllm="0.34.0")
    for installed, warns in (("0.22.0", True), ("0.30.0", False)):
        for module in (resolution, fleet):
            monkeypatch.setattr(module, "installed_version", {"vllm": installed}.get)
        report = verify_files(out, quick=True)
        assert report.ok and ("deployment-differs" in codes(report, "warning")) == warns


def test_verify_warns_where_the_gpu_that_is_here_would_fail(out, on_machine):
    ckptfix.convert(NEMOTRON, out, gpu="h100", vllm="0.27.0")
    on_machine("NVIDIA B200, 10.0, 183359 MiB")
    (item,) = (item for item in verify_files(out, quick=True).findings if item.code == "deployment-differs")
    assert item.command[-2:] == ["--gpu", "b200"]


def test_link_reuses_unchanged_files_and_leaves_the_source_alone(copy, out):
    source = copy(NEMOTRON)
    before = files_of(source)
    report = ckptfix.convert(source, out, link=True)
    shard = "model.safetensors"
    assert (out / shard).samefile(source / shard) and report.linked_bytes >= len(before[shard])
    assert verify_files(out).ok and all(ckptfix.convert(source, out, link=link).current for link in (True, False))
    assert ckptfix.convert(source, out, to="bf16", link=True, force=True).ok and files_of(source) == before


def test_link_copies_what_cannot_be_linked(copy, out, monkeypatch):
    def across_devices(*arguments, **options):
        raise OSError(18, os.strerror(18))

    source = copy(NEMOTRON)
    monkeypatch.setattr("pathlib.Path.hardlink_to", across_devices)
    report = ckptfix.convert(source, out, link=True)
    assert "model.safetensors" in named(report, "files-copied") and verify_files(out).ok
