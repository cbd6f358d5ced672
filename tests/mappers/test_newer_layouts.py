"""ModelOpt's weight-only FP8 and sliced in_proj, and compressed-tensors' stacked experts and long patterns."""

import pytest
import torch

import ckptfix
from ckptfix.mappers.dialects import compressed_tensors
from ckptfix.storage.documents import expressions_in
from tests.engines.rule_checkpoints import maker, write
from tests.producers import repacking
from tests.producers.answers import TOKENS, answers
from tests.support import (
    alarms,
    assert_same_model,
    codes,
    corpus,
    editing_json,
    editing_tensors,
    files_of,
    median_cosine,
    model_of,
    streamed_logits,
    tensors_of,
    verify_files,
)

pytest.importorskip("modelopt", reason="ModelOpt needs Python 3.11")
from tests.producers import modelopt

ON_HOPPER = {"gpu": "h100", "vllm": "0.36.0"}
SLICES = {
    "*z_proj": "w4a16",
    "*x_proj": "nvfp4",
    "*[BC]_proj": "fp8",
    "*out_proj": "nvfp4",
    "*up_proj": "nvfp4",
    "*down_proj": "nvfp4",
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return maker(tmp_path_factory.mktemp("newer"))


@pytest.fixture(scope="module")
def base(exported):
    return exported("nemotron", pattern="M*-")


@pytest.fixture(scope="module")
def sliced(base, tmp_path_factory):
    return modelopt.export_in_slices(base, tmp_path_factory.mktemp("sliced") / "export", SLICES, apart=True)


def test_slices_in_three_formats_give_modelopts_logits_and_match_the_reference(sliced, base):
    assert median_cosine(streamed_logits(sliced, TOKENS), answers(sliced)) > 0.9999
    report = verify_files(sliced, reference=base, **ON_HOPPER)
    assert (alarms(report), report.fleet[0].ok) == (set(), True)


def test_slices_stay_where_the_engine_reads_them_and_are_joined_elsewhere(sliced, base, tmp_path):
    kept = ckptfix.convert(sliced, tmp_path / "kept", **ON_HOPPER)
    assert (kept.target, kept.fidelity, tensors_of(tmp_path / "kept").keys()) == (
        "same",
        "exact",
        tensors_of(sliced).keys(),
    )
    assert "keys-skipped" in codes(verify_files(sliced, vllm="0.35.0"))
    joined = ckptfix.convert(sliced, tmp_path / "joined", vllm="0.35.0", reference=base)
    assert (joined.ok, joined.target, joined.fidelity) == (True, "modelopt", "rounding")
    assert tensors_of(tmp_path / "joined")["backbone.layers.0.mixer.in_proj.weight"].dtype == torch.bfloat16
    assert median_cosine(streamed_logits(tmp_path / "joined", TOKENS), answers(sliced)) > 0.9999


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("x_proj.weight_scale_2", lambda scale: scale * 4),
        ("B_proj.weight_scale", lambda scale: scale * float("nan")),
        ("x_proj.input_scale", lambda scale: scale * 0),
        ("C_proj.input_scale", lambda scale: scale * float("nan")),
    ],
)
def test_a_fault_in_one_slice_is_found(name, change, sliced, base, copy):
    with editing_tensors(broken := copy(sliced)) as tensors:
        tensors[f"backbone.layers.0.mixer.{name}"] = change(tensors[f"backbone.layers.0.mixer.{name}"])
    assert {
        item.rule for item in verify_files(broken, reference=base, **ON_HOPPER).findings if item.severity == "error"
    } >= {None}


def test_a_slice_is_held_to_its_own_label(sliced, copy):
    (source := copy(sliced)).joinpath("hf_quant_config.json").unlink()
    with editing_json(source / "config.json") as config:
        config["quantization_config"]["quantized_layers"]["backbone.layers.0.mixer.B_proj"]["quant_algo"] = "NVFP4"
    assert codes(verify_files(source, **ON_HOPPER)) == {"label-mismatch"}


