"""gpt-oss as it is published: E5M2 experts, lists of linear layers, and OpenAI's `original/` folder."""

import pytest
import torch

import ckptfix
from tests import layouts
from tests.producers.answers import TOKENS, answers
from tests.support import (
    EXAMPLE,
    GPTQ,
    REFERENCE,
    assert_same_model,
    codes,
    editing_tensors,
    expected,
    fixture,
    median_cosine,
    named,
    tensors_of,
    transformers_logits,
)
from tests.validators.checking import assert_found, assert_repaired

ORIGINAL = fixture("gptoss-original")


@pytest.fixture
def e5m2(copy):
    folder = copy(REFERENCE, "e5m2")
    with editing_tensors(folder) as tensors:
        tensors |= {name: values.to(torch.float8_e5m2) for name, values in tensors.items() if name.endswith("_proj")}
    return folder


def test_e5m2_experts_are_widened_as_torch_does(e5m2, out):
    assert ckptfix.convert(e5m2, out, to="bf16", reference=REFERENCE).fidelity == "exact"
    widened = tensors_of(out)
    assert all(torch.equal(widened[name], values.bfloat16()) for name, values in tensors_of(e5m2).items())


def test_e5m2_experts_serve_as_a_reference(e5m2, copy):
    assert codes(ckptfix.verify(EXAMPLE, reference=e5m2, forward=True, vllm="none")) == set()
    scaled, name = copy(EXAMPLE), "model.layers.0.mlp.experts.down_proj_weight_scale_2"
    with editing_tensors(scaled) as tensors:
        tensors[name] *= 1.25
    assert "scale-factor" in codes(ckptfix.verify(scaled, reference=e5m2, vllm="none"))


@pytest.mark.parametrize("router", ["linear", "router"])
@pytest.mark.parametrize("source", [REFERENCE, GPTQ])
def test_lists_of_linears_do_not_serve_until_converted(source, router, tmp_path, out):
    folder = layouts.as_lists(source, tmp_path / "lists", router)
    assert "model.layers.0.mlp.experts.gate_up_projs.1.bias" in tensors_of(folder)
    assert not ckptfix.verify(folder).ok
    assert codes(ckptfix.verify(folder, reference=REFERENCE, vllm="none")) <= {"tensor-misnamed"}
    assert assert_repaired(folder, source, out, reference=REFERENCE).changed


def test_gptq_lists_give_the_producers_logits(tmp_path, out):
    theirs = expected(GPTQ.name)
    assert ckptfix.convert(layouts.as_lists(GPTQ, tmp_path / "lists"), out, to="bf16").ok
    assert median_cosine(transformers_logits(out, theirs["input_ids"]), theirs["logits"]) > 0.9999


def test_dense_lists_serve_as_a_reference(tmp_path):
    reference = layouts.as_lists(REFERENCE, tmp_path / "lists")
    assert codes(ckptfix.verify(EXAMPLE, reference=reference, vllm="none")) == set()


def test_an_expert_lost_from_a_list_is_named(tmp_path):
    folder, lost = layouts.as_lists(GPTQ, tmp_path / "lists"), "model.layers.1.mlp.experts.down_projs.2"
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if name.startswith(f"{lost}.")]:
            del tensors[name]
    assert named(ckptfix.verify(folder), "tensor-missing") == {f"{lost}.qweight"}


def test_the_original_folder_gives_the_logits_of_openais_own_code(tmp_path):
    assert_found(ORIGINAL, "tensor-misnamed", "config.json", vllm="0.34.0")
    assert assert_repaired(ORIGINAL, ORIGINAL, tmp_path / "served").target == "mxfp4"
    assert ckptfix.convert(tmp_path / "served", tmp_path / "dense", to="bf16", reference=ORIGINAL).ok
    assert median_cosine(transformers_logits(tmp_path / "dense", TOKENS), answers(ORIGINAL)) > 0.99999
    assert_same_model(tmp_path / "dense", ORIGINAL)


def test_a_fault_in_the_original_folder_has_its_stored_name(copy):
    folder, name = copy(ORIGINAL), "block.1.attn.qkv.weight"
    with editing_tensors(folder) as tensors:
        tensors[name][-1, 3] = torch.nan
    assert named(ckptfix.verify(folder), "value-not-finite") == {name}
