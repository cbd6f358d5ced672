"""The first layer of a pretrained mixture of experts, where most of some experts' units are dead."""

import numpy as np
import pytest
import torch

import ckptfix
from ckptfix.storage.checkpoint import open_checkpoint
from ckptfix.storage.locating import locate
from tests.support import editing_tensors

pytestmark = pytest.mark.hub

GRANITE, DOWN = "ibm-granite/granite-3.1-1b-a400m-instruct", "model.layers.0.block_sparse_moe.output_linear.weight"


@pytest.fixture(scope="module")
def down():
    """Only this tensor's bytes are fetched."""
    source = locate(GRANITE)
    stored = open_checkpoint(source, headers_only=True).tensors[DOWN]
    data = np.frombuffer(source.read(stored.shard.name, stored.offset, stored.nbytes), np.int16)
    return torch.tensor(data).view(torch.bfloat16).view(stored.shape)


@pytest.mark.parametrize("factor", [1, 1.2, 1.4, 1.7])  # MXFP4's rounding depends on where the powers of two fall.
def test_dead_units_raise_no_alarm_as_mxfp4(down, factor, synthetic, copy, out):
    sizes = {"layers": 1, "num_local_experts": 32, "hidden_size": 1024, "intermediate_size": 512}
    with editing_tensors(folder := copy(synthetic("gpt-oss", "bf16", **sizes))) as tensors:
        tensors["model.layers.0.mlp.experts.down_proj"] = down.transpose(1, 2) * factor
    report = ckptfix.convert(folder, out, to="mxfp4", allow_lossy=True, reference=folder)
    assert report.ok, report.findings
