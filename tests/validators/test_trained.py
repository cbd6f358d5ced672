"""Trained models as the real producers quantize them: no false alarm, and remedies that run."""

import re
import shlex
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

import ckptfix
from ckptfix.context import Progress, Team
from ckptfix.formats.schemes import Integer
from ckptfix.models.model import Matrix
from ckptfix.storage.arrays import constant
from ckptfix.transforms.requantizing import quantized_like
from ckptfix.validators import lines
from ckptfix.validators.difference import measure, sums_of
from ckptfix.validators.reference import compare
from tests.plain_writers import repack_gptq
from tests.support import (
    TRAINED,
    TRAINED_EXAMPLE,
    TRAINED_REFERENCE,
    assert_same_model,
    codes,
    corpus,
    decoded,
    editing_tensors,
    model_of,
    reference_of,
    run_cli,
    sample,
    verify_files,
)
from tests.validators.checking import assert_found, assert_refused
from tests.validators.planting import FAULTS
from tests.validators.victim import Victim

NVFP4, ONECOMP, KVCAST, GPTQ_NVFP4, AWQ, UNCALIBRATED = TRAINED


@pytest.mark.parametrize("name", TRAINED)
def test_a_sound_quantization_passes(name, out):
    report = ckptfix.verify(corpus(name), reference=reference_of(name), forward=True, device="cpu", vllm="none")
    true_warnings = {ONECOMP: {"experts-unquantized"}, UNCALIBRATED: {"kv-scales-uncalibrated"}}.get(name, set())
    assert report.ok and codes(report, "warning") == true_warnings
    assert ("smoothing-undone" in codes(report, "info")) == (name == AWQ)
    assert all(layer.added_error < 0.7 * layer.limit <= 0.7 * 0.7 for layer in report.forward.layers)
    assert ckptfix.convert(corpus(name), out, reference=reference_of(name)).ok
    assert verify_files(out, reference=reference_of(name)).ok


@pytest.mark.parametrize(
    ("name", "fault"), sample(product([NVFP4, ONECOMP], ["gate_and_up_swapped", "nibbles_swapped"]), 0, 3)
)
def test_the_remedy_for_a_layout_fault_in_one_layer_runs(name, fault, copy, tmp_path):
    folder = copy(corpus(name))
    code, _ = FAULTS[fault].plant(Victim(folder, None, 0))
    (found,) = (item for item in verify_files(folder, reference=TRAINED_REFERENCE).findings if item.code == code)
    assert run_cli(*shlex.split(found.fix.removeprefix("Run: ckptfix ")), cwd=tmp_path).returncode == 0
    assert ckptfix.convert(corpus(name), tmp_path / "healthy").ok
    assert_same_model(tmp_path / "DST", tmp_path / "healthy")


def smoothed(folder, links):
    """Move a factor from each source's rows into its reader's columns, as AWQ does, and round to int4."""
    generator = torch.Generator().manual_seed(0)
    with editing_tensors(folder) as tensors:
        for source, reader, power in links:
            factors = (0.3 * torch.randn(len(tensors[f"{source}.weight"]), generator=generator)).exp()
            tensors[f"{source}.weight"] = (tensors[f"{source}.weight"] / factors[:, None]).bfloat16()
            if f"{source}.bias" in tensors:
                tensors[f"{source}.bias"] = (tensors[f"{source}.bias"] / factors).bfloat16()
            if source.endswith("v_proj"):
                factors = factors.view(2, 64).repeat_interleave(2, 0).flatten()
            tensors[f"{reader}.weight"] = (tensors[f"{reader}.weight"] * factors**power).bfloat16()
    return rounded(model_of(folder))


def rounded(model):
    words, scales = constant(np.zeros((1, 8), np.int32), "I32"), constant(np.ones((1, 1), np.float16), "F16")
    like = Matrix(Integer(4, 64), words, scales)
    names = [slot.name for slot in model.slots() if slot.kind not in ("router", "lm_head")]
    return model.mapped(lambda matrix: quantized_like(like, matrix), names)


def findings_against(model, reference):
    return compare(model, model_of(reference), Team(1), Progress()).findings


ATTENTION = "model.layers.4.self_attn"
EXPERT = "backbone.layers.4.mixer.experts.2"
LINKS = [
    ("gptoss-trained-bf16", f"{ATTENTION}.v_proj", f"{ATTENTION}.o_proj", 1),
    ("nemotron-trained-bf16", f"{EXPERT}.up_proj", f"{EXPERT}.down_proj", 2),
]


