"""`convert --recalibrate` on trained models: the scales that it writes, and what it refuses."""

import json
from itertools import product

import pytest
import torch

import ckptfix
from ckptfix.context import Progress, Team
from ckptfix.forward import Kernels, Setting
from ckptfix.forward.divergence import kl_by_token
from ckptfix.forward.prompts import prompts_for
from ckptfix.forward.runner import computing
from ckptfix.forward.texts import for_calibration, for_evaluation
from ckptfix.storage.arrays import scalar
from ckptfix.storage.locating import locate
from tests.support import (
    EXAMPLE,
    GPTQ,
    NEMOTRON,
    TRAINED_EXAMPLE,
    TRAINED_REFERENCE,
    alarms,
    codes,
    config_of,
    corpus,
    editing_tensors,
    fixture,
    model_of,
    reference_of,
    run_cli,
    run_json,
    same_bytes,
    sample,
    tensors_of,
)

KVCAST = "nemotron-trained-modelopt049-nvfp4-kvcast"
UNCALIBRATED = "nemotron-trained-llmcompressor015-nvfp4-fp8kv"


def is_input_scale(name):
    return name.endswith(("input_scale", "input_global_scale"))


def divided(tensors):
    tensors |= {name: scale / 30 for name, scale in tensors.items() if name.endswith("input_scale")}


def taken_away(tensors):
    for name in list(filter(is_input_scale, tensors)):
        del tensors[name]


def one_is_zero(tensors):
    tensors[next(filter(is_input_scale, sorted(tensors)))] *= 0


def one_is_lost(tensors):
    del tensors[next(name for name in sorted(tensors) if is_input_scale(name) and ".experts." in name)]


def damaged(folder, damage):
    with editing_tensors(folder) as tensors:
        damage(tensors)
    return folder


def kl_with_rounded_inputs(reference, *folders):
    wanted, models = model_of(reference), list(map(model_of, folders))
    prompts = prompts_for(wanted.architecture, None, [locate(reference)], texts=for_evaluation())
    kernels = Kernels(lambda slot, scheme: True, models[0].kv_cache == "fp8")
    with computing(Team(1)):
        setting = Setting("cpu", Team(1), Progress())
        return [float(kl.mean()) for kl in kl_by_token(wanted, [(own, kernels) for own in models], prompts, setting)[0]]


@pytest.mark.parametrize(
    ("name", "damage"), sample(product(["gptoss-trained-modelopt049-nvfp4", KVCAST], [divided, taken_away]), 0, 3)
)
def test_the_kl_is_the_producers_again_and_the_weights_are_untouched(name, damage, copy, out):
    source = damaged(copy(corpus(name)), damage)
    report = ckptfix.convert(source, out, to="modelopt", vllm="none", recalibrate=True)
    assert report.ok and report.changed
    producers, ours = kl_with_rounded_inputs(reference_of(name), corpus(name), out)
    assert ours < 1.15 * producers
    if damage is divided:
        assert report.recalibration.kl_before > 20 * report.recalibration.kl_after

    before, after = model_of(corpus(name)), model_of(out)
    for own, matrix in before.matrices.items():
        assert bool(after.matrices[own].input_scale) == bool(matrix.input_scale)
        for part in ("codes", "scales", "global_scale"):
            old, new = (getattr(side, part) for side in (matrix, after.matrices[own]))
            assert old is None or (old.read() == new.read()[tuple(map(slice, old.shape))]).all()


def test_each_scale_has_room_for_twice_what_transformers_meets(out, tmp_path):
    from transformers import AutoModelForCausalLM

    ids = [[5, 9, 300, 17, 1200, 44, 8, 651] * 8, *prompts_for_calibration()]
    (tmp_path / "ids.json").write_text(json.dumps(ids))
    assert ckptfix.convert(TRAINED_EXAMPLE, out, recalibrate=True, prompts=tmp_path / "ids.json").ok
    assert ckptfix.convert(TRAINED_EXAMPLE, tmp_path / "dense", to="bf16").ok
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "dense", dtype=torch.float32, attn_implementation="eager")
    seen = {"self_attn.q_proj": [], "self_attn.o_proj": [], "mlp.experts": []}
    for name, largest in seen.items():
        module = model.get_submodule(f"model.layers.3.{name}")
        module.register_forward_pre_hook(lambda module, given, own=largest: own.append(float(given[0].abs().max())))
    with torch.no_grad():
        for prompt in ids:
            model(torch.tensor([prompt]))

    matrices = model_of(out).matrices
    sharing = {
        "self_attn.q_proj": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "self_attn.o_proj": ["self_attn.o_proj"],
        "mlp.experts": [f"mlp.experts.{expert}.{role}_proj" for expert in range(8) for role in ("gate", "up")],
    }
    for name, members in sharing.items():
        (room,) = {matrices[f"model.layers.3.{member}"].largest_input() for member in members}
        assert room == pytest.approx(2 * max(seen[name]), rel=0.02)


