"""Every source against every target. The table in docs/formats.md is what this test expects."""

import math
import re
from itertools import product
from unittest import mock

import pytest
import torch

import ckptfix
from ckptfix.formats import quantize
from ckptfix.operations.loading import load
from ckptfix.storage.locating import locate
from ckptfix.targets import TARGETS
from ckptfix.transforms import requantizing
from tests.support import (
    COMMITTED,
    CORPUS,
    EXAMPLE,
    GPTQ,
    NEMOTRON,
    ROOT,
    TRAINED_EXAMPLE,
    codes,
    corpus,
    decoded,
    files_of,
    named,
    reference_of,
    sample,
    verify_files,
)

KINDS = {
    "gpt-oss NVFP4": r"gptoss.*(-nvfp4|modelopt04.-w4a16|mixed)",
    "gpt-oss FP8": r"gptoss.*-fp8$",
    "gpt-oss MXFP4": r"gptoss.*(mxfp4-openai|mxfp4a16)",
    "gpt-oss MXFP4 from ModelOpt": r"gptoss.*mxfp4-mlp",
    "gpt-oss int4": r"gptoss.*-g(64|128)$",
    "gpt-oss int4, asymmetric": r"gptoss.*-asym",
    "gpt-oss int4, act-order": r"gptoss.*-actorder",
    "gpt-oss int4 attention only": r"gptoss.*-denseexperts",
    "gpt-oss bf16": r"gptoss.*-bf16",
    "Nemotron NVFP4 or mixed": r"nemotron-(llmcompressor015-nvfp4|modelopt049)",
    "Nemotron NVFP4, dense experts": r"nemotron-modelopt042",
    "Nemotron int4, groups of 16": r"nemotron.*w4a16",
    "Nemotron bf16": r"nemotron-bf16",
}
RANKS = {"exact": 0, "rounding": 1, "lossy": 2}


