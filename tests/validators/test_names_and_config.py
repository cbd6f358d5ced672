import json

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
    named,
    tensors_of,
    verify_files,
)
from tests.validators.checking import assert_found, assert_refused, assert_repaired

EXPERTS = "model.layers.0.mlp.experts"
UP = "backbone.layers.1.mixer.experts.2.up_proj"


def test_keys_that_the_engine_skips(out):
    report = assert_found(EXAMPLE, "keys-skipped", f"{EXPERTS}.gate_up_proj_weight_scale_2", vllm="0.34.0")
    assert "parameters-unfilled" in codes(report)
    assert_repaired(EXAMPLE, EXAMPLE, out)


@pytest.mark.parametrize(
    ("source", "old", "new"),
    [
        (NEMOTRON, "backbone.embeddings.", "backbone.embedding."),
        (NEMOTRON, "backbone.", "model."),
        (NEMOTRON, "backbone.", "_orig_mod.backbone."),
        (GPTQ, ".self_attn.", "._orig_mod.self_attn."),
        (EXAMPLE, "_proj_weight_scale", "_proj.weight_scale"),
        (EXAMPLE, "gate_up_proj_weight_scale", "w13_weight_scale"),
    ],
)
def test_other_spellings(source, old, new, copy, out):
    folder = copy(source)
    with editing_tensors(folder) as tensors:
        renamed = {name.replace(old, new): tensors.pop(name) for name in list(tensors) if old in name}
        tensors |= renamed
    assert_found(folder, "tensor-misnamed", next(iter(renamed)))
    assert_repaired(folder, source, out)


@pytest.mark.parametrize(
    "name", [f"{UP}.weight_quantizer._amax", f"{UP}.weight_quantizer._double_scale", f"{UP}.weight$0"]
)
def test_quantizer_leftovers(name, copy, out):
    folder = copy(NEMOTRON)
    with editing_tensors(folder) as tensors:
        tensors[name] = torch.ones(1)
    assert_found(folder, "tensor-leftover", name)
    assert name in named(assert_repaired(folder, NEMOTRON, out), "tensor-leftover")
    assert name not in tensors_of(out)


def test_an_unknown_tensor_is_never_dropped_in_silence(copy, out):
    folder = copy(NEMOTRON)
    with editing_tensors(folder) as tensors:
        tensors["value_head.weight"] = torch.ones(4)
    assert_refused(folder, out, "tensor-unexpected")
    with editing_tensors(folder) as tensors:
        tensors[f"{UP}.weight_quantizer._svdquant_lora_a"] = torch.ones(8, 384)
    assert_refused(folder, out, "format-unsupported", allow_lossy=True)


def test_dense_experts_under_a_gptq_label(out):
    folder = corpus("gptoss-square-onecomp140-g64-denseexperts")
    assert_found(folder, "label-mismatch", f"{EXPERTS}.gate_up_proj", "warning")
    assert_repaired(folder, folder, out, to="int4")


@pytest.mark.parametrize(
    ("source", "name", "damage"),
    [
        (NEMOTRON, f"{UP}.weight_scale", lambda scales: scales[:, :12]),
        (NEMOTRON, f"{UP}.weight_scale", lambda scales: scales.T),
        (NEMOTRON, f"{UP}.weight_scale", lambda scales: scales.float() * 1.01),
        (NEMOTRON, f"{UP}.weight_scale_2", lambda scale: scale.expand(3)),
        (EXAMPLE, f"{EXPERTS}.down_proj_weight_scale", lambda scales: scales[:, :6]),
        (EXAMPLE, f"{EXPERTS}.down_proj_weight_scale", lambda scales: scales[..., :96]),
        (GPTQ, f"{EXPERTS}.1.up_proj.scales", lambda scales: scales[:2]),
    ],
)
def test_a_scale_of_the_wrong_shape_or_inexact_dtype(source, name, damage, copy, out):
    folder = copy(source)
    with editing_tensors(folder) as tensors:
        tensors[name] = damage(tensors[name])
    assert_found(folder, "tensor-shape", name)
    assert_refused(folder, out, "tensor-shape", allow_lossy=True)


