import json
import re

import pytest
import torch

import ckptfix
from tests.plain_writers import repack_gptq
from tests.support import (
    EXAMPLE,
    GPTQ,
    NEMOTRON,
    TRAINED_EXAMPLE,
    codes,
    corpus,
    decoded,
    editing_json,
    editing_tensors,
    named,
    tensors_of,
    verify_files,
)
from tests.validators.checking import assert_found, assert_needs_consent, assert_refused, assert_repaired

EXPERTS = "model.layers.1.mlp.experts"
UP = "backbone.layers.3.mixer.experts.5.up_proj"
BLOCK_SCALES = [(EXAMPLE, f"{EXPERTS}.gate_up_proj_weight_scale"), (NEMOTRON, f"{UP}.weight_scale")]


def octets(tensor):
    return tensor.view(torch.uint8).view(-1)


@pytest.mark.parametrize(("source", "name"), BLOCK_SCALES)
@pytest.mark.parametrize("byte", [0x7F, 0xFF])
def test_a_nan_block_scale_is_clamped_with_consent(source, name, byte, copy, out):
    folder = copy(source)
    with editing_tensors(folder) as tensors:
        place = int(octets(tensors[name]).argmax())  # This one was 448, so the clamp restores it.
        octets(tensors[name])[place] = byte
    assert_found(folder, "scale-not-finite", name)
    assert_needs_consent(folder, source, out, "scale-not-finite")


@pytest.mark.parametrize(("source", "name"), BLOCK_SCALES)
def test_a_negative_block_scale_gives_its_sign_to_the_codes(source, name, copy, out):
    folder = copy(source)
    with editing_tensors(folder) as tensors:
        octets(tensors[name])[-1] |= 0x80
    assert_found(folder, "scale-negative", name)
    assert assert_repaired(folder, folder, out, to="marlin").fidelity == "exact"


BAD_SCALARS = [
    (0.0, "scale-degenerate"),
    (1e-42, "scale-degenerate"),
    (float("inf"), "scale-not-finite"),
    (float("nan"), "scale-not-finite"),
]


@pytest.mark.parametrize(("value", "code"), BAD_SCALARS)
def test_a_bad_global_scale_is_refused(value, code, copy, out):
    folder = copy(NEMOTRON)
    with editing_tensors(folder) as tensors:
        tensors[f"{UP}.weight_scale_2"].fill_(value)
    assert_found(folder, code, f"{UP}.weight_scale_2")
    assert_refused(folder, out, code, allow_lossy=True)


@pytest.mark.parametrize(("value", "code"), [*BAD_SCALARS, (None, "input-scale-missing")])
def test_a_bad_or_absent_input_scale_takes_the_layers_largest(value, code, copy, out, tmp_path):
    folder, name = copy(NEMOTRON), "backbone.layers.3.mixer.experts.5.down_proj.input_scale"
    with editing_tensors(folder) as tensors:
        del tensors[name]
        largest = max(scale for key, scale in tensors.items() if "3.mixer.experts" in key and "down_proj.input" in key)
        tensors |= {} if value is None else {name: torch.tensor(value)}
    assert_found(folder, code, name)
    assert_needs_consent(folder, NEMOTRON, out, code)
    assert tensors_of(out)[name] == largest
    assert assert_repaired(folder, NEMOTRON, tmp_path / "w4a16", weight_only=True).fidelity == "exact"


def test_thousands_of_like_faults_fold_into_one_finding(synthetic, copy):
    folder = copy(synthetic("nemotron", "nvfp4", n_routed_experts=100))
    with editing_tensors(folder) as tensors:
        tensors |= {
            name: torch.tensor(float("nan")) for name in tensors if ".experts." in name and "input_scale" in name
        }
    (fault,) = (item for item in verify_files(folder, vllm="none").findings if item.severity == "error")
    assert len(fault.where) == 200


def test_a_copied_input_scale_matters_only_where_activations_are_quantized(copy, out, tmp_path):
    folder, name = copy(NEMOTRON), "backbone.layers.3.mixer.experts.5.down_proj.input_scale"
    with editing_tensors(folder) as tensors:
        tensors |= {key: tensors[key.replace("down", "up")] for key in tensors if key.endswith("down_proj.input_scale")}
    assert_found(folder, "input-scale-copied", name, "warning", vllm="0.34.0", gpu="a100")
    assert_found(folder, "input-scale-copied", name, vllm="0.34.0", gpu="b200")
    assert "--weight-only" in assert_refused(folder, out, "input-scale-copied", gpu="b200").findings[0].fix
    assert_repaired(folder, NEMOTRON, out, gpu="b200", weight_only=True)
    layers = json.loads((out / "config.json").read_text())["quantization_config"]["quantized_layers"]
    assert layers["backbone.layers.3.mixer.experts"]["quant_algo"] == "W4A16_NVFP4"


