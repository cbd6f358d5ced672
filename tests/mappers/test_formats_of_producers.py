"""Each format, from its real producer, against that producer's own values and logits."""

from itertools import product

import pytest
import torch

import ckptfix
from tests import layouts
from tests.producers.answers import TOKENS, answers
from tests.support import (
    alarms,
    assert_same_model,
    codes,
    corpus,
    decoded,
    editing_tensors,
    fixture,
    formats_of,
    median_cosine,
    sample,
    shared,
    tensors_of,
    transformers_logits,
)
from tests.validators.checking import assert_found

pytest.importorskip("modelopt", reason="ModelOpt needs Python 3.11")
from modelopt.torch.export.quant_utils import pack_int4_in_uint8

from tests.producers.modelopt import RECIPES, dequantize

READ = ["fp8-block", "fp8-channel", "int4-awq", "int8", "mxfp8", "nvfp4", "nvfp4-awq", "nvfp4-embedding", "w4a8"]
EXPORTS = {f"nemotron-dense-{name}": "exports/nemotron-dense-bf16" for name in READ}
EXPORTS |= dict.fromkeys(("nemotron-input-scale-one", "nemotron-nvfp4-kv"), "corpus/nemotron-bf16")
# The others are rounded anew on export, once fused matrices have been given one scale.
ROUNDED_ONCE = ("fp8", "fp8-channel", "fp8-block", "mxfp8", "int8", "smoothquant")
LLAMAS = ["autoawq", *(f"llmcompressor015-{name}" for name in ("fp8", "fp8-block", "fp8-dynamic", "mxfp8", "w8a8"))]


