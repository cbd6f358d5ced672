"""The verdict's tables against the installed vLLM's own kernel choice and loader, for each GPU and backend."""

import re
from importlib import metadata

import pytest

import ckptfix
from ckptfix.engines.gpus import GENERATIONS
from ckptfix.engines.vllm.kernels import BACKENDS
from tests.engines.rank_slices import outcome
from tests.engines.sources import make_source

pytestmark = pytest.mark.vllm

# Family, source, and the target, or None for the producer's own files.
CHECKPOINTS = [
    ("gpt-oss", "bf16", None),
    ("gpt-oss", "mxfp4", None),
    ("gpt-oss", "nvfp4", None),
    ("gpt-oss", "gptq", None),
    ("gpt-oss", "gptq", "int4"),
    ("gpt-oss", "asymmetric", "int4"),
    ("gpt-oss", "nvfp4", "int8"),
    ("gpt-oss", "nvfp4", "humming"),
    ("nemotron", "nvfp4", None),
    ("nemotron", "gptq", "int4"),
]
DEPLOYMENTS = [
    *({"sm": sm} for sm in GENERATIONS),
    *({"sm": sm, "moe_backend": backend} for sm in (80, 100) for backend in BACKENDS),
    {"sm": 100, "dp": 2, "ep": True},
    {"sm": 80, "tp": 2, "ep": True},
    {"sm": 80, "tp": 3},
]
# In this order, since the name of one kernel's class can hold another's.
CLASS_NAMES = {
    "Marlin": "marlin",
    "Humming": "humming",
    "Emulation": "emulation",
    "TrtLlm": "flashinfer_trtllm",
    "CuteDSL": "flashinfer_cutedsl",
    "FlashInfer": "flashinfer_cutlass",
    "Cutlass": "cutlass",
    "Triton": "triton",
    "WNA16": "triton",
}
TOO_OLD = {"too-old-for-integer-experts", "too-old-for-humming"}
LOADING_CODES = {"engine-cannot-load", "keys-skipped", "parameters-unfilled", "parallel-impossible"}
# What vLLM stops with, and the rules of which one must say so.
RULES_BY_ERROR = {
    r"MoE backend .* does not support the deployment|moe_backend=.* is not supported": {"backend-unfit"},
    r"KeyError: ScalarType": {"backend-unfit"},
    r"Total number of attention heads": {"attention-heads"},
    r"Weight input_size_per_partition": {"linear-group-cut"},
    r"KeyError: 'layers.\d+.mlp.experts.w\d+_bias'": {"modelopt-experts-skipped"},
    r"KeyError: 'layers.\d+.mlp.experts.\d+.w\d+_bias'": {"separate-experts-skipped", *TOO_OLD},
    r"IndexError: too many indices": TOO_OLD,
}


def rules_for(failure):
    """An error that the table lacks fails the test, so that no other error can stand in for it."""
    return {f"vllm-{rule}" for error, rules in RULES_BY_ERROR.items() if re.search(error, failure) for rule in rules}


@pytest.mark.parametrize(("family", "scheme", "target"), CHECKPOINTS)
def test_vllm_loads_and_chooses_as_the_verdict_says(family, scheme, target, in_vllm, tmp_path):
    checkpoint = make_source(family, scheme, tmp_path / "source")
    if target:
        assert ckptfix.convert(checkpoint, tmp_path / "output", to=target, vllm="0.34.0", gpu="h100").ok
        checkpoint = tmp_path / "output"
    for deployment in DEPLOYMENTS:
        failure, kernel_class = in_vllm(outcome, checkpoint, **deployment)
        options = {key: value for key, value in deployment.items() if key != "sm"}
        report = ckptfix.verify(checkpoint, quick=True, vllm=metadata.version("vllm"), gpu=deployment["sm"], **options)
        errors = [item for item in report.findings if item.severity == "error"]
        if failure:
            assert rules_for(failure) & {item.rule for item in errors}, (deployment, failure, errors)
        else:
            assert not [item for item in errors if item.code in LOADING_CODES], deployment
            assert report.kernel == next(name for part, name in CLASS_NAMES.items() if part in kernel_class), deployment