def prompts_for_calibration():
    architecture = model_of(TRAINED_EXAMPLE).architecture
    return list(map(list, prompts_for(architecture, None, [locate(TRAINED_EXAMPLE)], texts=for_calibration()).ids))


@pytest.mark.parametrize(
    ("name", "damage", "code"),
    sample(
        [
            (KVCAST, divided, "activations-clipped"),
            (KVCAST, one_is_zero, "scale-degenerate"),
            (KVCAST, one_is_lost, "input-scale-missing"),
            (UNCALIBRATED, lambda tensors: None, "kv-scales-uncalibrated"),
        ],
        0,
        3,
    ),
)
def test_it_is_the_remedy_and_the_remedy_mends(name, damage, code, copy, out):
    source = damaged(copy(corpus(name)), damage)
    report = ckptfix.verify(source, gpu="b200")
    assert code in codes(report) and "--recalibrate" in report.remedy.command
    command = [out if word == "DST" else word for word in report.remedy.command[1:]]
    assert run_cli(*command).returncode == 0
    mended = ckptfix.verify(out)
    assert alarms(mended) == set() and mended.forward.quantized == ("activations", "kv_cache")
    assert max(item.clipping_error for item in (*mended.forward.input_ranges, *mended.forward.kv_ranges)) < 0.05


def test_an_mxfp4_gpt_oss_gets_scales_for_blackwell(out, tmp_path):
    assert ckptfix.convert(TRAINED_REFERENCE, tmp_path / "mxfp4", to="mxfp4", allow_lossy=True).ok
    report = ckptfix.convert(tmp_path / "mxfp4", out, to="cutlass", gpu="b200", recalibrate=True)
    assert (report.ok, report.fidelity, report.recalibration.kl_before) == (True, "exact", None)
    assert all(entry["input_scale"] for entry in config_of(out)["quantization_config"]["modules"].values())
    assert report.recalibration.kl_after < 0.03 and "model.layers.0.mlp.experts.w13_alpha" in tensors_of(out)
    refused = ckptfix.convert(tmp_path / "mxfp4", tmp_path / "stock", no_plugin=True, recalibrate=True)
    assert "target-unsuitable" in codes(refused)


@pytest.mark.parametrize("recipe", ["nvfp4", "w4a16", "fp8", "fp8-kv"])
def test_another_family_keeps_its_layout_and_gets_true_labels(recipe, small, out):
    source = small("llama", recipe)
    report = ckptfix.convert(source, out, recalibrate=True, engine_flags="--kv-cache-dtype fp8")
    assert (report.target, codes(report, "warning") & {"calibrated-without-text"}) == (
        "same",
        {"calibrated-without-text"},
    )
    model, label = model_of(out), json.loads((out / "hf_quant_config.json").read_text())["quantization"]
    assert all(matrix.input_scale or matrix.is_dense for matrix in model.matrices.values())
    assert (label["quant_algo"], label["kv_cache_quant_algo"]) == ("FP8" if "fp8" in recipe else "NVFP4", "FP8")
    assert model.kv_scales.keys() == set(model.architecture.kv_scale_names())
    assert not codes(ckptfix.verify(out))


