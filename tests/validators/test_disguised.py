"""Damage that looks like something harmless, such as a wrong label. Repairing that would pass garbage off as sound."""

import pytest
import torch

import ckptfix
from tests.support import (
    EXAMPLE,
    GPTQ,
    NEMOTRON,
    REFERENCE,
    codes,
    corpus,
    editing_json,
    editing_tensors,
    tensors_of,
    verify_files,
)
from tests.validators.checking import assert_found, assert_refused, assert_repaired

EXPERTS = "model.layers.0.mlp.experts"
DOWN = "backbone.layers.1.mixer.experts.0.down_proj"


def test_an_order_that_only_the_user_knows_does_not_serve(copy, out):
    folder, halves = copy(REFERENCE), torch.cat([torch.arange(0, 384, 2), torch.arange(1, 384, 2)])
    with editing_tensors(folder) as tensors:
        tensors |= {name: tensor[..., halves] for name, tensor in tensors.items() if "gate_up_proj" in name}
    assert verify_files(folder, reference=REFERENCE, source_gate_up="gate-first", vllm="none").ok
    assert codes(verify_files(folder, reference=REFERENCE, source_gate_up="gate-first")) == {"gate-up-misordered"}
    assert assert_repaired(folder, REFERENCE, out, source_gate_up="gate-first").changed


@pytest.mark.parametrize(
    ("source", "name", "part", "value", "code"),
    [
        ("onecomp140-g64", f"{EXPERTS}.1.down_proj.qzeros", ..., 0, "zero-point-implausible"),
        ("onecomp140-g64", f"{EXPERTS}.1.down_proj.qzeros", (2, -1), 0, "zero-point-implausible"),
        ("onecomp140-g64-asym", f"{EXPERTS}.1.down_proj.qzeros", ..., 0, "zero-point-implausible"),
        ("onecomp140-g64", f"{EXPERTS}.1.down_proj.g_idx", ..., 0, "tensor-shape"),
        ("gptqmodel-g64", f"{EXPERTS}.1.gate_proj.scales", ..., 0, "matrix-blank"),
        ("modelopt049-mxfp4-mlp", f"{EXPERTS}.down_proj", 2, 0, "matrix-blank"),
        ("modelopt049-nvfp4", "model.embed_tokens.weight", ..., 0, "matrix-blank"),
        ("modelopt049-nvfp4", "model.norm.weight", ..., 0, "matrix-blank"),
        ("modelopt049-nvfp4", "lm_head.weight", (3, 3), 1e38, "value-implausible"),
        ("modelopt049-nvfp4", f"{EXPERTS}.down_proj_weight_scale_2", ..., 1, "scale-implausible"),
    ],
)
def test_overwritten_values(source, name, part, value, code, copy, out):
    folder = copy(corpus(f"gptoss-square-{source}"))
    with editing_tensors(folder) as tensors:
        tensors[name][part] = value
    assert_found(folder, code, name)
    assert_refused(folder, out, code, allow_lossy=True)


@pytest.mark.parametrize("value", [1.0, 1000.0])
def test_a_global_scale_unlike_its_neighbours_is_not_taken_for_a_reciprocal(value, copy, out):
    folder = copy(NEMOTRON)
    with editing_tensors(folder) as tensors:
        tensors[f"{DOWN}.weight_scale_2"].fill_(value)
    assert_found(folder, "scale-implausible", f"{DOWN}.weight_scale_2")
    assert_refused(folder, out, "scale-implausible", allow_lossy=True)


def test_inverted_input_scales(copy, out):
    folder = copy(NEMOTRON)
    with editing_tensors(folder) as tensors:
        tensors |= {name: 1 / scale for name, scale in tensors.items() if "experts" in name and "input_scale" in name}
    assert_found(folder, "scale-implausible", DOWN.replace("down", "up") + ".input_scale", vllm="0.34.0", gpu="b200")
    assert_refused(folder, out, "scale-implausible", gpu="b200")
    assert_repaired(folder, NEMOTRON, out, gpu="b200", weight_only=True)


