"""Transforms that keep the model: transformers gives the same logits for the tensors as stored."""

import json
from dataclasses import replace

import pytest
import torch

import ckptfix
from ckptfix.context import Team
from ckptfix.mappers.writing import assemble
from ckptfix.operations.loading import load
from ckptfix.storage.locating import locate
from ckptfix.storage.plan import plan_checkpoint
from ckptfix.storage.writer import write_file
from tests.plain_writers import repack_gptq
from tests.support import (
    assert_same_model,
    codes,
    editing_tensors,
    median_cosine,
    tensors_of,
    transformers_logits,
    verify_files,
)

TOKENS = torch.randint(256, (2, 24), generator=torch.Generator().manual_seed(0))
FAMILIES = ["gpt-oss", "nemotron"]


def logits_as_stored(folder, scratch):
    """With the padding and the order left in, and no rounding to bf16."""
    model = load(locate(folder)).model
    model = model.mapped(lambda matrix: matrix.dense(matrix.decoded(), matrix.bias))
    dense = scratch / f"{folder.name}-dense"
    dense.mkdir()
    for file in plan_checkpoint(assemble(replace(model, kv_scales={}, orders={})), 1 << 30):
        write_file(file, dense / file.name, Team(1), lambda count: None)
    return transformers_logits(dense, TOKENS)


def assert_same_logits(source, output, scratch):
    before, after = logits_as_stored(source, scratch), logits_as_stored(output, scratch)
    assert median_cosine(after, before) > 1 - 1e-8
    # Not zero, since Nemotron's Mamba norm shares the epsilon that padding changes.
    torch.testing.assert_close(after, before, atol=1e-2, rtol=0)


@pytest.mark.parametrize(
    ("family", "scheme"),
    [*((family, scheme) for family in FAMILIES for scheme in ("bf16", "nvfp4", "gptq")), ("gpt-oss", "mxfp4")],
)
def test_padding_keeps_the_logits_and_reads_back(family, scheme, synthetic, tmp_path, out):
    source = synthetic(family, scheme)
    report = ckptfix.convert(source, out, pad_hidden=256, pad_intermediate=128)
    assert report.fidelity == "rounding" and "hidden-size-padded" in codes(report, "warning")
    shown = ckptfix.inspect(out)
    assert (shown.sizes["hidden_size"], shown.original_sizes["hidden_size"]) == (
        512,
        320,
    ) and 256 in shown.sizes.values()
    assert_same_logits(source, out, tmp_path)
    assert_same_model(source, out)


def test_padding_an_mtp_layer_keeps_its_two_halves_apart(synthetic, out):
    source, name = synthetic("nemotron", "nvfp4", num_nextn_predict_layers=1), "mtp.layers.0.eh_proj.weight"
    assert ckptfix.convert(source, out, pad_hidden=128).ok
    before, after = tensors_of(source)[name], tensors_of(out)[name]
    assert torch.equal(after[:320, :320], before[:, :320]) and torch.equal(after[:320, 384:704], before[:, 320:])
    assert after.count_nonzero() == before.count_nonzero()


def test_padding_that_is_not_zero_is_found(synthetic, out):
    ckptfix.convert(synthetic("gpt-oss", "nvfp4"), out)
    (out / "ckptfix.json").unlink()
    with editing_tensors(out) as tensors:
        tensors["model.layers.0.mlp.experts.w13_bias"][1, -2] = 1
    assert codes(verify_files(out)) == {"padding-not-zero"}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("packing", "target"),
    [
        ({"group_size": 128}, "int4"),
        ({"group_size": -1}, "int4"),
        ({"group_size": 96}, "int4"),
        ({"group_size": 128, "symmetric": False, "v2": True}, "int4"),
        ({"group_size": 32, "bits": 8}, "int8"),
        ({"group_size": 128, "act_order": "down_proj"}, "int4"),
        ({"group_size": 64, "act_order": "down_proj", "symmetric": False}, "int4"),
    ],
    ids=str,
)
def test_regrouping_and_undoing_act_order_keep_the_logits(family, packing, target, synthetic, tmp_path, out):
    source, reference = tmp_path / "gptq", synthetic(family, "bf16")
    truth = repack_gptq(reference, source, **packing)
    model = load(locate(source)).model
    assert all(
        torch.equal(torch.tensor(model.matrices[name].decoded().read()), values) for name, values in truth.items()
    )
    report = ckptfix.convert(source, out, reference=reference)
    assert report.target == target, report.findings
    assert not any(name.endswith("g_idx") for name in tensors_of(out))
    if "act_order" in packing and family == "nemotron":  # Its shared expert is dequantized, which rounds.
        assert median_cosine(logits_as_stored(out, tmp_path), logits_as_stored(source, tmp_path)) > 0.99999
    else:
        assert_same_logits(source, out, tmp_path)
        assert_same_model(source, out)


def test_asymmetric_8_bit_is_not_passed_off_as_exact(synthetic, tmp_path):
    repack_gptq(synthetic("gpt-oss", "bf16"), tmp_path / "gptq", bits=8, symmetric=False)
    assert ckptfix.convert(tmp_path / "gptq", tmp_path / "auto").target == "bf16"
    assert ckptfix.convert(tmp_path / "gptq", tmp_path / "int8", to="int8").fidelity == "lossy"


@pytest.mark.parametrize(("backend", "hidden"), [(None, 320), ("marlin", 384)])
def test_integer_nemotron_is_widened_only_for_marlin(backend, hidden, synthetic, out):
    assert ckptfix.convert(synthetic("nemotron", "gptq"), out, moe_backend=backend).target == "int4"
    assert json.loads((out / "config.json").read_text())["hidden_size"] == hidden
