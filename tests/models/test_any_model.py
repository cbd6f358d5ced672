"""Models for which ckptfix has no code: transformers' modules say what they hold, and run their tokens."""

import json
import weakref

import pytest
import torch
import transformers

import ckptfix
from ckptfix.forward import weights
from tests.models import survey
from tests.models.small import MODELS, SIZES, WINDOWS, randomized
from tests.support import (
    alarms,
    codes,
    editing_json,
    editing_tensors,
    fixture,
    named,
    sample,
    streamed_logits,
    tensors_of,
    transformers_logits,
)
from tests.validators.checking import assert_found

IDS = torch.randint(3, 128, (2, 24), generator=torch.Generator().manual_seed(0))
LAYER = "model.layers.1"


@pytest.mark.parametrize("model_type", MODELS)
def test_it_gives_transformers_logits_raises_no_alarm_and_is_written_as_it_was(model_type, small, out):
    folder = small(model_type)
    torch.testing.assert_close(streamed_logits(folder, IDS), transformers_logits(folder, IDS), atol=1e-4, rtol=0)
    report = ckptfix.verify(folder, reference=folder)
    assert alarms(report) <= {"reference-is-checkpoint"} and report.forward.logits.top1_agreement == 1
    assert ckptfix.convert(folder, out, to="bf16").ok
    before, after = tensors_of(folder), tensors_of(out)
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name].float(), after[name].float()) for name in before)


@pytest.mark.parametrize(
    ("model_type", "tensor", "part"),
    [
        ("llama", "self_attn.o_proj", "self_attn"),
        ("gemma3_text", "self_attn.v_proj", "self_attn"),
        ("olmo2", "self_attn.o_proj", "self_attn"),
        ("granitemoe", "block_sparse_moe.output_linear", "block_sparse_moe"),
        ("qwen3_next", "linear_attn.out_proj", "linear_attn"),
        ("cohere", "mlp.down_proj", "self_attn+mlp"),
    ],
)
def test_only_the_part_with_wrong_weights_is_blamed(model_type, tensor, part, small, copy):
    folder = copy(small(model_type))
    with editing_tensors(folder) as tensors:
        tensors[f"{LAYER}.{tensor}.weight"] = tensors[f"{LAYER}.{tensor}.weight"].roll(1, 0)
    summary = ckptfix.verify(folder, reference=small(model_type), forward=True).forward
    assert [layer.name for layer in summary.layers if not layer.ok] == [f"{LAYER}.{part}"] == [summary.first_wrong]


@pytest.mark.parametrize(
    ("model_type", "change", "first"),
    [
        ("gemma3_text", {"query_pre_attn_scalar": 64}, "model.layers.0.self_attn"),
        ("gemma3_text", {"layer_types": ["sliding_attention"] * 4}, "model.layers.1.self_attn"),
        ("granitemoe", {"logits_scaling": 3.0}, "lm_head"),
        ("deepseek_v3", {"routed_scaling_factor": 2.0}, "model.layers.1.mlp"),
    ],
)
def test_a_changed_setting_is_named_with_the_first_part_that_it_touches(model_type, change, first, small, copy):
    folder = copy(small(model_type))
    with editing_json(folder / "config.json") as config:
        config |= change
    report = ckptfix.verify(folder, reference=small(model_type), forward=True)
    assert named(report, "setting-differs") == {"config.json", *change} and report.forward.first_wrong == first


def wrapped(folder, **saving):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=SIZES | WINDOWS, vision_config=vision | {"image_size": 32})
    randomized(config).save_pretrained(folder, **saving)
    return folder


def test_a_wrapped_model_is_run_and_keeps_its_names(tmp_path, out):
    folder = wrapped(tmp_path / "wrapped")
    assert ckptfix.verify(wrapped(tmp_path / "in memory", save_original_format=False), reference=folder).ok
    torch.testing.assert_close(streamed_logits(folder, IDS), transformers_logits(folder, IDS), atol=1e-4, rtol=0)
    assert ckptfix.convert(folder, out, to="bf16").ok and tensors_of(out).keys() == tensors_of(folder).keys()
    with editing_tensors(folder) as tensors:
        del tensors[lost := next(name for name in tensors if name.endswith("layers.2.self_attn.q_norm.weight"))]
    assert_found(folder, "tensor-missing", lost)


