"""An export of another training step is named, and GPTQ, whose errors have structure too, is not."""

import pytest
import torch

import ckptfix
from benchmarks.quality import gptq, updated
from ckptfix.context import Progress, Team
from ckptfix.models.model import Matrix
from ckptfix.storage.arrays import constant
from ckptfix.validators.reference import compare
from ckptfix.validators.structure import structure_of
from tests.support import (
    TRAINED_EXAMPLE,
    TRAINED_REFERENCE,
    codes,
    corpus,
    editing_tensors,
    model_of,
    named,
    reference_of,
)

CODE = "weights-of-another-step"


def found_after_update(source, reference, rank):
    model = model_of(source)
    quantized = [name for name, matrix in model.matrices.items() if not matrix.is_dense]
    result = compare(model, updated(model_of(reference), quantized, rank), Team(1), Progress())
    return {item.code for item in result.findings if item.severity != "info"}


@pytest.mark.parametrize("rank", [1, 8])
@pytest.mark.parametrize(
    "name",
    [
        "gptoss-trained-modelopt049-nvfp4",
        "nemotron-trained-modelopt049-nvfp4-kvcast",
        "nemotron-trained-llmcompressor015-awq",
    ],
)
def test_an_update_of_three_percent_is_named(name, rank):
    assert CODE in found_after_update(corpus(name), reference_of(name), rank)


def test_it_is_named_in_fp8_too(exported):
    assert CODE in found_after_update(exported("nemotron", "fp8"), exported("nemotron"), 4)


def test_an_adapter_on_some_projections_is_named_there(copy):
    draw = torch.Generator().manual_seed(0)
    with editing_tensors(reference := copy(TRAINED_REFERENCE)) as tensors:
        names = [name for name in tensors if name.endswith("q_proj.weight") and int(name.split(".")[2]) >= 8]
        for name in names:
            change = torch.randn(len(tensors[name]), 4, generator=draw) @ torch.randn(4, 192, generator=draw)
            tensors[name] += 0.03 * change * tensors[name].float().norm() / change.norm()
    report = ckptfix.verify(TRAINED_EXAMPLE, reference=reference, forward=False, vllm="none")
    assert codes(report) == {CODE} and set(named(report, CODE)) == set(names)
    assert ckptfix.verify(TRAINED_EXAMPLE, reference=reference, forward=False, vllm="none", min_cosine=0.99).ok


@pytest.mark.parametrize("in_order_of_activations", [False, True])
@pytest.mark.parametrize("decay", [0.4, 0.7, 1.0])
def test_gptq_is_not_named_on_a_matrix_wider_than_the_block_that_is_read(decay, in_order_of_activations):
    weights, rounded = gptq(1536, decay, in_order_of_activations)
    ours, theirs = (Matrix.dense(constant(values.numpy(), "F32")) for values in (rounded, weights))
    structure = structure_of(ours, theirs)
    assert structure.deviations > 6 and not structure.is_an_update