def test_integer_scales_that_have_all_lost_columns(copy, out):
    folder = copy(corpus("gptoss-square-llmcompressor015-w4a16-g64"))
    with editing_tensors(folder) as tensors:
        tensors |= {name: scales[:, :1] for name, scales in tensors.items() if name.endswith("weight_scale")}
    assert_refused(folder, out, "tensor-shape")


def test_tied_embeddings_are_written_out(copy, out):
    folder = copy(EXAMPLE)
    with editing_tensors(folder) as tensors, editing_json(folder / "config.json") as config:
        del tensors["lm_head.weight"]
        config["tie_word_embeddings"] = True
    assert_found(folder, "embeddings-tied", "tie_word_embeddings", vllm="0.35")
    assert_found(folder, "embeddings-tied", "tie_word_embeddings", "warning")  # transformers does tie them.
    assert_repaired(folder, folder, out)
    assert torch.equal(tensors_of(out)["lm_head.weight"], tensors_of(out)["model.embed_tokens.weight"])


@pytest.mark.parametrize(
    ("source", "target", "edit"),
    [
        (EXAMPLE, "nvfp4", {"gate_up": "up-first"}),
        (EXAMPLE, "cutlass", {"quant_method": "modelopt"}),
        (GPTQ, "humming", {"dtype": "float4e2m1"}),
    ],
)
def test_an_edit_to_what_an_outputs_bytes_mean(source, target, edit, out, tmp_path):
    ckptfix.convert(source, out, to=target)
    with editing_json(out / "config.json") as config:
        config["quantization_config"] |= edit
    assert_found(out, "hash-mismatch", next(iter(edit)), quick=True)
    assert_refused(out, tmp_path / "again", "hash-mismatch")


def test_the_activation_that_the_plugin_would_use(out):
    ckptfix.convert(EXAMPLE, out)
    with editing_json(out / "config.json") as config:
        config["quantization_config"]["swiglu"]["limit"] = 1.0
    assert_found(out, "label-mismatch", "swiglu")


@pytest.mark.parametrize(
    ("source", "edit", "code"),
    [
        (EXAMPLE, {"rope_scaling": {"rope_type": "default"}}, "setting-differs"),
        (NEMOTRON, {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 32}, "setting-differs"),
        (NEMOTRON, {"hybrid_override_pattern": "MEME"}, "config-invalid"),
        (NEMOTRON, {"layer_norm_epsilon": -1}, "config-invalid"),
        (NEMOTRON, {"n_shared_experts": 2}, "config-invalid"),
    ],
)
def test_settings_that_no_shape_shows(source, edit, code, copy):
    folder = copy(source)
    with editing_json(folder / "config.json") as config:
        config |= edit
    assert codes(verify_files(folder, reference=source, vllm="none")) == {code}


def test_a_damaged_index_makes_the_output_stale(out):
    ckptfix.convert(NEMOTRON, out)
    (out / "model.safetensors.index.json").write_text("{}")
    assert not ckptfix.convert(NEMOTRON, out, force=True).current and verify_files(out).ok


def test_force_keeps_a_users_file_among_the_templates(copy, out):
    source = copy(EXAMPLE)
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates" / "tools.jinja").write_text("theirs")
    ckptfix.convert(source, out)
    (out / "additional_chat_templates" / "mine.jinja").write_text("mine")
    assert ckptfix.convert(source, out, tp=2, force=True).ok
    assert {path.read_text() for path in (out / "additional_chat_templates").iterdir()} == {"theirs", "mine"}


def test_integer_rows_that_humming_cannot_unpack(out):
    source = corpus("nemotron-llmcompressor015-w4a16-g16")
    assert "kernel-size" in codes(verify_files(source, vllm="0.34.0", gpu="h100"))
    assert_repaired(source, source, out, vllm="0.34.0", gpu="h100")
