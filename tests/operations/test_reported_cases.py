"""Each deployment of a public report ends in a correct command, or in the upgrade that it needs, in one run."""

import pytest
from packaging.version import Version

import ckptfix
from tests import stand_ins
from tests.support import codes


@pytest.fixture
def served(tmp_path):
    """Convert a stand-in, and hold the printed command to a verdict of its own."""

    def run(name, flags="", **deployment):
        source = stand_ins.published_like(name, tmp_path / "source", layers=8 if name.startswith("nano") else 2)
        report = stand_ins.planned(source, tmp_path / "out", engine_flags=flags, **deployment)
        output = stand_ins.converted(source, tmp_path / "out", engine_flags=flags, **deployment)
        verdict = ckptfix.verify(output, quick=True, engine_flags=report.serve, **deployment)
        is_too_old = Version(deployment.get("vllm", "0.25")) < Version("0.25")
        warnings = {"side-file-missing", "vllm-unknown"} if is_too_old else {"side-file-missing"}
        assert not report.serve_env and codes(verdict) | codes(verdict, "warning") == warnings
        return report, ckptfix.verify(source, quick=True, engine_flags=flags, **deployment)

    return run


def growth(report):
    return next(item for item in report.findings if item.code == "output-much-larger")


def test_modelopt_gpt_oss_on_an_old_vllm_and_a_b200(served):
    report, verdict = served("20b-nvfp4", vllm="0.20.2", gpu="b200")
    assert (report.target, report.serve[3:]) == ("bf16", ["--moe-backend", "triton"])
    assert growth(report).severity == "warning" and "5.61 GB, and the source's 3.32 GB" in growth(report).message
    assert "Not nvfp4: The ckptfix plugin needs vLLM 0.25" in growth(report).message
    assert growth(report).command[-2:] == growth(verdict).command[-2:] == ["--vllm", "0.25.0"]


def test_modelopt_gpt_oss_on_an_h100(served):
    report, verdict = served("20b-nvfp4", vllm="0.25.1", gpu="h100")
    assert (report.target, report.fidelity, verdict.remedy.target) == ("nvfp4", "exact", "nvfp4")


def test_nemotron_nano_on_a_b200(served):
    report, verdict = served("nano-nvfp4", vllm="0.27.0", gpu="b200")
    assert report.serve[3:] == verdict.remedy.command[3:] == ["--moe-backend", "flashinfer_cutlass"]


def test_gpt_oss_120b_with_dp_and_ep_on_b200s(served):
    report, verdict = served("120b-mxfp4", "-dp 8 --enable-expert-parallel", vllm="0.26.0", gpu="b200")
    wanted = ["-dp", "8", "--enable-expert-parallel", "--moe-backend", "marlin"]
    assert report.serve[3:] == verdict.remedy.command[3:] == wanted


def test_onecomps_gpt_oss_in_float16_on_an_old_vllm(served):
    report, _ = served("20b-gptq", "--dtype float16", vllm="0.20.2", gpu="h100")
    assert report.serve[3:] == ["--dtype", "bfloat16", "--moe-backend", "triton"]
    assert "From vLLM 0.25.0, the quantized weights are kept" in growth(report).fix