def test_weight_only_fp8_gets_its_own_label_where_the_engine_has_one(base, tmp_path):
    export = modelopt.export(base, tmp_path / "export", {"*_proj": "fp8 weights"})  # 0.49 labels it FP8.
    assert "weight-only-mislabelled" in codes(verify_files(export, **ON_HOPPER))
    labelled = tmp_path / "labelled"
    assert ckptfix.convert(export, labelled, **ON_HOPPER).fidelity == "exact"
    assert b'"W8A16_FP8"' in files_of(labelled)["config.json"]
    assert median_cosine(streamed_logits(labelled, TOKENS), answers(export)) > 0.9999
    assert verify_files(labelled, reference=base).fleet[0].ok
    assert not verify_files(labelled, vllm="0.35.0").ok
    older = ckptfix.convert(labelled, tmp_path / "older", vllm="0.35.0")
    assert (older.target, older.fidelity) == ("fp8", "exact")


@pytest.mark.parametrize("fuse_gate_up", [True, False])
def test_gpt_oss_with_stacked_experts_is_the_same_model_and_converts(fuse_gate_up, tmp_path, out):
    source = corpus("gptoss-square-llmcompressor015-nvfp4")
    stacked = repacking.stacked(source, tmp_path / "stacked", fuse_gate_up=fuse_gate_up)
    assert tensors_of(stacked)["model.layers.0.mlp.experts.down_proj.weight_packed"].ndim == 3
    assert_same_model(stacked, source)
    assert verify_files(stacked, **ON_HOPPER).fleet[0].ok is False
    assert ckptfix.convert(stacked, out, **ON_HOPPER).target == "nvfp4"
    assert_same_model(out, source)


@pytest.mark.parametrize("name", ["nemotron-ct", "nemotron-int4-asymmetric"])
def test_nemotron_with_stacked_experts_loads_from_0_36_and_converts_for_earlier(name, made, tmp_path, out):
    stacked = repacking.stacked(repacking.listed(made(name), tmp_path / "listed"), tmp_path / "stacked")
    assert_same_model(stacked, made(name))
    assert [verify_files(stacked, vllm=vllm, gpu="a100").fleet[0].ok for vllm in ("0.34.0", "0.36.0")] == [False, True]
    assert ckptfix.convert(stacked, out, vllm="0.34.0", gpu="h100").fleet[0].ok
    assert_same_model(out, made(name))


@pytest.mark.parametrize("as_patterns", [False, True])
def test_experts_that_are_named_one_by_one_load_from_0_36(as_patterns, synthetic, tmp_path):
    source = write(
        compressed_tensors.write(model_of(synthetic("nemotron", "nvfp4", n_routed_experts=40))), tmp_path / "ct"
    )
    listed = repacking.listed(source, tmp_path / "listed", as_patterns)
    report = verify_files(listed, **ON_HOPPER)
    assert (alarms(report), report.fleet[0].ok) == (set(), True)
    assert verify_files(listed, vllm="0.35.0", gpu="h100").fleet[0].ok is False
    with editing_json(listed / "config.json") as config:
        (group,) = config["quantization_config"]["config_groups"].values()
        group["targets"] = [name for name in group["targets"] if not ("experts" in name and "down_proj" in name)]
    assert "exclude-list-wrong" in codes(verify_files(listed, **ON_HOPPER))


def test_patterns_for_the_largest_models_are_matched_and_explosive_ones_are_not():
    names = [f"backbone.layers.{layer}.mixer.experts.{n}.up_proj" for layer in range(108) for n in range(512)]
    for chosen in (names, names[1:6000]):  # A rectangle of indices, and a list of whole names.
        (pattern,) = expressions_in(repacking.as_one_pattern(chosen))
        assert pattern.match(chosen[-1]) and not pattern.match(f"{chosen[-1]}s")
    for explosive in ("(a+)+$", "(a|a)" * 20, "a?" * 20):
        assert expressions_in([f"re:{explosive}"]) is None


def test_a_pattern_that_cannot_be_matched_is_reported(made, copy):
    with editing_json((source := copy(made("nemotron-ct"))) / "config.json") as config:
        config["quantization_config"]["ignore"] = ["re:(a+)+$"]
    report = verify_files(source, **ON_HOPPER)
    assert "check-not-run" in codes(report, "warning") and report.fleet[0].ok is None
