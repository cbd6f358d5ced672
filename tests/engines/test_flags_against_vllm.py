"""How flags are read, and which linear layers go to Humming, against the installed vLLM itself."""

import shlex
from importlib import metadata

import pytest

import ckptfix
from ckptfix.engines import evidence
from ckptfix.engines.deployment import NEWEST_VERSIONS
from ckptfix.engines.installed import ask_parser
from tests.engines import cpu_loader, pretend_gpu
from tests.engines.sources import make_source
from tests.engines.test_flags import READINGS, SPELLINGS, reading
from tests.evidence import parsers
from tests.support import NEMOTRON

pytestmark = pytest.mark.vllm


def as_vllm_reads(words):
    pretend_gpu.install()
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    read = EngineArgs.from_cli_args(EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(words))
    backend = read.kernel_config.moe_backend if read.moe_backend == "auto" else read.moe_backend
    return read.tensor_parallel_size, read.data_parallel_size, read.enable_expert_parallel, backend, read.max_model_len


@pytest.fixture
def parser_at_hand(in_vllm, monkeypatch):
    """The same answers as the child's, without importing vLLM for each."""

    def ask(engine, release, words, filed):
        return in_vllm(parsers.answer, engine, words)

    monkeypatch.setattr("ckptfix.engines.installed.ask_parser", ask)


def skip_unless_newest():
    if metadata.version("vllm") != NEWEST_VERSIONS["vllm"]:
        pytest.skip("the spellings are those of the newest release")


def in_proj_kernel(checkpoint, **deployment):
    model, _ = cpu_loader.build_model(checkpoint, **deployment)
    layer = next(module for name, module in model.named_modules() if name.endswith("in_proj"))
    return type((getattr(layer, "scheme", None) or layer.quant_method).kernel).__name__


@pytest.mark.parametrize(
    "flags", [*SPELLINGS, "-tp 2 -ep --no-enable-expert-parallel --moe-backend marlin --max-model-len 1.5k"]
)
def test_the_deployment_is_what_vllm_makes_of_the_flags(flags, in_vllm, parser_at_hand):
    if "disable" in flags:
        skip_unless_newest()
    report = ckptfix.verify(NEMOTRON, quick=True, engine_flags=flags)
    ours = report.deployment
    wanted = (ours.tp, ours.dp, ours.ep, ours.moe_backend, report.memory.context_length)
    assert in_vllm(as_vllm_reads, ["--model", str(NEMOTRON), *shlex.split(flags)]) == wanted


@pytest.mark.parametrize(("words", "wanted"), READINGS.items())
def test_vllms_parser_reads_each_spelling_as_ours_does(words, wanted, parser_at_hand):
    skip_unless_newest()
    assert reading(words, wanted, release="") == wanted


def test_the_recorded_spellings_are_the_parsers(in_vllm):
    skip_unless_newest()
    flags = in_vllm(parsers.answer, "vllm")["flags"]
    assert sorted(flags, key=lambda flag: flag["names"]) == evidence.read("vllm-flags")


def test_the_installed_parser_runs_with_no_gpu_and_has_the_last_word(tmp_path, monkeypatch):
    monkeypatch.setattr("ckptfix.engines.installed.ask_parser", ask_parser)
    (tmp_path / "engine.yaml").write_text("tensor-parallel-size: 2\nkernel-config:\n  moe_backend: marlin\n")
    report = ckptfix.verify(NEMOTRON, quick=True, engine_flags=["--config", tmp_path / "engine.yaml", "--port", 9000])
    assert (report.deployment.tp, report.deployment.moe_backend) == (2, "marlin")
    misspelled = "--enforce-eagre --api-key s3cret"
    with pytest.raises(ckptfix.CkptfixError, match="unrecognized arguments: --enforce-eagre"):
        ckptfix.verify(NEMOTRON, quick=True, engine_flags=misspelled)
    assert ckptfix.verify(NEMOTRON, quick=True, engine_flags=misspelled, vllm="0.30.0").ok  # That one is not here.


@pytest.mark.parametrize(("scheme", "target"), [("nvfp4", "same"), ("gptq", "int4")])
@pytest.mark.parametrize("sm", [80, 90, 120])
def test_humming_is_blamed_where_vllm_chooses_it(scheme, target, sm, in_vllm, tmp_path):
    # At TP 2, in_proj has 292 rows a rank.
    sizes = {"mamba_num_heads": 8, "mamba_head_dim": 32, "n_groups": 2, "moe_shared_expert_intermediate_size": 256}
    source, output = make_source("nemotron", scheme, tmp_path / "source", **sizes), tmp_path / "output"
    assert ckptfix.convert(source, output, to=target, gpu="a100", tp=2).ok
    report = ckptfix.verify(output, quick=True, vllm=metadata.version("vllm"), gpu=sm, engine_flags="-tp 2")
    is_blamed = any(item.rule == "vllm-humming-linear-rows" for item in report.findings)
    assert is_blamed == in_vllm(in_proj_kernel, output, tp=2, sm=sm).startswith("Humming")