def test_compressed_tensors_stores_reciprocals_and_its_own_names(out):
    report = ckptfix.convert(corpus(UNCALIBRATED), out, to="same", recalibrate=True)
    before, after = tensors_of(corpus(UNCALIBRATED)), tensors_of(out)
    assert report.ok and {name: own.shape for name, own in after.items()} == {
        name: own.shape for name, own in before.items()
    }
    kept = [name for name in before if not (is_input_scale(name) or name.endswith(("k_scale", "v_scale")))]
    assert all(same_bytes(before[name], after[name]) for name in kept)
    ratios = [float(before[name] / after[name]) for name in before if is_input_scale(name)]
    assert min(ratios) > 1 and max(ratios) < 30


def test_a_module_that_is_weight_only_on_purpose_stays_so(exported, out):
    source = exported("nemotron", (("*.[qkvo]_proj", "fp8"), ("*[pn]_proj", "w4a16")))
    assert ckptfix.convert(source, out, recalibrate=True, vllm="none").ok
    formats = {(matrix.format.name, matrix.activations) for matrix in model_of(out).matrices.values()}
    assert formats - {("bf16", None), ("f32", None)} == {("fp8", "fp8"), ("nvfp4", None)}


def test_with_weight_only_just_the_cache_is_calibrated(out):
    assert ckptfix.convert(corpus(KVCAST), out, recalibrate=True, weight_only=True).ok
    model = model_of(out)
    assert not any(matrix.input_scale for matrix in model.matrices.values())
    assert model.kv_scales and all(0.003 < scalar(scale) < 0.2 for scale in model.kv_scales.values())


def test_scales_from_too_little_text_are_refused(out, tmp_path):
    (tmp_path / "prompts.txt").write_text("the the\n")
    report = ckptfix.convert(corpus(KVCAST), out, recalibrate=True, prompts=tmp_path / "prompts.txt")
    assert codes(report) == {"calibration-worse"} and not out.exists()


def test_scales_that_fit_but_are_worse_are_refused(out, monkeypatch):
    monkeypatch.setattr("ckptfix.operations.quality.HEADROOM", 0.4)
    (refusal,) = ckptfix.convert(TRAINED_EXAMPLE, out, recalibrate=True).findings
    assert refusal.code == "calibration-worse" and "worse than the old" in refusal.message


def test_what_has_nothing_to_calibrate(out):
    assert codes(ckptfix.convert(GPTQ, out, recalibrate=True)) == {"cannot-calibrate"}
    assert codes(ckptfix.convert(fixture("llama-llmcompressor015-w8a8"), out, recalibrate=True)) == {"cannot-calibrate"}
    assert codes(ckptfix.convert(NEMOTRON, out, to="bf16", recalibrate=True)) == {"target-unsuitable"}
    report = ckptfix.convert(EXAMPLE, out, no_plugin=True, recalibrate=True)
    assert report.ok and "cannot-calibrate" in codes(report, "warning") and report.recalibration is None


def test_a_rerun_is_current_until_the_text_changes(out, tmp_path, monkeypatch):
    prompts = tmp_path / "prompts.json"
    prompts.write_text(json.dumps(prompts_for_calibration()))
    arguments = ("convert", TRAINED_EXAMPLE, out, "--recalibrate", "--prompts", prompts)
    first = ckptfix.convert(TRAINED_EXAMPLE, out, recalibrate=True, prompts=prompts)
    monkeypatch.setattr("ckptfix.operations.planning.calibrate", None)
    again = ckptfix.convert(TRAINED_EXAMPLE, out, recalibrate=True, prompts=prompts)
    assert again.current and again.recalibration.kl_after == pytest.approx(first.recalibration.kl_after, abs=1e-5)
    assert "Calibrated" in run_cli(*arguments).stdout
    assert ckptfix.convert(TRAINED_EXAMPLE, tmp_path / "planned", recalibrate=True, dry_run=True).ok
    assert codes(ckptfix.convert(TRAINED_EXAMPLE, out)) == {"destination-stale"}
    prompts.write_text(json.dumps(prompts_for_calibration()[1:]))
    (stale,) = run_json(*arguments)[1]["findings"]
    assert stale["code"] == "destination-stale" and {"--recalibrate", str(prompts)} <= set(stale["command"])


@pytest.mark.whole_texts
def test_no_text_is_both_calibrated_and_judged_on():
    lines = [
        {line for text in texts for line in text.answer.splitlines() if len(line) > 60}
        for texts in (for_calibration(), for_evaluation())
    ]
    assert all(lines) and not lines[0] & lines[1]
