"""MXFP4 as NVFP4: exact where the exponents allow, and otherwise measured and only with consent."""

import pytest
import torch

import ckptfix
from tests.support import (
    assert_same_model,
    codes,
    decoded,
    editing_tensors,
    fixture,
    formats_of,
    named,
    tensors_of,
    verify_files,
)
from tests.validators.checking import assert_needs_consent

SOURCE = fixture("gptoss-original")
SCALES = "block.1.mlp.mlp2_weight.scales"


@pytest.fixture
def with_span(copy):
    """One expert's exponents, which are at most 123, get a row that lies this far below."""

    def make(span, is_empty=False):
        folder = copy(SOURCE)
        with editing_tensors(folder) as tensors:
            tensors[SCALES][1, 5] = 123 - span
            tensors[SCALES.replace("scales", "blocks")][1, 5] &= 0x88 if is_empty else 0xFF
        return folder

    return make


@pytest.mark.parametrize("target", ["nvfp4", "marlin", "cutlass", "modelopt"])
def test_every_value_is_kept(target, out):
    report = ckptfix.convert(SOURCE, out, to=target, reference=SOURCE)
    assert report.ok and report.fidelity == "exact" and formats_of(out) == {"nvfp4 g16"}
    assert_same_model(out, SOURCE)


def test_modelopt_decodes_the_cast_to_the_same_values(out):
    modelopt = pytest.importorskip("tests.producers.modelopt", reason="ModelOpt needs Python 3.11")
    assert ckptfix.convert(SOURCE, out, to="modelopt").ok
    stored, experts = tensors_of(out), "model.layers.1.mlp.experts"
    packed, scale, second = (stored[f"{experts}.down_proj{part}"] for part in ("", "_weight_scale", "_weight_scale_2"))
    theirs = modelopt.dequantize(packed[1].T, scale[1].T, second.flatten()[-1])
    assert torch.equal(theirs, decoded(SOURCE)[f"{experts}.1.down_proj"])


@pytest.mark.parametrize(("span", "is_empty"), [(14, False), (17, False), (100, True)])
def test_exponents_that_e4m3_can_hold_stay_exact(span, is_empty, with_span, out):
    source = with_span(span, is_empty)
    assert ckptfix.convert(source, out, to="nvfp4").fidelity == "exact"
    assert_same_model(out, source)
    assert codes(verify_files(out)) == set()


@pytest.mark.parametrize("span", [18, 20, 30])
def test_a_wider_span_needs_consent_and_its_error_is_measured(span, with_span, out):
    source = with_span(span)
    assert named(ckptfix.convert(source, out, to="nvfp4", dry_run=True), "scale-range-exceeded") == {SCALES}
    report = assert_needs_consent(source, None, out, "scale-range-exceeded", to="nvfp4")
    before, after = decoded(source), decoded(out)
    (name,) = (name for name in before if not torch.equal(before[name], after[name]))
    assert report.added_error == pytest.approx(
        float((after[name] - before[name]).norm() / before[name].norm()), rel=1e-2
    )
    assert (after[name] != before[name]).any(1).nonzero().tolist() == [[5]]