def test_every_scale_halved_is_not_taken_for_groups_of_32(synthetic, copy, out):
    folder = copy(synthetic("nemotron", "nvfp4"))
    with editing_tensors(folder) as tensors:
        tensors |= {name: scales[:, ::2] for name, scales in tensors.items() if name.endswith("weight_scale")}
    assert_refused(folder, out, "tensor-shape")


@pytest.mark.parametrize(
    ("scheme", "name", "recode"),
    [
        ("nvfp4", f"{EXPERTS}.down_proj_weight_scale", lambda scales: scales.bfloat16()),
        ("nvfp4", f"{EXPERTS}.gate_up_proj_weight_scale", lambda scales: scales.view(torch.uint8)),
        ("nvfp4", "model.layers.0.self_attn.o_proj.weight_scale_2", lambda scale: scale.double()),
        ("mxfp4", f"{EXPERTS}.down_proj_scales", lambda exponents: exponents.float()),
        ("mxfp4", f"{EXPERTS}.gate_up_proj_scales", lambda exponents: (exponents.float() - 127).exp2().bfloat16()),
    ],
)
def test_scales_in_another_dtype_are_reencoded(scheme, name, recode, synthetic, copy, out):
    healthy = synthetic("gpt-oss", scheme)
    folder = copy(healthy)
    with editing_tensors(folder) as tensors:
        tensors[name] = recode(tensors[name])
    assert_found(folder, "scale-encoding", name)
    assert assert_repaired(folder, healthy, out).target == scheme


def test_a_group_cut_by_the_tp_split(out):
    assert "kernel-size" in codes(verify_files(NEMOTRON, tp=2, quick=True))
    assert_repaired(NEMOTRON, NEMOTRON, out, tp=2)
    assert ckptfix.inspect(out).sizes["moe_intermediate_size"] == 224


@pytest.mark.parametrize(("bits", "said"), [(2, "2-bit"), (3, "3-bit")])
def test_other_widths_are_refused_by_name(bits, said, copy, out):
    folder = copy(GPTQ)
    with editing_tensors(folder) as tensors, editing_json(folder / "config.json") as config:
        config["quantization_config"]["bits"] = bits
        tensors |= {
            name: words[: len(words) * bits // 4] for name, words in tensors.items() if name.endswith("qweight")
        }
    assert said in assert_refused(folder, out, "format-unsupported").findings[0].message


def _edit_quantization(folder, files, edit):
    for file, key in (("config.json", "quantization_config"), ("hf_quant_config.json", "quantization")):
        if file in files:
            with editing_json(folder / file) as document:
                edit(document[key], "ignore" if file == "config.json" else "exclude_modules")


BOTH = ("config.json", "hf_quant_config.json")


@pytest.mark.parametrize(
    ("files", "edit", "code", "name"),
    [
        (BOTH[1:], lambda q, _: q.update(quant_algo="FP8"), "label-conflict", "hf_quant_config.json"),
        (BOTH[:1], lambda q, _: q.update(group_size=32), "label-mismatch", "config.json"),
        (BOTH[:1], lambda q, _: q.update(quant_method="gptq"), "label-mismatch", "config.json"),
        (BOTH, lambda q, _: q.update(quant_algo="FP8"), "label-mismatch", EXPERTS),
        (BOTH, lambda q, key: q[key].remove("lm_head"), "exclude-list-wrong", "lm_head"),
        (BOTH, lambda q, key: q[key].append("model.layers.0.mlp*"), "exclude-list-wrong", EXPERTS),
        (BOTH[1:], lambda q, _: q.update(kv_cache_quant_algo="FP8"), "label-conflict", "hf_quant_config.json"),
    ],
)
def test_a_config_that_disagrees_is_rewritten_from_the_tensors(files, edit, code, name, copy, out):
    folder = copy(EXAMPLE)
    _edit_quantization(folder, files, edit)
    assert_found(folder, code, name, quick=True)
    assert_repaired(folder, EXAMPLE, out, to="modelopt")
    assert json.loads((out / BOTH[1]).read_text()) == json.loads((EXAMPLE / BOTH[1]).read_text())


def test_weight_only_labelled_w4a4(copy, out):
    folder = copy(EXAMPLE)
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if name.endswith("input_scale")]:
            del tensors[name]
    assert_found(folder, "weight-only-mislabelled", "quant_algo")
    assert_repaired(folder, EXAMPLE, out, to="modelopt")
    assert json.loads((out / "config.json").read_text())["quantization_config"]["quant_algo"] == "W4A16_NVFP4"


