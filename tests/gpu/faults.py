"""Starts of the engine that `verify` fails, each by one of its rules. They are how a rule comes to be `measured`."""

from dataclasses import dataclass, replace

from tests.gpu.cases import (
    GPT_OSS,
    GPTQ,
    MXFP4,
    NEMOTRON,
    ON_MARLIN,
    QUICK_START,
    SPLIT_NEMOTRON,
    Case,
    stock,
    with_plugin,
)

MEASURED_ON = "0.35.0"
"""The newest release on which all of these have run."""


@dataclass(frozen=True)
class Fault:
    rule: str
    case: Case
    stops_with: str | None
    """What the engine's log says as it stops, or None where it starts and serves wrong numbers."""


def at_tp(size):
    return ("--tensor-parallel-size", str(size))


FAULTS = [
    Fault(
        "vllm-modelopt-experts-skipped",
        Case("fault-modelopt", GPT_OSS, "exported"),
        "KeyError: 'layers.0.mlp.experts.w2_bias'",
    ),
    Fault(
        "vllm-no-mixed-gptq",
        Case("fault-onecomp", GPTQ["onecomp-g64"], "exported"),
        "Unknown quantization method: mixed_gptq",
    ),
    Fault(
        "vllm-plugin-absent",
        Case("fault-no-plugin", GPT_OSS, "nvfp4", convert={"no_plugin": False}),
        "Unknown quantization method: ckptfix",
    ),
    Fault(
        "vllm-separate-experts-skipped",
        stock("fault-llmcompressor", "gptoss-square-llmcompressor015-nvfp4", "exported", flags=ON_MARLIN),
        "KeyError: 'layers.0.mlp.experts.0.w2_bias'",
    ),
    Fault(
        "vllm-dtype-refused",
        Case("fault-float16", MXFP4, "exported", flags=("--dtype", "float16")),
        "torch.float16 is not supported for quantization method",
    ),
    Fault(
        "vllm-quantization-mismatch",
        with_plugin("fault-quantization", GPT_OSS, "nvfp4", flags=("--quantization", "modelopt_fp4")),
        "does not match the quantization method",
    ),
    Fault(
        "vllm-triton-drops-biases",
        stock("fault-triton", GPTQ["onecomp-g64"], "int4", flags=("--moe-backend", "triton")),
        None,
    ),
    Fault(
        "vllm-zero-points-not-split",
        stock("fault-zero-points", GPTQ["onecomp-asym"], "int4", flags=at_tp(2), convert={"pad_intermediate": 256}),
        "must match the size",
    ),
    Fault(
        "vllm-plugin-marlin-tiles",
        with_plugin("fault-tiles", "gptoss-trained-modelopt049-nvfp4", "nvfp4", flags=at_tp(2)),
        "Convert it again with --tp 2",
    ),
    Fault(
        "vllm-expert-group-cut",
        stock("fault-group-cut", NEMOTRON, "exported", flags=(*at_tp(2), *ON_MARLIN), environment=QUICK_START),
        "is not divisible by b_scales.size(1)",
    ),
    Fault(
        "vllm-humming-linear-rows",
        replace(SPLIT_NEMOTRON, label="fault-rows", heeds_serve_env=False, flags=ON_MARLIN),
        "assert self.pad_shape[1] % 8 == 0",
    ),
    Fault(
        "vllm-fp8-block-cut",
        stock("fault-block-cut", "nemotron-dense-fp8-block", "exported", environment=QUICK_START),
        "exceeds dimension size",
    ),
]