@pytest.mark.skipif("sarvam_moe" not in transformers.CONFIG_MAPPING, reason="needs a newer transformers")
def test_tensors_that_transformers_splits_on_loading(small):
    folder = small("sarvam_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, head_dim=16)
    assert any("query_key_value" in name for name in tensors_of(folder))
    torch.testing.assert_close(streamed_logits(folder, IDS), transformers_logits(folder, IDS), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "lost"),
    [
        ("qwen3", "self_attn.q_norm.weight"),
        ("deepseek_v3", "mlp.gate.e_score_correction_bias"),
        ("mixtral", "block_sparse_moe.experts.3.w2.weight"),
    ],
)
def test_what_every_layer_lacks_is_found_with_no_reference(model_type, lost, small, copy):
    with editing_tensors(folder := copy(small(model_type))) as tensors:
        for name in [name for name in tensors if name.endswith(lost)]:
            del tensors[name]
    assert_found(folder, "tensor-missing", f"{LAYER}.{lost}")


@pytest.mark.parametrize(
    ("model_type", "change", "code"),
    [
        ("llama", {"intermediate_size": 128}, "tensor-shape"),
        ("llama", {"num_key_value_heads": 4}, "tensor-shape"),
        ("llama", {"attention_bias": True}, "tensor-missing"),
        ("llama", {"tie_word_embeddings": False}, "tensor-missing"),
        ("qwen3", {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}, "tensor-unexpected"),
        ("granitemoe", {"num_local_experts": 3}, "count-mismatch"),
        ("granitemoe", {"num_local_experts": 5}, "tensor-missing"),
    ],
)
def test_the_tensors_are_held_to_the_config(model_type, change, code, small, copy):
    folder = copy(small(model_type))
    with editing_json(folder / "config.json") as config:
        config |= change
    assert code in codes(ckptfix.verify(folder, quick=True))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model_type": "unheard_of", "architectures": ["UnheardOfForCausalLM"]}, "has no causal language model"),
        ({"architectures": ["MineForCausalLM"], "auto_map": {"AutoModelForCausalLM": "mine.Mine"}}, "own code"),
        (
            {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "auto_map": {"AutoConfig": "mine.C"}},
            "own code",
        ),
        ({"hidden_act": "unheard-of"}, "cannot build it"),
    ],
)
def test_a_model_that_transformers_lacks_gets_the_file_checks_and_no_tokens(change, reason, small, copy, tmp_path):
    folder = copy(small("qwen3"))
    (folder / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with editing_json(folder / "config.json") as config:
        config |= change
    report = ckptfix.verify(folder)
    (note,) = (item.message for item in report.findings if item.code == "check-not-run")
    assert report.ok and report.forward is None and note.startswith("No tokens ran") and reason in note
    with editing_tensors(folder) as tensors:
        del tensors[f"{LAYER}.self_attn.o_proj.weight"]
    assert_found(folder, "tensor-missing", f"{LAYER}.self_attn.o_proj.weight")
    assert not (tmp_path / "ran").exists()


def test_a_config_cannot_choose_code(small, copy, tmp_path):
    folder = copy(small("qwen3_moe"))
    (folder / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with editing_json(folder / "config.json") as config:
        config["auto_map"] = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
        config |= dict.fromkeys(
            ("_attn_implementation", "attn_implementation", "_experts_implementation"), "org/kernel"
        )
    assert ckptfix.verify(folder, reference=small("qwen3_moe")).forward.logits.top1_agreement == 1
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("model_type", ["mixtral", "granitemoe", "llama4_text"])
@pytest.mark.parametrize("recipe", sample(["nvfp4", "fp8"], "nvfp4"))
def test_modelopts_export_matches_its_reference_and_becomes_what_transformers_loads(model_type, recipe, small, out):
    """It parts Granite's experts, and leaves Llama 4's stacked."""
    folder = small(model_type, recipe=recipe)
    report = ckptfix.verify(folder, reference=small(model_type), vllm="none")
    assert codes(report) == set() and report.comparison.min_cosine > 0.99 and report.forward.first_wrong is None
    assert any(".experts." in item.name for item in report.forward.input_ranges)
    assert ckptfix.convert(folder, out, to="bf16").ok and tensors_of(out).keys() == tensors_of(small(model_type)).keys()
    logits = transformers_logits(out, IDS)
    assert torch.cosine_similarity(streamed_logits(folder, IDS), logits, dim=-1).median() > 0.9999


def test_quantized_stacks_are_copied_and_repaired_as_stacks(small, copy, out):
    healthy = small("llama4_text", recipe="nvfp4")
    name = f"{LAYER}.feed_forward.experts.down_proj_weight_scale_2"
    with editing_tensors(folder := copy(healthy)) as tensors:
        tensors[name] = 1 / tensors[name]
    assert_found(folder, "scale-inverted", name)
    assert ckptfix.convert(folder, out).target == "same"
    before, after = tensors_of(healthy), tensors_of(out)
    assert before.keys() == after.keys() and after.pop(name) == pytest.approx(before[name])
    assert all(torch.equal(before[name].float(), after[name].float()) for name in after)


@pytest.mark.parametrize("model_type", ["granitemoe", "unheard_of"])
def test_stacks_in_fp8_with_a_scale_for_each_row(model_type, small, copy, out):
    folder = copy(small("granitemoe"))
    with editing_tensors(folder) as tensors, editing_json(folder / "config.json") as config:
        for name in [name for name in tensors if name.endswith("_linear.weight")]:
            weights = tensors.pop(name).float()
            scale = weights.abs().amax(-1, keepdim=True) / 448
            if model_type == "unheard_of":
                name = name.replace("input_linear.weight", "experts.gate_up_proj")
                name = name.replace("output_linear.weight", "experts.down_proj")
            tensors |= {name: (weights / scale).to(torch.float8_e4m3fn), f"{name}_scale": scale}
        scheme = {"num_bits": 8, "type": "float", "strategy": "channel"}
        groups = {"experts": {"targets": ["re:.*experts"], "weights": scheme}}
        config["quantization_config"] = {"quant_method": "compressed-tensors", "format": "float-quantized"}
        config["quantization_config"]["config_groups"] = groups
        config["model_type"] = model_type
    assert ckptfix.convert(folder, out, to="bf16").ok
    stacks = [value for name, value in sorted(tensors_of(out).items()) if value.ndim == 3]
    wanted = [value for name, value in tensors_of(small("granitemoe")).items() if value.ndim == 3]
    assert len(stacks) == len(wanted) == 8
    for stack in stacks:
        assert min((stack - other).norm() / other.norm() for other in wanted if other.shape == stack.shape) < 0.04
    assert "quantization_config" not in json.loads((out / "config.json").read_text())


@pytest.mark.parametrize(("gpu", "severity"), [("a100", "warning"), ("h100", "error")])
def test_input_scales_are_held_to_real_inputs(gpu, severity, small, copy, tmp_path):
    name = f"{LAYER}.mlp.down_proj.input_scale"
    with editing_tensors(folder := copy(small("llama", recipe="fp8"))) as tensors:
        tensors[name] /= 30
    (tmp_path / "prompts.json").write_text(json.dumps(IDS.tolist()))
    report = ckptfix.verify(folder, gpu=gpu, prompts=tmp_path / "prompts.json")
    assert [(item.severity, item.where) for item in report.findings if "clipped" in item.code] == [(severity, (name,))]


def test_keys_and_values_are_held_to_their_scales(small, copy):
    healthy = small("qwen3", recipe="nvfp4-fp8kv")
    assert len(ckptfix.verify(healthy).forward.kv_ranges) == 8
    name = f"{LAYER}.self_attn.k_proj.k_scale"
    with editing_tensors(folder := copy(healthy)) as tensors:
        tensors[name] = torch.full_like(tensors[name], 0.002)
    assert named(ckptfix.verify(folder), "kv-scale-unfit") == {name}


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_the_weights_held_at_once_do_not_grow_with_the_depth(model_type, small, monkeypatch):
    alive, sizes, decoded = weakref.WeakValueDictionary(), [], weights._decoded

    def counting(packed, device):
        values = decoded(packed, device)
        alive[len(sizes)] = values.untyped_storage()
        sizes.append(sum(storage.nbytes() for storage in alive.values()))
        return values

    monkeypatch.setattr(weights, "_decoded", counting)
    peaks = []
    for layers in (2, 12):
        streamed_logits(small(model_type, num_hidden_layers=layers), IDS)
        peaks.append(max(sizes))
    assert peaks[0] == peaks[1] <= 4 * 3 * 64 * 96  # One MLP, in float32.


def test_quantized_stacks_in_a_layout_that_is_not_read_are_refused_and_not_taken_as_they_are(small, copy):
    with editing_tensors(folder := copy(small("jetmoe", num_local_experts=4, kv_channels=16))) as tensors:
        name = f"{LAYER}.mlp.input_linear.weight"
        tensors |= {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale": torch.ones(4)}
    assert_found(folder, "format-unsupported", name)


def test_a_towers_norm_may_have_been_through_one_plus_its_weight(tmp_path, copy):
    with editing_tensors(folder := copy(reference := wrapped(tmp_path / "wrapped"))) as tensors:
        tensors |= {name: (value / 4 + 1) - 1 for name, value in tensors.items() if "soft_emb_norm" in name}
    with editing_tensors(reference) as tensors:
        tensors |= {name: value / 4 for name, value in tensors.items() if "soft_emb_norm" in name}
    assert ckptfix.verify(folder, reference=reference).ok


@pytest.fixture
def llava(copy):
    """The tiny FP8 Llama in a wrapper, under the names that transformers saves."""
    folder = copy(fixture("llama-llmcompressor015-fp8"))
    with editing_tensors(folder) as tensors, editing_json(folder / "config.json") as config:
        tensors |= {f"language_model.{name}": tensors.pop(name) for name in list(tensors)}
        text = {key: config.pop(key) for key in list(config) if key != "quantization_config"}
        del text["tie_word_embeddings"]
        config |= {"model_type": "llava", "architectures": ["LlavaForConditionalGeneration"], "text_config": text}
    return folder


@pytest.mark.parametrize("head", ["lm_head", "language_model.lm_head", None])
def test_a_wrappers_list_may_have_either_name_for_a_module(head, llava, out):
    with editing_json(llava / "config.json") as config:
        config["quantization_config"]["ignore"] = [head] if head else []
    assert codes(ckptfix.verify(llava)) == (set() if head else {"exclude-list-wrong"})
    assert ckptfix.convert(llava, out).target == "same"
    if not head:
        written = (out / "config.json").read_text()
        assert all(
            f'"{root}.layers.0.mlp.up_proj"' in written for root in ("language_model.model", "model.language_model")
        )


def test_a_wrapper_ties_its_head_only_if_transformers_does(llava):
    with editing_tensors(llava) as tensors:
        del tensors["language_model.lm_head.weight"]
    assert codes(ckptfix.verify(llava)) == {"tensor-missing"}


@pytest.mark.parametrize(
    ("model_type", "change"),
    [
        ("llama", {"num_attention_heads": 3}),
        ("llama", {"num_hidden_layers": 0}),
        ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 10000.0}}),
        ("mixtral", {"num_experts_per_tok": 9}),
        ("mixtral", {"num_experts_per_tok": 0}),
    ],
)
def test_a_config_that_cannot_be_right_is_an_error(model_type, change, small, copy):
    with editing_json((folder := copy(small(model_type))) / "config.json") as config:
        config |= change
    assert "config-invalid" in codes(ckptfix.verify(folder, quick=True))