def test_an_exclude_list_with_the_wrong_prefix(out):
    folder = corpus("nemotron-modelopt042-nvfp4")
    report = assert_found(folder, "exclude-list-wrong", "backbone.layers.1.mixer.experts")
    assert "model.layers.0.mixer.conv1d" in named(report, "exclude-list-wrong")
    assert_repaired(folder, folder, out)


@pytest.mark.parametrize(
    ("source", "key", "value", "code", "name"),
    [
        (EXAMPLE, "num_hidden_layers", 1, "count-mismatch", "num_hidden_layers"),
        (EXAMPLE, "num_hidden_layers", 3, "tensor-missing", "model.layers.2.input_layernorm.weight"),
        (EXAMPLE, "num_local_experts", 8, "count-mismatch", "num_local_experts"),
        (NEMOTRON, "n_routed_experts", 4, "count-mismatch", "n_routed_experts"),
        (NEMOTRON, "num_hidden_layers", 5, "config-invalid", "num_hidden_layers"),
        (NEMOTRON, "hidden_size", "384", "config-invalid", "hidden_size"),
        (NEMOTRON, "model_type", "llama", "architecture-unknown", "model_type"),
    ],
)
def test_a_config_of_another_model(source, key, value, code, name, copy, out):
    folder = copy(source)
    with editing_json(folder / "config.json") as config:
        config[key] = value
    assert_found(folder, code, name)
    assert_refused(folder, out, code, allow_lossy=True)


@pytest.mark.parametrize(("stored", "declared"), [(0, 1), (1, 0), (1, 2)])
def test_the_mtp_count_is_corrected(stored, declared, synthetic, copy, out):
    healthy = synthetic("nemotron", "nvfp4", num_nextn_predict_layers=stored)
    folder = copy(healthy)
    with editing_json(folder / "config.json") as config:
        config["num_nextn_predict_layers"] = declared
    assert_found(folder, "mtp-count-mismatch", "num_nextn_predict_layers")
    assert_repaired(folder, healthy, out)
    assert json.loads((out / "config.json").read_text())["num_nextn_predict_layers"] == stored


@pytest.mark.parametrize(
    ("key", "value"), [("rope_theta", 1e4), ("rms_norm_eps", 1e-6), ("swiglu_limit", 5.0), ("num_experts_per_tok", 1)]
)
def test_settings_that_differ_from_the_reference(key, value, copy, out):
    folder = copy(EXAMPLE)
    with editing_json(folder / "config.json") as config:
        (config["rope_parameters"] if key == "rope_theta" else config)[key] = value
    assert_found(folder, "setting-differs", key, reference=REFERENCE)
    assert_refused(folder, out, "setting-differs", reference=REFERENCE)


def test_older_and_newer_spellings_of_rope_agree(copy):
    folder = copy(EXAMPLE)
    with editing_json(folder / "config.json") as config:
        config["rope_scaling"] = config.pop("rope_parameters")
        config["rope_theta"] = int(config["rope_scaling"].pop("rope_theta"))
        del config["swiglu_alpha"]
    assert verify_files(folder, reference=REFERENCE, vllm="none").ok
