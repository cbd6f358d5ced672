"""Faults from reports on other architectures, each planted in several families, and what is no fault."""

import json
from dataclasses import replace

import pytest
import torch

import ckptfix
from ckptfix.forward.arithmetic import quantized
from ckptfix.models.architecture import Slot
from ckptfix.models.model import Matrix
from ckptfix.storage.arrays import constant
from ckptfix.validators.difference import measure
from tests.support import (
    EXAMPLE,
    NEMOTRON,
    REFERENCE,
    TRAINED_REFERENCE,
    alarms,
    codes,
    corpus,
    editing_json,
    editing_tensors,
    fixture,
    named,
    run_cli,
    same_bytes,
    tensors_of,
)

LAYER = "model.layers.1"


@pytest.fixture
def healthy(request, small):
    """A folder, or a model type with a recipe."""
    return small(*request.param) if isinstance(request.param, tuple) else request.param


def for_each(*checkpoints):
    ids = ["-".join(item) if isinstance(item, tuple) else item.name for item in checkpoints]
    return pytest.mark.parametrize("healthy", checkpoints, ids=ids, indirect=True)


def files_verdict(folder, **options):
    return ckptfix.verify(folder, forward=False, **{"vllm": "none"} | options)


def assert_converts_back(folder, healthy, out):
    """To the very tensors that the healthy checkpoint converts to."""
    assert ckptfix.convert(folder, out, vllm="none").changed and ckptfix.convert(
        healthy, out.with_name("own"), vllm="none"
    )
    found, wanted = tensors_of(out), tensors_of(out.with_name("own"))
    assert found.keys() == wanted.keys() and all(same_bytes(found[name], wanted[name]) for name in found)


def edit_exclusions(folder, edit):
    for file, keys in (
        ("config.json", "quantization_config ignore"),
        ("hf_quant_config.json", "quantization exclude_modules"),
    ):
        if (folder / file).exists():
            with editing_json(folder / file) as config:
                section, key = keys.split()
                config[section][key] = edit(config[section][key])


@pytest.mark.parametrize(
    ("healthy", "module", "is_fault"),
    [
        (("qwen3_moe", "nvfp4"), "mlp.gate", True),
        (("qwen3_moe", "nvfp4"), "lm_head", True),
        (fixture("llama-llmcompressor015-fp8"), "lm_head", True),
        (("mixtral", "nvfp4"), "gate", False),
        (EXAMPLE, "router", False),
    ],
    indirect=["healthy"],
)
def test_a_dense_module_missing_from_the_list_is_a_fault_where_engines_quantize_it(
    healthy, module, is_fault, copy, out
):
    assert "exclude-list-wrong" not in codes(files_verdict(healthy))
    edit_exclusions(folder := copy(healthy), lambda entries: [entry for entry in entries if module not in entry])
    assert any(name.endswith(module) for name in named(files_verdict(folder), "exclude-list-wrong")) == is_fault
    assert ckptfix.convert(folder, out, vllm="none").ok and codes(files_verdict(out)) == set()


@pytest.mark.parametrize(
    ("healthy", "original", "dense", "partner"),
    [
        (("qwen3", "nvfp4"), ("qwen3",), f"{LAYER}.self_attn.k_proj", "q_proj"),
        (("qwen3", "nvfp4"), ("qwen3",), f"{LAYER}.mlp.up_proj", "gate_proj"),
        (("deepseek_v3", "nvfp4"), ("deepseek_v3",), f"{LAYER}.self_attn.kv_a_proj_with_mqa", "q_a_proj"),
        (EXAMPLE, REFERENCE, f"{LAYER}.self_attn.k_proj", "q_proj"),
    ],
    indirect=["healthy"],
)
def test_fused_projections_in_two_formats(healthy, original, dense, partner, small, copy, out):
    reference = small(*original) if isinstance(original, tuple) else original
    with editing_tensors(folder := copy(healthy)) as tensors:
        for name in [name for name in tensors if name.startswith(f"{dense}.") and not name.endswith("bias")]:
            del tensors[name]
        tensors[f"{dense}.weight"] = tensors_of(reference)[f"{dense}.weight"]
    edit_exclusions(folder, lambda entries: [*entries, dense])
    other = f"{dense.rpartition('.')[0]}.{partner}.weight"
    assert named(files_verdict(folder), "fused-formats-differ") >= {f"{dense}.weight", other}
    assert ckptfix.convert(folder, out, reference=reference).ok and codes(files_verdict(out)) == set()
    assert tensors_of(out)[other].dtype == torch.bfloat16


