"""The layers that a trial keeps, and the folder that it makes of them."""

import pytest
import torch

import ckptfix
from ckptfix.context import Context, Progress, Team
from ckptfix.operations.loading import load
from ckptfix.storage.locating import locate
from ckptfix.trials.cut import cut_checkpoint
from tests import layouts
from tests.models.survey import whole_logits
from tests.support import (
    EXAMPLE,
    GPTQ,
    TRAINED_EXAMPLE,
    TRAINED_REFERENCE,
    alarms,
    config_of,
    editing_json,
    editing_tensors,
    same_bytes,
    tensors_of,
    transformers_logits,
    verify_files,
)


def cut_of(source, folder, layers=None):
    return cut_checkpoint(load(locate(source)), layers, folder, Context(Team(1), Progress()))


def test_it_has_a_layer_of_each_kind_of_attention_with_its_bytes_unchanged(out):
    cut = cut_of(TRAINED_REFERENCE, out)
    assert (cut.layers, cut.all_layers) == (2, 12)
    whole = tensors_of(TRAINED_REFERENCE)
    kept = {name for name in whole if "layers" not in name or name.split(".")[2] in "01"}
    assert tensors_of(out).keys() == kept and all(same_bytes(own, whole[name]) for name, own in tensors_of(out).items())
    assert transformers_logits(out, torch.arange(9)[None]).isfinite().all()
    assert (out / "tokenizer.json").is_symlink()


def test_it_reaches_the_first_attention_and_links_the_shards_that_it_needs_whole(synthetic, out):
    cut = cut_of(synthetic("nemotron", "nvfp4", layers=9, hybrid_override_pattern="MEMEM*EME"), out)
    assert config_of(out)["hybrid_override_pattern"] == "MEMEM*" and cut.compared == set(range(6))
    assert all(shard.is_symlink() for shard in out.glob("*.safetensors"))
    assert alarms(verify_files(out, vllm="none")) == set()


def test_it_reaches_a_late_layer_of_another_format_and_compares_few_on_the_way(copy, out):
    source = copy(TRAINED_EXAMPLE)
    assert ckptfix.convert(source, source.with_name("dense"), to="bf16").ok
    late = "model.layers.10.self_attn.o_proj"
    with editing_tensors(source) as tensors:
        for name in [name for name in tensors if name.startswith(late) and not name.endswith("bias")]:
            del tensors[name]
        tensors[f"{late}.weight"] = tensors_of(source.with_name("dense"))[f"{late}.weight"]
    cut = cut_of(source, out)
    assert cut.layers == 11 and cut.compared == {*range(8), 10}


def test_the_plugins_list_of_modules_is_cut_too(tmp_path, out):
    assert ckptfix.convert(TRAINED_EXAMPLE, tmp_path / "served", to="nvfp4").ok
    cut_of(tmp_path / "served", out, layers=3)
    assert {name.split(".")[2] for name in config_of(out)["quantization_config"]["modules"]} == set("012")
    assert not (out / "ckptfix.json").exists() and verify_files(out).ok


@pytest.mark.parametrize(
    ("model_type", "layers"),
    [
        ("llama", 1),
        ("gpt2", 1),
        ("gemma3_text", 2),
        ("deepseek_v3", 2),
        ("qwen2_moe", 3),
        ("lfm2", 3),
        ("qwen3_next", 4),
    ],
)
def test_transformers_loads_the_cut_of_any_family(model_type, layers, small, out):
    assert cut_of(small(model_type), out).layers == layers
    assert transformers_logits(out, torch.arange(9)[None]).isfinite().all()


def test_a_model_whose_tensors_count_its_layers_is_linked_whole(tmp_path, out):
    assert whole_logits("gemma3n_text", tmp_path / "whole") is not None
    cut = cut_of(tmp_path / "whole", out, layers=1)
    assert cut.layers == cut.all_layers and cut.compared == {0} and cut.model.architecture.blueprint


def test_a_tower_keeps_all_its_layers(exported, tmp_path, out):
    source = layouts.wrapped(exported("nemotron", "bf16"), tmp_path / "wrapped")
    assert cut_of(source, out, layers=1).layers == 1
    towers = {name for name in tensors_of(source) if not name.startswith("language_model.")}
    assert towers < tensors_of(out).keys() and not any("backbone.layers.1." in name for name in tensors_of(out))


def test_a_list_that_is_as_long_as_the_layers_by_chance_stays(copy, out):
    source = copy(EXAMPLE)
    with editing_json(source / "config.json") as config:
        config["eos_token_id"] = list(range(config["num_hidden_layers"]))
    cut_of(source, out, layers=1)
    assert config_of(out)["eos_token_id"] == config["eos_token_id"]


def test_more_layers_than_there_are_is_all_of_them_and_no_copy(out):
    cut = cut_of(GPTQ, out, layers=99)
    assert cut.layers == cut.all_layers and all(shard.is_symlink() for shard in out.glob("*.safetensors"))
