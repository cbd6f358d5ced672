"""Faults that only a reference shows. Each must be named for its cause, and for nothing else."""

import re
from itertools import cycle

import pytest
import torch

import ckptfix
from tests.support import (
    EXAMPLE,
    GPTQ,
    REFERENCE,
    TRAINED_EXAMPLE,
    TRAINED_REFERENCE,
    codes,
    corpus,
    editing_json,
    editing_tensors,
    sample,
    verify_files,
)
from tests.validators.checking import assert_found, assert_refused, assert_repaired

EXPERTS = "model.layers.1.mlp.experts"
GATE_UP, DOWN = f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"
WITH_ROWS = ("", "_weight_scale", "_bias")
HALVES = torch.cat([torch.arange(0, 384, 2), torch.arange(1, 384, 2)])


def reorder(names, index, axis=-1):
    def edit(tensors):
        for name in names:
            stored = tensors[name]
            moved = stored.view(torch.uint8) if stored.element_size() == 1 else stored
            tensors[name] = moved.index_select(axis, index).view(stored.dtype)

    return edit


def change(name, function):
    return lambda tensors: tensors.update({name: function(tensors[name])})


def overwrite(name, start, count):
    noise = torch.randint(256, (count,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return lambda tensors: tensors[name].view(torch.uint8).view(-1)[start : start + count].copy_(noise)


FAULTS = [
    (EXAMPLE, "nibbles-swapped", DOWN, change(DOWN, lambda codes: codes << 4 | codes >> 4)),
    (EXAMPLE, "gate-up-swapped", GATE_UP, reorder([GATE_UP + part for part in WITH_ROWS], torch.arange(384) ^ 1)),
    (EXAMPLE, "gate-up-misordered", GATE_UP, reorder([GATE_UP + part for part in WITH_ROWS], HALVES)),
    (EXAMPLE, "gate-up-misordered", GATE_UP, reorder([GATE_UP + part for part in WITH_ROWS], HALVES.argsort())),
    (REFERENCE, "matrix-transposed", DOWN, change(DOWN, lambda weights: weights.mT)),
    (EXAMPLE, "experts-reordered", DOWN, reorder([DOWN + part for part in WITH_ROWS], torch.tensor([1, 0, 2, 3]), 0)),
    (EXAMPLE, "scale-factor", f"{DOWN}_weight_scale_2", change(f"{DOWN}_weight_scale_2", lambda scale: scale * 2)),
    (EXAMPLE, "scale-factor", f"{DOWN}_weight_scale_2", change(f"{DOWN}_weight_scale_2", lambda scale: scale * 1.05)),
    (EXAMPLE, "bias-zeroed", f"{DOWN}_bias", change(f"{DOWN}_bias", torch.zeros_like)),
    (EXAMPLE, "bias-misordered", f"{GATE_UP}_bias", reorder([f"{GATE_UP}_bias"], HALVES)),
    (
        GPTQ,
        "zero-point-off-by-one",
        f"{EXPERTS}.2.up_proj.qweight",
        change(f"{EXPERTS}.2.up_proj.qzeros", lambda z: z - 0x11111111),
    ),
    (EXAMPLE, "rows-damaged", GATE_UP, overwrite(GATE_UP, 40_000, 1024)),
    (GPTQ, "rows-damaged", f"{EXPERTS}.0.gate_proj.qweight", overwrite(f"{EXPERTS}.0.gate_proj.qweight", 3000, 1024)),
    (
        EXAMPLE,
        "rows-damaged",
        "model.layers.0.self_attn.q_proj.weight",
        overwrite("model.layers.0.self_attn.q_proj.weight", 960, 96),
    ),
    (
        EXAMPLE,
        "weights-differ",
        "model.layers.0.self_attn.sinks",
        change("model.layers.0.self_attn.sinks", lambda sinks: sinks.flip(0)),
    ),
]


@pytest.mark.parametrize(("source", "code", "name", "edit"), FAULTS, ids=[fault[1] for fault in FAULTS])
def test_the_cause_is_named(source, code, name, edit, copy, out):
    folder = copy(source)
    with editing_tensors(folder) as tensors:
        edit(tensors)
    with editing_json(folder / "config.json") as config:
        config.get("quantization_config", {}).pop("sym", None)
    report = assert_found(folder, code, name, reference=REFERENCE)
    assert codes(report) - {"bias-misordered", "zero-point-implausible"} <= {code}
    assert report.comparison.layers[0].failed
    assert_refused(folder, out, code.replace("off-by-one", "implausible"), reference=REFERENCE)


@pytest.mark.parametrize(
    ("scheme", "suffix"),
    sample([("nvfp4", "gate_up_proj"), ("mxfp4", "down_proj_blocks"), ("gptq", "0.up_proj.qweight")], 0),
)
def test_a_kilobyte_of_damage_is_found_at_full_size(scheme, suffix, synthetic, copy):
    sizes = {
        "layers": 1,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_local_experts": 1,
        "num_experts_per_tok": 1,
    }
    folder, name = copy(synthetic("gpt-oss", scheme, **sizes)), f"model.layers.0.mlp.experts.{suffix}"
    reference = synthetic("gpt-oss", "bf16", **sizes)
    assert verify_files(folder, reference=reference, vllm="none").ok
    with editing_tensors(folder) as tensors:
        overwrite(name, 2_000_001, 1024)(tensors)
    assert assert_found(folder, "rows-damaged", name, reference=reference).comparison.min_cosine > 0.99


def test_outlier_rows_and_columns_are_no_damage(synthetic, copy, tmp_path):
    reference = copy(synthetic("gpt-oss", "bf16"))
    with editing_tensors(reference) as tensors:
        tensors[DOWN][:, 7] *= 60
        tensors[DOWN][:, :, 11] *= 100
        tensors[DOWN][:, :, 12] *= 1e-4
    for target in ("mxfp4", "int8"):
        assert ckptfix.convert(reference, tmp_path / target, to=target, reference=reference).ok


def test_a_reference_that_is_another_model(synthetic, copy):
    assert_found(EXAMPLE, "reference-mismatch", "model.norm.weight", reference=synthetic("gpt-oss", "bf16"))
    reference = copy(REFERENCE)
    with editing_tensors(reference) as tensors:
        tensors |= {
            name: torch.randn(t.shape, generator=torch.Generator().manual_seed(1)) for name, t in tensors.items()
        }
    assert codes(assert_found(EXAMPLE, "reference-mismatch", DOWN, reference=reference)) == {"reference-mismatch"}


def test_halves_taken_for_interleaved_come_with_the_flag_that_mends_them(copy, out):
    folder = copy(EXAMPLE)
    with editing_tensors(folder) as tensors:
        reorder([f"model.layers.{n}.mlp.experts.gate_up_proj{part}" for n in (0, 1) for part in WITH_ROWS], HALVES)(
            tensors
        )
    assert (
        "--source-gate-up gate-first"
        in assert_found(folder, "gate-up-misordered", GATE_UP, reference=REFERENCE).findings[0].fix
    )
    assert_repaired(folder, EXAMPLE, out, source_gate_up="gate-first", reference=REFERENCE)


def test_a_reference_settles_gptqmodels_halves(copy, out):
    healthy = corpus("gptoss-square-gptqmodel-g64")
    folder = copy(healthy)
    (folder / "quantize_config.json").unlink()
    with editing_json(folder / "config.json") as config:
        del config["quantization_config"]["meta"]
    assert_found(folder, "gate-up-misordered", f"{EXPERTS}.0.gate_proj.qweight", reference=REFERENCE)
    report = assert_repaired(folder, healthy, out, reference=REFERENCE)
    assert any("GPTQModel" in item.message for item in report.findings if item.code == "gate-up-reading")


def test_min_cosine_replaces_the_formats_threshold():
    assert not verify_files(EXAMPLE, reference=REFERENCE, vllm="none", min_cosine=0.999).ok
    assert verify_files(EXAMPLE, reference=REFERENCE, vllm="none", min_cosine=0.99).ok


@pytest.mark.parametrize(("factors", "said"), [((6,), r"about 5\.9\d"), ((0.5, 2, 3), r"0\.49\d to 2\.99")])
def test_wrong_scales_are_one_finding(factors, said, copy):
    folder = copy(TRAINED_EXAMPLE)
    with editing_tensors(folder) as tensors:
        scales = [name for name in tensors if name.endswith("weight_scale_2")]
        for name, factor in zip(scales, cycle(factors), strict=False):
            tensors[name] *= factor
    findings = verify_files(folder, reference=TRAINED_REFERENCE, vllm="none").findings
    (item,) = (item for item in findings if item.code == "scale-factor")
    assert set(scales) <= set(item.where)
    assert re.match(f"The weights are {said} times", item.message)


@pytest.mark.parametrize(
    ("name", "row", "expert"),
    [("model.layers.0.self_attn.q_proj.weight", (5,), []), (DOWN, (1, ..., 5), [f"{EXPERTS}.1.down_proj"])],
)
def test_a_damaged_tensor_is_named_once_and_a_stacked_one_with_its_expert(name, row, expert, copy):
    folder = copy(EXAMPLE)
    with editing_tensors(folder) as tensors:
        tensors[name][row] ^= 0x88
    (item,) = verify_files(folder, reference=REFERENCE, vllm="none", ignore=["side-file-missing"]).findings
    assert (item.code, item.where) == ("rows-damaged", (name, *expert))