@pytest.mark.parametrize("family", ["glm4_moe", "nemotron"])
def test_a_dropped_mtp_block_is_uncounted_or_taken_from_the_reference(family, small, synthetic, copy, out):
    if family == "nemotron":
        reference = synthetic(family, "bf16", num_nextn_predict_layers=1)
        folder, prefix = copy(synthetic(family, "nvfp4", num_nextn_predict_layers=1)), "mtp."
    else:
        reference, folder, prefix = copy(small(family), "reference"), copy(small(family, "nvfp4")), "model.layers.4."
        with editing_tensors(reference) as tensors, editing_json(reference / "config.json") as config:
            last = [name for name in tensors if name.startswith("model.layers.3.")]
            tensors |= {name.replace("model.layers.3.", prefix): tensors[name].flip(0) for name in last}
            config["num_nextn_predict_layers"] = 1
    with editing_tensors(folder) as tensors, editing_json(folder / "config.json") as config:
        for name in [name for name in tensors if name.startswith(prefix)]:
            del tensors[name]
        config["num_nextn_predict_layers"] = 1
    assert "mtp-count-mismatch" in alarms(files_verdict(folder, reference=reference))
    drafting = ["--speculative-config", '{"method": "mtp"}']
    assert "mtp-count-mismatch" in codes(ckptfix.verify(folder, quick=True, engine_flags=drafting))

    assert ckptfix.convert(folder, out).changed
    assert json.loads((out / "config.json").read_text())["num_nextn_predict_layers"] == 0
    assert ckptfix.convert(folder, out, reference=reference, force=True).changed
    config = json.loads((out / "config.json").read_text())
    found, wanted = tensors_of(out), tensors_of(reference)
    assert all(same_bytes(found[name], wanted[name]) for name in wanted if name.startswith(prefix))
    assert config["num_nextn_predict_layers"] == 1 and prefix[:-1] in str(config["quantization_config"]["ignore"])
    assert "mtp-count-mismatch" not in alarms(files_verdict(out))


@for_each(("llama", "bf16"), ("qwen3_moe", "nvfp4"), EXAMPLE, NEMOTRON)
def test_rows_past_the_vocabulary_are_cut(healthy, copy, out):
    with editing_tensors(folder := copy(healthy)) as tensors:
        padded = [name for name in tensors if "embed" in name or name == "lm_head.weight"]
        tensors |= {name: torch.cat([tensors[name], tensors[name][:128].flip(1)]) for name in padded}
    assert named(files_verdict(folder), "rows-past-vocabulary") == {*padded, "vocab_size"}
    assert_converts_back(folder, healthy, out)


def test_actorder_by_channel_is_a_warning_that_convert_mends(copy, out):
    folder = copy(fixture("llama-llmcompressor015-w8a8"))
    with editing_json(folder / "config.json") as config:
        config["quantization_config"]["config_groups"]["group_0"]["weights"]["actorder"] = "static"
    report = ckptfix.verify(folder, quick=True)
    assert report.ok and "actorder-without-groups" in codes(report, "warning")
    assert ckptfix.convert(folder, out).changed and "actorder" not in (out / "config.json").read_text()