def test_prompts_are_cut_to_the_positions_that_were_learned(small):
    report = ckptfix.verify(small("gpt2", n_positions=50), forward=True)
    assert report.ok and report.forward.tokens == 256


@pytest.mark.parametrize("shape", [(4,), (4, 2), (1,)])
def test_a_repaired_stack_of_scales_keeps_its_shape(shape, small, copy, out):
    name = f"{LAYER}.feed_forward.experts.gate_up_proj_weight_scale_2"
    with editing_tensors(folder := copy(small("llama4_text", recipe="nvfp4"))) as tensors:
        right = tensors[name].expand(shape).clone()
        tensors[name] = 1 / right
    assert ckptfix.convert(folder, out).target == "same"
    torch.testing.assert_close(tensors_of(out)[name], right)


def test_a_stray_beside_the_layers_is_a_fault_only_within_the_decoder(small, copy):
    with editing_tensors(folder := copy(small("llama"))) as tensors:
        tensors |= {"model.norm.bias": torch.ones(64), "value_head.weight": torch.ones(1, 64)}
    assert named(ckptfix.verify(folder, quick=True), "tensor-unexpected") == {"model.norm.bias"}


@pytest.mark.parametrize("model_type", ["gemma3_text", "inkling_text"])
def test_attention_in_blocks_gives_the_same_logits(model_type, tmp_path, monkeypatch):
    """Inkling's has a bias for each pair of tokens, which a block of queries does not fit."""
    monkeypatch.setattr("ckptfix.forward.attention._BLOCK", 7)
    assert survey.outcome(model_type, tmp_path) == "same"
