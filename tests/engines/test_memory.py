"""What fits a card, at published sizes, and the estimate against the figures that vLLM gave on a GPU."""

import json

import pytest

import ckptfix
from tests import stand_ins
from tests.engines.memory_cases import CASES, assert_estimated
from tests.support import DATA, codes

GIB = 1 << 30
MEASURED = json.loads((DATA / "memory.json").read_text())


def verify(checkpoint, flags="", **options):
    return ckptfix.verify(checkpoint, quick=True, engine_flags=flags, **options)


@pytest.mark.parametrize("name", MEASURED)
def test_the_estimate_is_within_a_twentieth_of_what_vllm_measured(name, tmp_path):
    case, deployment = next(case for case in CASES if case.name == name), MEASURED[name]["deployment"]
    assert_estimated(case.verify(case.write(tmp_path, deployment["vllm"]), **deployment).memory, MEASURED[name])


def test_weights_that_do_not_fit_are_an_error_with_the_smallest_tp_that_does(published):
    source = published("120b-mxfp4")
    report = verify(source, gpu="RTX PRO 4500")
    assert codes(report) == {"weights-do-not-fit"} and report.memory.fits is False
    assert report.remedy.command[3:] == ["--tensor-parallel-size", "4"]
    assert verify(source, report.remedy.command, gpu="RTX PRO 4500").ok
    assert report.memory.weight_bytes / 2 > report.memory.gpu_bytes


def test_the_size_of_a_card_that_was_not_named_is_not_guessed(published, monkeypatch):
    monkeypatch.setenv("PATH", "")
    report = ckptfix.verify(published("120b-mxfp4"), quick=True)
    assert report.ok and report.memory.fits is None and 60 * GIB < report.memory.weight_bytes < 62 * GIB


def test_a_context_that_does_not_fit_gets_the_length_that_does(published):
    source = published("20b-mxfp4")
    asked = verify(source, "--max-model-len 128K", gpu="sm89", gpu_memory="19GB")
    assert codes(asked) == {"context-does-not-fit"} and asked.serve[3] == "--max-model-len"
    assert 16384 < int(asked.serve[4]) < 131072 and verify(source, asked.serve, gpu="sm89", gpu_memory="19GB").ok
    unasked = verify(source, gpu="sm89", gpu_memory="19GB")
    assert unasked.ok and "context-does-not-fit" in codes(unasked, "warning") and unasked.serve == asked.serve


def test_flags_change_what_a_request_and_a_rank_take(published):
    def memory(flags):
        return verify(published("20b-mxfp4"), flags, gpu="h100").memory

    plain = memory("")
    # 12 full layers, with 8 heads of 64 for keys and for values, in 2 bytes.
    assert plain.request_bytes - memory("--max-model-len 64K").request_bytes == 65536 * 12 * 8 * 64 * 2 * 2
    assert memory("--kv-cache-dtype fp8").request_bytes == memory("-tp 2").request_bytes == plain.request_bytes // 2
    assert memory("--cpu-offload-gb 4").weight_bytes == plain.weight_bytes - 4 * GIB
    assert memory("-pp 2").weight_bytes == pytest.approx(plain.weight_bytes / 2, rel=0.01)
    assert memory("-tp 2").weight_bytes < memory("-dp 2 -ep").weight_bytes < plain.weight_bytes


def test_a_target_that_fits_is_offered_and_taken_with_consent(tmp_path, out):
    source = stand_ins.published_like("20b-nvfp4", tmp_path / "source", layers=2)
    card = {"gpu": "sm90", "gpu_memory": "6GB", "vllm": "0.22.0"}
    refusal = stand_ins.planned(source, out, **card)
    assert "weights-do-not-fit" in codes(refusal) and refusal.findings[0].command[-2:] == ["--to", "mxfp4"]
    assert stand_ins.planned(source, out, allow_lossy=True, **card).target == "mxfp4"
    assert stand_ins.planned(source, out, ignore="weights-do-not-fit", **card).target == "bf16"
