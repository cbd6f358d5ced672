"""Nemotrons whose sizes differ by layer: Puzzle's `block_configs`, and Elastic's list of intermediate sizes."""

import pytest
import torch

import ckptfix
from tests import layouts
from tests.producers.answers import TOKENS
from tests.support import alarms, assert_same_model, codes, config_of, editing_json, streamed_logits
from tests.validators.checking import assert_found, assert_refused


@pytest.fixture(params=["puzzle", "elastic"])
def uneven(request, exported, tmp_path):
    def make(recipe):
        sources = [exported("nemotron", recipe, **sizes) for sizes in layouts.UNEVEN_SIZES[request.param]]
        return layouts.uneven(sources, tmp_path / recipe, as_list=request.param == "elastic")

    return make


def test_it_is_read_with_each_layers_own_sizes(uneven):
    folder = uneven("nvfp4")
    report = ckptfix.verify(folder, reference=uneven("bf16"), forward=True, gpu="h100")
    assert alarms(report) == set() and "--trust-remote-code" in report.serve
    assert ckptfix.inspect(folder).layer_sizes["intermediate_size"] == (208, 384)


@pytest.mark.parametrize("options", [{"tp": 2}, {"pad_hidden": 384, "to": "bf16"}])
def test_each_layer_is_padded_by_itself(options, uneven, out):
    source = uneven("nvfp4")
    assert ckptfix.convert(source, out, reference=uneven("bf16"), gpu="h100", **options).ok
    assert codes(ckptfix.verify(out)) == set()
    if options.get("to") != "bf16":
        assert_same_model(out, source)
        config = config_of(out)
        blocks = [block for block in config.get("block_configs", ()) if block["block_type"] == "mlp"]
        sizes = [block["intermediate_size"] for block in blocks] or config["intermediate_size"]
        assert sizes[0] == 384 and 208 < sizes[1] < 384
    assert (out / "configuration_uneven.py").exists()


def test_the_plugins_targets_are_refused(uneven, out):
    (refusal,) = assert_refused(uneven("nvfp4"), out, "target-unsuitable", to="marlin").findings
    assert "sizes of their own" in refusal.message and refusal.command[-2:] == ["--to", "modelopt"]


def test_a_size_that_the_tensors_do_not_have_is_named(uneven):
    folder = uneven("nvfp4")
    with editing_json(folder / "config.json") as config:
        if "block_configs" in config:
            config["block_configs"][5]["intermediate_size"] = 384
        else:
            config["intermediate_size"] = [384]
    assert_found(folder, "tensor-shape", "backbone.layers.5.mixer.up_proj.weight")


def test_the_forward_pass_is_that_of_transformers_layers(exported, tmp_path):
    from transformers import AutoModelForCausalLM

    sources = [exported("nemotron", **sizes) for sizes in layouts.UNEVEN_SIZES["puzzle"]]
    folder = layouts.uneven(sources, tmp_path / "puzzle")
    model, other = (AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32) for source in sources)
    for index in (4, 5):
        model.model.layers[index] = other.model.layers[index]
    with torch.no_grad():
        wanted = model(TOKENS, use_cache=False).logits
    torch.testing.assert_close(streamed_logits(folder, TOKENS), wanted, rtol=1e-3, atol=1e-3)