@pytest.mark.parametrize(("name", "source", "reader", "power"), LINKS)
def test_factors_moved_between_two_projections(name, source, reader, power, copy):
    model = smoothed(copy(corpus(name)), [(source, reader, power)])
    assert [(item.code, item.where) for item in findings_against(model, corpus(name))] == [
        ("smoothing-undone", (f"{source}.weight",))
    ]
    plain = rounded(model_of(corpus(name)))
    for one, other in ((source, reader), (reader, source)):
        half_done = findings_against(model.with_matrices({other: plain.matrices[other]}), corpus(name))
        assert {item.code for item in half_done} == {"smoothing-unmatched"}
        matrix = model.matrices[one]
        scaled = replace(matrix, scales=constant(matrix.scales.read() * np.float16(1.1), "F16"))
        (fault,) = (
            item
            for item in findings_against(model.with_matrices({one: scaled}), corpus(name))
            if item.severity == "error"
        )
        assert fault.code == "scale-factor" and f"{one}.weight" in fault.where


def test_factors_that_a_squared_relu_does_not_carry_over_are_left_to_the_forward_pass(copy):
    name, source, reader, _ = LINKS[1]
    findings = findings_against(smoothed(copy(corpus(name)), [(source, reader, 1)]), corpus(name))
    (undecided,) = (item for item in findings if item.severity != "info")
    assert (undecided.code, undecided.severity) == ("weights-undecided", "warning") and "--forward" in undecided.fix


@pytest.mark.parametrize(("noise", "code"), [(0.15, None), (0.5, "weights-undecided"), (0.9, "weights-differ")])
def test_noise_beyond_what_compensation_gives_is_not_called_damage(noise, code, copy):
    reference, name = copy(TRAINED_REFERENCE), f"{ATTENTION}.q_proj"
    theirs = model_of(reference).matrices[name].decoded().read()
    ours = theirs + noise * theirs.std(axis=1, keepdims=True) * np.random.default_rng(0).standard_normal(
        theirs.shape, np.float32
    )
    model = model_of(corpus(ONECOMP))
    noisy = quantized_like(model.matrices[name], Matrix.dense(constant(ours, "F32"), model.matrices[name].bias))
    assert [item.code for item in findings_against(model.with_matrices({name: noisy}), reference)] == [code] * bool(
        code
    )


def test_that_much_noise_among_plainly_rounded_matrices_is_a_fault(copy):
    reference, name = copy(TRAINED_REFERENCE), f"{ATTENTION}.q_proj.weight"
    with editing_tensors(reference) as tensors:
        noise = torch.randn(tensors[name].shape, generator=torch.Generator().manual_seed(0))
        tensors[name] += 0.15 * tensors[name].std() * noise
    assert not verify_files(TRAINED_EXAMPLE, reference=reference, vllm="none").ok


def test_one_matrix_that_leans_does_not_change_the_zero_point_convention(copy, tmp_path, out):
    reference, name = copy(TRAINED_REFERENCE), f"{ATTENTION}.o_proj.weight"
    with editing_tensors(reference) as tensors:
        tensors[name] -= 0.3 * tensors[name].std()
    repack_gptq(reference, tmp_path / "gptq", bits=4, symmetric=False, v2=False)
    assert codes(verify_files(tmp_path / "gptq", reference=reference, vllm="none")) == set()
    report = ckptfix.convert(tmp_path / "gptq", out, reference=reference)
    assert report.ok and report.comparison.max_relative_error < 0.12


def test_convert_takes_min_cosine_and_ignore(copy, out, tmp_path):
    assert_refused(TRAINED_EXAMPLE, out, "weights-differ", reference=TRAINED_REFERENCE, min_cosine=0.999)
    folder = copy(TRAINED_EXAMPLE)
    code, name = FAULTS["bias_zeroed"].plant(Victim(folder, None, 0))
    assert_refused(folder, out, code, reference=TRAINED_REFERENCE)
    for _ in range(2):  # The rerun says so too.
        report = ckptfix.convert(folder, out, reference=TRAINED_REFERENCE, ignore=code, min_cosine=0.99)
        assert report.ok and not codes(report) and f"{code}: found, and ignored as asked" in report.not_checked
    assert not ckptfix.convert(folder, out, reference=TRAINED_REFERENCE).ok
    assert_found(out, code, name.replace("down_proj", "w2"), reference=TRAINED_REFERENCE)
    code, _ = FAULTS["experts_are_copies"].plant(Victim(folder, None, 0))
    assert_refused(folder, tmp_path / "copies", code)
    assert ckptfix.convert(folder, tmp_path / "copies", ignore=[code]).ok


