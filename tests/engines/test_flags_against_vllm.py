"""How flags are read, and which linear layers go to Humming, against the installed vLLM itself."""

import shlex
from importlib import metadata

import pytest

import ckptfix
from tests.engines import cpu_loader, pretend_gpu
from tests.engines.sources import make_source
from tests.engines.test_flags import SPELLINGS
from tests.support import NEMOTRON

pytestmark = pytest.mark.vllm


def as_vllm_reads(words):
    pretend_gpu.install()
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    read = EngineArgs.from_cli_args(EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(words))
    backend = read.kernel_config.moe_backend if read.moe_backend == "auto" else read.moe_backend
    return read.tensor_parallel_size, read.data_parallel_size, read.enable_expert_parallel, backend, read.max_model_len


def in_proj_kernel(checkpoint, **deployment):
    model, _ = cpu_loader.build_model(checkpoint, **deployment)
    layer = next(module for name, module in model.named_modules() if name.endswith("in_proj"))
    return type((getattr(layer, "scheme", None) or layer.quant_method).kernel).__name__


@pytest.mark.parametrize(
    "flags", [*SPELLINGS, "-tp 2 -ep --no-enable-expert-parallel --moe-backend marlin --max-model-len 1.5k"]
)
def test_vllm_reads_the_flags_alike(flags, in_vllm):
    report = ckptfix.verify(NEMOTRON, quick=True, engine_flags=flags)
    ours = report.deployment
    wanted = (ours.tp, ours.dp, ours.ep, ours.moe_backend, report.memory.context_length)
    assert in_vllm(as_vllm_reads, shlex.split(flags)) == wanted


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