def test_modelopt_042s_copied_input_scale():
    assert_found(
        corpus("gptoss-square-modelopt042-nvfp4"), "input-scale-copied", f"{EXPERTS}.down_proj_input_scale", "warning"
    )


@pytest.mark.parametrize(
    ("source", "module", "scale", "sign"),
    [
        ("gptoss-square-modelopt049-nvfp4", "model.layers.0.self_attn.k_proj", "weight_scale_2", 1),
        ("gptoss-square-llmcompressor015-nvfp4", f"{EXPERTS}.2.up_proj", "weight_global_scale", -1),
    ],
)
@pytest.mark.parametrize("factor", [2.0, 1.3])
def test_fused_matrices_with_different_global_scales(source, module, scale, sign, factor, copy, out):
    folder = copy(corpus(source))
    with editing_tensors(folder) as tensors:
        tensors[f"{module}.{scale}"] *= factor**sign
        tensors[f"{module}.weight_scale"] = (tensors[f"{module}.weight_scale"].float() / factor).to(torch.float8_e4m3fn)
    assert_found(folder, "scale-not-shared", f"{module}.{scale}")
    if factor == 2:
        assert assert_repaired(folder, corpus(source), out).fidelity == "exact"
    else:
        assert 0 < assert_needs_consent(folder, None, out, "scale-not-shared").added_error < 0.05


@pytest.mark.parametrize("name", [f"{UP}.weight_scale_2", "backbone.layers.0.mixer.in_proj.weight_scale"])
def test_an_inverted_global_scale(name, copy, out):
    folder = copy(NEMOTRON)
    with editing_tensors(folder) as tensors:
        tensors[name] = 1 / tensors[name]
    assert_found(folder, "scale-inverted", name)
    assert_repaired(folder, None, out)
    torch.testing.assert_close(decoded(out), decoded(NEMOTRON), rtol=1e-6, atol=0)


def test_an_inverted_scale_that_only_a_reference_shows(copy, out):
    folder, reference = copy(NEMOTRON), copy(NEMOTRON, "reference")
    for side, value in ((folder, 4.0), (reference, 0.25)):
        with editing_tensors(side) as tensors:
            tensors |= {name: torch.tensor(0.25) for name in tensors if name.endswith("weight_scale_2")}
            fp8 = [name for name in tensors if name.endswith("weight_scale") and tensors[name].ndim == 0]
            tensors |= dict.fromkeys(fp8, torch.tensor(1.5))
            tensors[f"{UP}.weight_scale_2"].fill_(value)
    assert verify_files(folder).ok
    assert_repaired(folder, reference, out, reference=reference)


@pytest.mark.parametrize(("bits", "symmetric"), [(4, True), (4, False), (8, True)])
@pytest.mark.parametrize("v2", [True, False])
def test_zero_points_under_the_other_label(symmetric, v2, bits, synthetic, tmp_path, copy, out):
    repack_gptq(synthetic("gpt-oss", "bf16"), tmp_path / "healthy", bits=bits, symmetric=symmetric, v2=v2)
    folder = copy(tmp_path / "healthy")
    with editing_json(folder / "config.json") as config:
        config["quantization_config"]["checkpoint_format"] = "gptq" if v2 else "gptq_v2"
    assert_found(folder, "zero-point-convention", f"{EXPERTS}.0.up_proj.qzeros")
    assert_repaired(folder, tmp_path / "healthy", out)


@pytest.mark.parametrize("name", ["gptoss-square-onecomp140-g64", "gptoss-square-onecomp140-g64-asym"])
def test_a_real_producers_zero_points_moved_by_one(name, copy, out):
    folder = copy(corpus(name))
    with editing_tensors(folder) as tensors:
        tensors |= {key: words + 0x11111111 for key, words in tensors.items() if key.endswith("qzeros")}
    assert_found(folder, "zero-point-convention", "checkpoint_format")
    assert_repaired(folder, corpus(name), out)


def test_act_order(out):
    folder = corpus("gptoss-square-onecomp140-g64-actorder")
    assert_found(folder, "act-order", f"{EXPERTS}.0.up_proj.g_idx", "warning")
    assert "--to int8" in assert_refused(folder, out, "target-unsuitable", to="int4").findings[0].fix
    assert assert_repaired(folder, None, out).target == "bf16"