@pytest.mark.parametrize(
    ("healthy", "endings"),
    [
        (corpus("gptoss-square-mxfp4-openai"), {"_blocks": "_blocks_blocks", "_scales": "_blocks_scales"}),
        (fixture("llama-llmcompressor015-fp8"), {".weight": ".weight.weight", ".weight_scale": ".weight.weight_scale"}),
        (NEMOTRON, {".weight_scale": ".weight_scale.weight_scale"}),
    ],
    indirect=["healthy"],
)
def test_doubled_suffixes_are_renamed(healthy, endings, copy, out):
    with editing_tensors(folder := copy(healthy)) as tensors:
        for ending, doubled in endings.items():
            for name in [name for name in tensors_of(healthy) if name.endswith(ending)]:
                tensors[name.removesuffix(ending) + doubled] = tensors.pop(name)
    assert codes(files_verdict(folder)) == {"tensor-misnamed"}
    assert_converts_back(folder, healthy, out)


def transpose_stacks(folder, ending=""):
    with editing_tensors(folder) as tensors:
        names = [name for name, value in tensors.items() if value.ndim == 3 and name.endswith(ending)]
        tensors |= {name: tensors[name].mT.contiguous() for name in names}
    return {name for name in names if "scale" not in name}


@for_each(REFERENCE, EXAMPLE, ("granitemoe", "bf16"), ("llama4_text", "nvfp4"))
def test_both_transposed_stacks_are_named_and_turned(healthy, copy, out):
    stacks = transpose_stacks(folder := copy(healthy))
    assert named(files_verdict(folder), "experts-transposed") == stacks
    assert_converts_back(folder, healthy, out)


def made_square(folder, share):
    """The trained gpt-oss with half of its units twice, at this share of their strength. A half keeps its function."""
    with editing_tensors(folder) as tensors, editing_json(folder / "config.json") as config:
        for name, value in tensors.items():
            if "gate_up_proj" in name:
                tensors[name] = torch.cat([value, value[..., :128]], -1)
            elif name.endswith("down_proj"):
                tensors[name] = torch.cat([value[:, :64] * share, value[:, 64:], value[:, :64] * share], 1)
        config["intermediate_size"] = 192
    return folder


@pytest.mark.parametrize("ending", ["", "gate_up_proj"])
def test_trained_weights_show_whether_a_square_down_was_transposed_too(ending, copy, out):
    square = made_square(copy(TRAINED_REFERENCE, "square"), share=1)
    stacks = transpose_stacks(folder := copy(square), ending)
    assert named(files_verdict(folder), "experts-transposed") == stacks
    assert_converts_back(folder, square, out)


def test_a_transposed_square_down_alone_is_named_by_the_tokens(copy):
    square = made_square(copy(TRAINED_REFERENCE), share=0.5)
    transpose_stacks(square, "down_proj")
    report = ckptfix.verify(square)
    assert codes(report) == {"matrix-transposed"} and report.findings[0].command[-1].endswith("down_proj")


def test_the_rounding_of_small_matrices_is_not_taken_for_smoothing():
    generator = torch.Generator().manual_seed(0)
    for _ in range(300):
        weights = torch.randn(32, 32, generator=generator)
        rounded, exact = (
            Matrix.dense(constant(side.numpy(), "F32")) for side in (quantized(weights, "nvfp4"), weights)
        )
        assert measure(Slot("up_proj", "mlp", (), ""), replace(rounded, earlier_formats=("nvfp4",)), exact).passes