def test_stop_tokens_are_taken_from_the_reference(copy, out):
    folder, reference = copy(TRAINED_EXAMPLE), copy(TRAINED_REFERENCE, "reference")
    FAULTS["stop_tokens_gone"].plant(Victim(folder, reference, 0))
    assert ckptfix.convert(folder, out, reference=reference).ok
    assert verify_files(out, reference=reference, strict=True).ok


def test_experts_that_calibration_never_reached(tmp_path):
    source = corpus(ONECOMP)
    assert "vllm-fused-formats-differ" in {item.rule for item in verify_files(source).findings}
    exact, lossy = (ckptfix.convert(source, tmp_path / str(flag), allow_lossy=flag) for flag in (False, True))
    assert (exact.target, exact.fidelity, lossy.target, lossy.fidelity) == ("int4", "rounding", "int4", "lossy")
    assert lossy.output_bytes < exact.output_bytes < ckptfix.convert(source, tmp_path / "bf16", to="bf16").output_bytes
    (warning,) = (item for item in exact.findings if item.code == "experts-unquantized")
    assert warning.severity == "warning" and "4 of the 96" in warning.message
    sizes = [1e6 * float(size) for size in re.findall(r"([\d.]+) MB", warning.message)]
    assert sizes == pytest.approx([exact.output_bytes, lossy.output_bytes], rel=0.05)  # Less the side files.
    assert "Quantized 4 dense experts to the format of the others" in [step.description for step in lossy.steps]
    assert {matrix.format for matrix in model_of(tmp_path / "True").served_experts()} == {Integer(4, 64)}
    before, after = decoded(source), decoded(tmp_path / "True")
    errors = {name: float((after[name] - values).norm() / values.norm()) for name, values in before.items()}
    assert sum(error > 0 for error in errors.values()) == 4 * 3
    assert lossy.added_error == pytest.approx(max(errors.values()), rel=1e-3) and lossy.added_error < 0.12


@pytest.mark.parametrize("name", [KVCAST, AWQ])
@pytest.mark.parametrize("allow_lossy", [False, True])
def test_a_dense_expert_in_the_other_formats(name, allow_lossy, copy, out):
    folder, original = copy(corpus(name)), decoded(reference_of(name))
    with editing_tensors(folder) as tensors:
        for key in [key for key in tensors if key.startswith(f"{EXPERT}.")]:
            del tensors[key]
        tensors |= {f"{EXPERT}.{r}.weight": original[f"{EXPERT}.{r}"].bfloat16() for r in ("up_proj", "down_proj")}
    report = ckptfix.convert(folder, out, allow_lossy=allow_lossy, reference=reference_of(name))
    assert report.ok and report.target != "bf16" and verify_files(out).ok
    dense = [matrix for matrix in model_of(out).served_experts() if matrix.is_dense]
    assert len(dense) == (0 if allow_lossy else 16)


def test_nvfp4_requantized_to_mxfp4_passes_against_its_source_until_a_scale_is_halved(out):
    """Blocks with like scales all round down together, which takes a twentieth off some of these matrices."""
    assert ckptfix.convert(TRAINED_EXAMPLE, out, to="mxfp4", allow_lossy=True, reference=TRAINED_EXAMPLE).ok
    with editing_tensors(out) as tensors:
        tensors["model.layers.3.mlp.experts.down_proj_scales"][6] -= 1
    assert "scale-factor" in codes(verify_files(out, reference=TRAINED_EXAMPLE))


def test_an_expert_whose_units_are_mostly_dead_passes_as_mxfp4(monkeypatch):
    """As in Granite's first layer: a few strong columns set each group's scale, and are clipped by it."""
    random, model = np.random.default_rng(22), model_of(corpus("gptoss-square-mxfp4-openai"))
    strengths = np.exp(random.standard_normal(512))
    theirs = Matrix.dense(constant((random.standard_normal((1024, 512)) * strengths).astype(np.float32), "F32"))
    slot = model.slots("experts")[0]
    ours = quantized_like(model.matrices[slot.name], theirs)
    monkeypatch.setattr(lines, "MOST_SPREAD_IN_MOST_LINES", 0.003)  # Granite's spread is twice this one's.
    assert lines.Lines.columns(sums_of(ours, theirs)).strong(32).spread_of_factors()[0] > 0.003
    assert measure(slot, ours, theirs).passes