@pytest.mark.parametrize(
    ("source", "name", "code"),
    [
        (EXAMPLE, "model.embed_tokens.weight", "value-not-finite"),
        (EXAMPLE, "lm_head.weight", "value-not-finite"),
        (EXAMPLE, f"{EXPERTS}.gate_up_proj_bias", "value-not-finite"),
        (NEMOTRON, "backbone.layers.0.mixer.in_proj.weight", "value-not-finite"),
        (GPTQ, "model.norm.weight", "value-not-finite"),
        (GPTQ, f"{EXPERTS}.3.up_proj.scales", "scale-not-finite"),
    ],
)
@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
def test_a_value_that_is_not_finite(source, name, code, value, copy, out):
    folder = copy(source)
    with editing_tensors(folder) as tensors:
        is_fp8 = tensors[name].element_size() == 1
        tensors[name].view(-1)[-1:] = torch.tensor([float("nan") if is_fp8 else value]).to(tensors[name].dtype)
    assert_found(folder, code, name)
    assert_refused(folder, out, code, allow_lossy=True)


def test_a_nan_exponent(synthetic, copy, out):
    folder, name = copy(synthetic("gpt-oss", "mxfp4")), f"{EXPERTS}.down_proj_scales"
    with editing_tensors(folder) as tensors:
        tensors[name][2, 5, 1] = 0xFF
    assert_found(folder, "scale-not-finite", name)
    assert_refused(folder, out, "scale-not-finite", allow_lossy=True)


@pytest.mark.parametrize(
    ("source", "name", "part"),
    [
        (EXAMPLE, f"{EXPERTS}.down_proj", 2),
        (EXAMPLE, f"{EXPERTS}.gate_up_proj_weight_scale", 3),
        (NEMOTRON, f"{UP}.weight", ...),
        (GPTQ, f"{EXPERTS}.3.up_proj.qweight", ...),
    ],
)
def test_an_all_zero_expert(source, name, part, copy, out):
    folder = copy(source)
    with editing_tensors(folder) as tensors:
        tensors[name].view(torch.uint8)[part] = 0
    assert_found(folder, "matrix-blank", name)
    assert_refused(folder, out, "matrix-blank", allow_lossy=True)


def test_scales_that_marlin_would_lose_are_counted(copy, out, tmp_path):
    folder, name = copy(EXAMPLE), f"{EXPERTS}.gate_up_proj_weight_scale"
    with editing_tensors(folder) as tensors:
        octets(tensors[name])[:5] = 3
    kept = ckptfix.convert(folder, tmp_path / "nvfp4")
    assert kept.target == "nvfp4" and name in named(kept, "scale-flushed") and "scale-flushed" in codes(kept, "info")
    assert_refused(folder, out, "scale-flushed", to="marlin")
    report = assert_repaired(folder, None, out, to="marlin", allow_lossy=True)
    assert report.fidelity == "lossy" and report.added_error > 0
    assert [item.message[:14] for item in report.findings if item.code == "scale-flushed"] == ["5 block scales"]
    before, after = decoded(folder), decoded(out)
    assert sum(int((before[key] != after[key]).any(-1).sum()) for key in before) == 5
    assert "scale-flushed" not in codes(verify_files(out), "warning")


@pytest.mark.parametrize(("source", "target"), [(TRAINED_EXAMPLE, "humming"), (NEMOTRON, "bf16")])
def test_experts_that_an_outlier_pushes_under_marlins_floor_are_kept_off_it(source, target, copy, out, tmp_path):
    with editing_tensors(folder := copy(source)) as tensors:
        for name in [name for name in tensors if re.search(r"layers\.1\..*\.experts\..*down_proj.weight_scale$", name)]:
            scales = tensors[name].float() / 2**14
            scales.view(-1)[0] = 448
            tensors[name] = scales.to(torch.float8_e4m3fn)
            tensors[f"{name}_2"] *= 2**14
    assert ckptfix.convert(folder, out, gpu="a100").target == target
    assert "scale-flushed" in codes(ckptfix.convert(folder, tmp_path / "named", to="nvfp4", gpu="a100"))
    assert ckptfix.convert(folder, tmp_path / "named", to="nvfp4", gpu="a100", ignore="scale-flushed").ok
    verdict = ckptfix.verify(tmp_path / "named", forward=False)
    assert codes(verdict) == {"scale-flushed"} and verdict.remedy.target == target