def assert_modelopts_values(folder):
    stored, ours = tensors_of(folder), decoded(folder)
    modules = [name.removesuffix(".weight_scale") for name in stored if name.endswith(".weight_scale")]
    assert modules
    for module in modules:
        weight, scale, second, factors = (
            stored.get(f"{module}.{part}") for part in ("weight", "weight_scale", "weight_scale_2", "pre_quant_scale")
        )
        values = ours[f"{module.replace('embedding.', 'embeddings.')}.weight" if "embed" in module else module]
        factors = 1 if factors is None else factors.float()
        if len(weight) != len(values):
            size = values.shape[1] // scale.shape[1]
            assert torch.equal(pack_int4_in_uint8(values / factors, scale, size), weight), module
            steps = values / factors / scale.repeat_interleave(size, 1)
            torch.testing.assert_close(steps, steps.round())
        else:
            torch.testing.assert_close(values, dequantize(weight, scale, second) * factors, rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", EXPORTS)
def test_a_stored_export_has_modelopts_values(name, out):
    folder, reference = shared(f"exports/{name}"), shared(EXPORTS[name])
    assert_modelopts_values(folder)
    assert codes(ckptfix.verify(folder, reference=reference, vllm="none")) == set()
    assert ckptfix.convert(folder, out, reference=reference, gpu="h100").ok


def test_gpt_oss_with_a_cast_kv_cache(out):
    folder = shared("exports/gptoss-square-kvcast")
    stored, experts = tensors_of(folder), "model.layers.1.mlp.experts"
    packed, scale, second = (stored[f"{experts}.down_proj{part}"] for part in ("", "_weight_scale", "_weight_scale_2"))
    assert torch.equal(decoded(folder)[f"{experts}.2.down_proj"], dequantize(packed.mT, scale.mT, second)[2])
    assert ckptfix.convert(folder, out, reference=corpus("gptoss-square-bf16")).ok


@pytest.mark.parametrize(("family", "recipe"), sample(product(["nemotron", "qwen3-moe"], RECIPES), "nemotron", 9))
def test_a_recipe_has_modelopts_values_and_raises_no_alarm(family, recipe, exported, out):
    folder, reference = exported(family, recipe), exported(family)
    assert_modelopts_values(folder)
    on_random_ids = {"activations-clipped"} if recipe == "smoothquant" else set()
    assert alarms(ckptfix.verify(folder, reference=reference, vllm="none")) <= on_random_ids
    assert ckptfix.convert(folder, out, to="bf16", reference=reference).ok
    if recipe in ROUNDED_ONCE:
        assert median_cosine(transformers_logits(out, TOKENS), answers(folder)) > 0.9999


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_of_nemotron_becomes_something_that_serves(recipe, exported, out):
    source = exported("nemotron", recipe)
    report = ckptfix.convert(source, out, gpu="h100", reference=exported("nemotron"))
    assert report.ok and report.fidelity != "lossy"
    assert codes(ckptfix.verify(out, reference=exported("nemotron"), forward=True)) == set()
    if ckptfix.verify(source, gpu="h100").ok:
        assert formats_of(out) == formats_of(source) and not report.changed


@pytest.mark.parametrize("recipe", ["fp8-channel", "fp8-block", "mxfp8"])
def test_stacked_experts_in_fp8(recipe, exported, out):
    folder, reference = exported("gpt-oss", recipe), exported("gpt-oss")
    assert codes(ckptfix.verify(folder, reference=reference, forward=True, vllm="none")) == set()
    assert ckptfix.convert(folder, out, reference=reference).ok
    if recipe != "fp8-block":  # ModelOpt's model, in memory, cuts stacked experts into other blocks than it exports.
        assert median_cosine(transformers_logits(out, TOKENS), answers(folder)) > 0.9999


@pytest.mark.parametrize("name", LLAMAS)
def test_other_producers_give_their_own_logits(name, tmp_path):
    folder = fixture(f"llama-{name}")
    assert alarms(ckptfix.verify(folder)) == set()
    assert ckptfix.convert(folder, tmp_path / "dense", to="bf16").ok
    assert median_cosine(transformers_logits(tmp_path / "dense", TOKENS), answers(folder)) > 0.9999
    kept = ckptfix.convert(folder, tmp_path / "kept")
    assert (kept.target, kept.fidelity, kept.changed) == ("same", "exact", False)
    assert_same_model(tmp_path / "kept", folder)


@pytest.mark.parametrize("name", ["fp8", "fp8-block"])
def test_the_fp8_method_is_read_as_transformers_reads_it(name, tmp_path):
    source = fixture(f"llama-llmcompressor015-{name}")
    folder = layouts.as_fp8_method(source, tmp_path / "fp8")
    assert alarms(ckptfix.verify(folder)) == set() and formats_of(folder) == formats_of(source)
    assert_same_model(folder, source)
    if name == "fp8-block":  # With no GPU, transformers dequantizes it.
        assert median_cosine(transformers_logits(folder, TOKENS), answers(source)) > 0.9999


@pytest.mark.parametrize("recipe", ["fp8-channel", "fp8-block", "int8", "int4-awq"])
@pytest.mark.parametrize(("factor", "with_reference"), [(float("nan"), False), (2, True)])
def test_a_wrong_scale_is_found_in_each_format(recipe, factor, with_reference, exported, copy):
    folder, module = copy(exported("nemotron", recipe)), "backbone.layers.1.mixer.experts.2.up_proj"
    with editing_tensors(folder) as tensors:
        tensors[f"{module}.weight_scale"] *= factor
    report = ckptfix.verify(folder, reference=exported("nemotron") if with_reference else None, vllm="none")
    faulty = {name for item in report.findings if item.severity == "error" for name in item.where}
    assert faulty and all(name.startswith(module) for name in faulty)


def test_lost_awq_factors_are_found(exported, copy):
    folder, module = copy(exported("nemotron", "int4-awq")), "backbone.layers.3.mixer.down_proj"
    with editing_tensors(folder) as tensors:
        tensors[f"{module}.pre_quant_scale"][5] = float("inf")
    assert not ckptfix.verify(folder, vllm="none").ok
    with editing_tensors(folder) as tensors:
        del tensors[f"{module}.pre_quant_scale"]
    assert_found(folder, "smoothing-unmatched", f"{module}.weight", reference=exported("nemotron"))