@pytest.mark.parametrize(("model_type", "offset"), [("gemma3_text", 1), ("qwen3", 0)])
@pytest.mark.parametrize("assumed", [0, 1])
def test_smoothing_is_sound_only_if_it_knows_how_the_norm_works(model_type, offset, assumed, small, copy):
    factors = (0.3 * torch.randn(64, generator=torch.Generator().manual_seed(0))).exp()
    with editing_tensors(folder := copy(small(model_type))) as tensors:
        for layer in (f"model.layers.{index}" for index in range(4)):
            norm = f"{layer}.input_layernorm.weight"
            tensors[norm] = ((tensors[norm].float() + assumed) / factors - assumed).bfloat16()
            for name in (f"{layer}.self_attn.{letter}_proj.weight" for letter in "qkv"):
                tensors[name] = (tensors[name] * factors).bfloat16()
    report = ckptfix.verify(folder, reference=small(model_type), forward=True)
    assert (report.forward.first_wrong is None) == report.ok == (assumed == offset)
    assert files_verdict(folder, reference=small(model_type)).ok == report.ok


@pytest.mark.parametrize(
    ("healthy", "ending"),
    [(("glm4_moe", "bf16"), "correction_bias"), (NEMOTRON, "correction_bias"), (REFERENCE, "router.bias")],
    indirect=["healthy"],
)
@pytest.mark.parametrize("is_even", [True, False])
def test_a_routers_bias_may_be_shifted_by_a_constant(healthy, ending, is_even, copy):
    with editing_tensors(folder := copy(healthy)) as tensors:
        for name in [name for name in tensors if name.endswith(ending)]:
            tensors[name] = tensors[name].float() - 0.5
            tensors[name][0] += 0 if is_even else 0.5
    assert ckptfix.verify(folder, reference=healthy, vllm="none").ok == is_even


@pytest.mark.parametrize(
    ("model_type", "gate", "up"),
    [("granitemoe", "input_linear", None), ("phi3", "gate_up_proj", None), ("mixtral", ".w1.", ".w3.")],
)
def test_swapped_gate_and_up_are_named_and_undone_however_they_are_stored(model_type, gate, up, small, copy, out):
    with editing_tensors(folder := copy(small(model_type))) as tensors:
        for name in [name for name in tensors if gate in name]:
            if up:
                tensors[name], tensors[name.replace(gate, up)] = tensors[name.replace(gate, up)], tensors[name]
            else:
                tensors[name] = tensors[name].roll(tensors[name].shape[-2] // 2, -2)
    report = files_verdict(folder, reference=small(model_type))
    assert codes(report) == {"gate-up-swapped"}
    assert run_cli(*(out if word == "DST" else word for word in report.remedy.command[1:])).returncode == 0
    found, wanted = tensors_of(out), tensors_of(small(model_type))
    assert found.keys() == wanted.keys() and all(same_bytes(found[name], wanted[name]) for name in found)


@pytest.mark.parametrize("is_own", [True, False])
def test_a_stored_head_under_a_config_that_ties_it(is_own, small, copy, out):
    with editing_tensors(folder := copy(small("llama"))) as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].roll(int(is_own), 0)
    assert ("head-not-tied" in codes(files_verdict(folder, vllm="0.28.0"))) == is_own
    assert files_verdict(folder, vllm="0.29.0").ok
    assert ckptfix.convert(folder, out).changed == is_own
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] != is_own


@pytest.mark.parametrize(("model_type", "is_fault"), [("mixtral", True), ("qwen3_moe", False)])
def test_a_quantized_router_is_a_fault_where_the_engine_builds_it_dense(model_type, is_fault, small, copy, out):
    with editing_tensors(folder := copy(small(model_type, "fp8"))) as tensors:
        for name in [name for name in tensors if name.endswith(".gate.weight")]:
            tensors[name] = (tensors[name] * 512).to(torch.float8_e4m3fn)
            tensors |= {
                f"{name}_scale": torch.tensor(1 / 512),
                name.replace("weight", "input_scale"): torch.tensor(0.1),
            }
    edit_exclusions(folder, lambda entries: [entry for entry in entries if "gate" not in entry])
    assert codes(ckptfix.verify(folder, forward=False)) == ({"router-quantized"} if is_fault else set())
    assert ckptfix.convert(folder, out).target == "same" and ckptfix.verify(out, forward=False).ok
