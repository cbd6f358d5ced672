"""Every known fault is planted once, in a checkpoint that any clone has or can make, and must be named."""

import zlib

import pytest
import torch

from tests.plain_writers import repack_compressed_tensors
from tests.support import (
    GPTQ,
    REFERENCE,
    TRAINED,
    TRAINED_EXAMPLE,
    TRAINED_REFERENCE,
    codes,
    corpus,
    editing_tensors,
    named,
    reference_of,
    verify_files,
    writable_copy,
)
from tests.validators.planting import FAULTS
from tests.validators.victim import Victim

# A fault's kinds are words of these names.
AT_HAND = ["gptoss-trained-modelopt-nvfp4", "gptoss-onecomp", "nemotron-modelopt-nvfp4-kvcast", "nemotron-awq"]


def fitting(fault, names):
    return [name for name in names if not FAULTS[fault].kinds or any(kind in name for kind in FAULTS[fault].kinds)]


def smoothed_and_rounded(dense, folder):
    """Move a factor from the attention's norm into its projections, as AWQ does."""
    with editing_tensors(writable_copy(dense, folder / "smoothed")) as tensors:
        layer = next(name for name in tensors if name.endswith(".q_proj.weight")).partition(".mixer")[0]
        norm = tensors[f"{layer}.norm.weight"]
        factors = (0.3 * torch.randn(len(norm), generator=torch.Generator().manual_seed(0))).exp()
        norm /= factors
        for role in "qkv":
            tensors[f"{layer}.mixer.{role}_proj.weight"] *= factors
    repack_compressed_tensors(folder / "smoothed", folder / "awq", "int4", 64)
    return folder / "awq"


@pytest.fixture
def healthy(request, tmp_path):
    """Give a checkpoint and its reference, by name."""

    def find(name):
        if name not in AT_HAND:
            return corpus(name), reference_of(name)
        if name.startswith("gptoss"):
            return (GPTQ, REFERENCE) if "onecomp" in name else (TRAINED_EXAMPLE, TRAINED_REFERENCE)
        exported = request.getfixturevalue("exported")
        dense = exported("nemotron")
        return smoothed_and_rounded(dense, tmp_path) if "awq" in name else exported("nemotron", "nvfp4-fp8kv"), dense

    return find


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        *((fault, fitting(fault, AT_HAND)[0]) for fault in FAULTS),
        *(
            pytest.param(fault, name, marks=pytest.mark.exhaustive)
            for fault in FAULTS
            for name in fitting(fault, TRAINED[1:-1])
        ),
    ],
)
def test_a_planted_fault_is_named(fault, name, healthy, copy):
    entry = FAULTS[fault]
    source, reference = healthy(name)
    folder = copy(source)
    reference = copy(reference, "reference") if entry.needs_reference else None
    code, where = entry.plant(Victim(folder, reference, zlib.crc32(f"{name} {fault}".encode())))
    report = verify_files(folder, reference=reference, vllm="none")
    assert where in named(report, code), report.findings
    if reference:  # It is named for its cause, and for nothing else.
        assert codes(report) - {"zero-point-implausible"} <= {code}