def documented(name):
    (kind,) = (kind for kind, pattern in KINDS.items() if re.match(pattern, name))
    lines = (ROOT / "docs" / "formats.md").read_text().splitlines()
    rows = [[cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines if line.startswith("| ")]
    heading = next(row for row in rows if row[:2] == ["Source", "auto"])
    return dict(zip(heading, next(row for row in rows if row[0] == kind and len(row) == len(heading)), strict=True))


def assert_fidelity(report, before, after):
    assert before.keys() == after.keys()
    if report.fidelity == "exact":
        assert [name for name in before if not torch.equal(before[name], after[name])] == []
    elif report.fidelity == "rounding":
        for name in before:
            torch.testing.assert_close(after[name], before[name], rtol=2**-8, atol=0)
    else:
        errors = [
            (after[name] - values).double().norm() / values.double().norm()
            for name, values in before.items()
            if ".experts." in name
        ]
        assert report.added_error == pytest.approx(float(max(errors)), rel=1e-3)


# One source for each row of the table.
ONE_OF_EACH = [
    min((name for name in CORPUS if re.match(pattern, name)), key=lambda name: name not in COMMITTED)
    for pattern in KINDS.values()
]


@pytest.mark.parametrize("name", sample(CORPUS, *ONE_OF_EACH))
def test_every_source_against_every_target(name, tmp_path):
    source, table = corpus(name), documented(name)
    before = decoded(source)
    assert ckptfix.convert(source, tmp_path / "auto", dry_run=True).target == table["auto"]
    for target in TARGETS:
        report = ckptfix.convert(source, tmp_path / target, to=target)
        if table[target] == "no":
            # Only `same` plans an output that the engine would refuse, and gives the engine's reasons too.
            (refusal,) = (item for item in report.findings if not (target == "same" and item.rule))
            assert refusal.code == "target-unsuitable" and "--to bf16" in refusal.fix
            assert not (tmp_path / target).exists()
            continue
        assert report.ok and RANKS[report.fidelity] <= RANKS[table[target]], (target, report.findings)
        assert_fidelity(report, before, decoded(tmp_path / target))
        assert codes(verify_files(tmp_path / target, reference=reference_of(name))) == set(), target


@pytest.mark.parametrize(
    ("source", "deployment", "target"),
    [
        (EXAMPLE, {}, "nvfp4"),
        (EXAMPLE, {"vllm": "0.25.1", "gpu": "b200"}, "nvfp4"),
        (EXAMPLE, {"no_plugin": True}, "humming"),
        (EXAMPLE, {"no_plugin": True, "vllm": "0.25.1"}, "bf16"),
        (EXAMPLE, {"vllm": "0.22.1"}, "bf16"),
        (GPTQ, {"no_plugin": True, "gpu": "a100", "tp": 2}, "int4"),
        (GPTQ, {"vllm": "0.25.1"}, "marlin"),
        (GPTQ, {"vllm": "0.25.1", "no_plugin": True}, "bf16"),
        (NEMOTRON, {"tp": 2}, "modelopt"),
        (NEMOTRON, {"vllm": "0.27.1", "gpu": "b200"}, "modelopt"),
    ],
)
def test_auto_follows_the_deployment(source, deployment, target, out):
    report = ckptfix.convert(source, out, **deployment)
    assert report.target == target and report.fidelity != "lossy"
    assert verify_files(out).ok
    assert ("plugin-needed" in codes(report, "info")) == (target in ("nvfp4", "marlin"))
    if target == "bf16":
        (offer,) = (item for item in report.findings if item.code == "smaller-targets")
        assert re.search(r"--to mxfp4 \([\d.]+ MB, lossy\)", offer.message)


SPLIT = [{"tp": 2, "gpu": "a100"}, {"tp": 2, "dp": 2}, {"tp": 2, "ep": True, "gpu": "b200"}]


@pytest.mark.parametrize(
    ("family", "scheme", "deployment"), sample(product(["gpt-oss", "nemotron"], ["nvfp4", "gptq"], SPLIT), 1, 3, 8, 9)
)
def test_no_output_has_an_error_on_its_deployment(family, scheme, deployment, synthetic, tmp_path):
    extras = {"num_nextn_predict_layers": 1, "moe_latent_size": 128} if family == "nemotron" else {}
    source, written = synthetic(family, scheme, **extras), []
    before = decoded(source)
    for target in TARGETS:
        if (report := ckptfix.convert(source, tmp_path / target, to=target, pad_hidden=128, **deployment)).ok:
            written.append(target)
            assert_fidelity(report, before, decoded(tmp_path / target))
            assert codes(verify_files(tmp_path / target, reference=synthetic(family, "bf16", **extras))) == set(), (
                target
            )
    assert {"marlin", "int8", "bf16", "nvfp4" if scheme == "nvfp4" else "int4"} <= set(written)


def test_asymmetric_weights_under_tp_become_exact_int8(out):
    source = corpus("gptoss-square-onecomp140-g64-asym")
    assert ckptfix.convert(source, out, tp=2).target == "int8"
    before, after = decoded(source), decoded(out)
    assert all(torch.equal(before[name], after[name]) for name in before)


def test_dequantized_attention_is_reported(out):
    report = ckptfix.convert(EXAMPLE, out, to="mxfp4")
    assert "model.layers.0.self_attn.q_proj.weight" in named(report, "modules-dequantized")
    assert "model.layers.0.mlp.experts.down_proj_input_scale" in named(report, "tensors-dropped")


def test_a_source_that_serves_is_reported_unchanged(tmp_path):
    assert not ckptfix.convert(NEMOTRON, tmp_path / "same").changed
    assert ckptfix.convert(NEMOTRON, tmp_path / "padded", tp=2).changed
    assert ckptfix.convert(EXAMPLE, tmp_path / "once").changed
    assert not ckptfix.convert(tmp_path / "once", tmp_path / "twice").changed


def test_modelopt_gpt_oss_is_not_claimed_to_serve_on_vllm(tmp_path):
    report = ckptfix.convert(EXAMPLE, tmp_path / "other", to="modelopt")
    assert report.ok and report.serve == [] and "not-for-vllm" in codes(report, "warning")
    assert "keys-skipped" in codes(ckptfix.convert(EXAMPLE, tmp_path / "vllm", to="modelopt", vllm="0.34.0"))


def test_a_target_that_cannot_follow_gate_up_is_refused(out):
    (refusal,) = ckptfix.convert(EXAMPLE, out, to="bf16", gate_up="up-first").findings
    assert "only nvfp4 follows --gate-up" in refusal.message


def test_requantizing_searches_once_and_gives_the_same_bytes_with_no_room_to_keep_scales(tmp_path, monkeypatch):
    def searched_weights(name):
        with mock.patch.object(quantize, "best_scales", wraps=quantize.best_scales) as search:
            assert ckptfix.convert(TRAINED_EXAMPLE, tmp_path / name, to="mxfp4", workers=1).ok
        return sum(call.args[0].size for call in search.call_args_list)

    weights = sum(math.prod(matrix.shape) for matrix in load(locate(TRAINED_EXAMPLE)).model.served_experts())
    assert searched_weights("kept") == weights
    monkeypatch.setattr(requantizing, "_MOST_KEPT_BYTES", 0)
    monkeypatch.setattr(requantizing, "_WEIGHTS_AT_ONCE", 1)
    assert searched_weights("again") == 2 * weights
    assert files_of(tmp_path / "again") == files_of(tmp_path / "kept")
