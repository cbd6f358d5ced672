"""Real producers' checkpoints against the producers' own answers, and against transformers."""

import pytest
import torch

import ckptfix
from tests.support import (
    COMMITTED,
    CORPUS,
    EXAMPLE,
    codes,
    corpus,
    decoded,
    expected,
    median_cosine,
    reference_of,
    same_bytes,
    sample,
    tensors_of,
    transformers_logits,
    verify_files,
)

KNOWN_FAULTS = {
    "gptoss-square-modelopt042-w4a16": {"weight-only-mislabelled"},
    "nemotron-modelopt042-nvfp4": {"exclude-list-wrong"},
}


@pytest.mark.parametrize("producer", ["modelopt", "llmcompressor", "gptqmodel", "autoround", "onecomp", "openai"])
def test_a_clone_has_a_file_and_the_answers_of_every_producer(producer):
    assert [name for name in CORPUS if producer in name and {name, f"{name}.expected"} <= COMMITTED.keys()]


@pytest.mark.parametrize("name", CORPUS)
def test_decodes_to_the_producers_matrices(name):
    ours = {
        key.split(".", 1)[1].replace(".mlp", "").replace(".mixer", ""): v
        for key, v in decoded(corpus(name)).items()
        if "." in key
    }
    answers = expected(name)
    theirs = {key: value for key, value in answers.items() if key.startswith("layers.")}
    assert len(theirs) >= 4
    in_16_bits = "gptqmodel" in name or "llmcompressor" in name
    for key, wanted in theirs.items():
        rows = ours[key][:: int(answers["row_step"])]
        torch.testing.assert_close(rows, wanted, rtol=0, atol=0.01 * in_16_bits * float(wanted.abs().max()))


@pytest.mark.parametrize("name", sample(CORPUS, *COMMITTED))
def test_bf16_output_gives_the_expected_logits(name, out):
    answers = expected(name)
    assert ckptfix.convert(corpus(name), out, to="bf16").ok
    logits = transformers_logits(out, answers["input_ids"])
    assert median_cosine(logits, answers["logits"]) >= 0.9999


@pytest.mark.parametrize("name", CORPUS)
def test_no_false_alarm(name):
    report = verify_files(corpus(name), reference=reference_of(name), vllm="none")
    assert codes(report) == KNOWN_FAULTS.get(name, set())
    assert report.comparison.min_cosine > 0.98


@pytest.mark.parametrize(
    "name", sample([name for name in CORPUS if "gptoss" in name and "mxfp4-openai" not in name], *COMMITTED)
)
def test_no_false_alarm_against_an_mxfp4_reference(name):
    report = ckptfix.verify(corpus(name), reference=corpus("gptoss-square-mxfp4-openai"), vllm="none")
    assert codes(report) == KNOWN_FAULTS.get(name, set())


@pytest.mark.parametrize("order", ["interleaved", "gate-first", "up-first"])
def test_nvfp4_then_bf16_is_bf16_alone(order, tmp_path):
    for source, folder, options in (
        (EXAMPLE, "direct", {"to": "bf16"}),
        (EXAMPLE, "once", {"to": "nvfp4", "gate_up": order}),
        (tmp_path / "once", "twice", {"to": "nvfp4", "gate_up": order}),
        (tmp_path / "twice", "back", {"to": "bf16"}),
    ):
        assert ckptfix.convert(source, tmp_path / folder, **options).ok
    direct, back = tensors_of(tmp_path / "direct"), tensors_of(tmp_path / "back")
    assert direct.keys() == back.keys()
    assert all(same_bytes(direct[name], back[name]) for name in direct)


@pytest.mark.parametrize(
    ("order", "gate", "up"),
    [
        ("interleaved", slice(0, 384, 2), slice(1, 384, 2)),
        ("gate-first", slice(0, 192), slice(256, 448)),
        ("up-first", slice(256, 448), slice(0, 192)),
    ],
)
def test_nvfp4_layout_on_disk(order, gate, up, out):
    assert ckptfix.convert(EXAMPLE, out, gate_up=order).target == "nvfp4"
    before, after = (
        {name.rpartition(".")[2]: t for name, t in tensors_of(f).items() if "0.mlp.experts" in name}
        for f in (EXAMPLE, out)
    )
    assert set(after) == {
        f"{p}_{s}" for p in ("w13", "w2") for s in ("weight", "weight_scale", "weight_scale_2", "input_scale", "bias")
    }
    for old, new in (
        ("gate_up_proj", "w13_weight"),
        ("gate_up_proj_weight_scale", "w13_weight_scale"),
        ("gate_up_proj_bias", "w13_bias"),
    ):
        assert after[new].shape[-1] == 512
        assert same_bytes(after[new][..., gate], before[old][..., 0::2])
        assert same_bytes(after[new][..., up], before[old][..., 1::2])
        assert after[new].float().count_nonzero() == before[old].float().count_nonzero()
    for scale in ("weight_scale_2", "input_scale"):
        assert torch.equal(after[f"w13_{scale}"], before[f"gate_up_proj_{scale}"].expand(4, 2))
        assert torch.equal(after[f"w2_{scale}"], before[f"down_proj_{scale}"].expand(4))


def test_mxfp4_is_recovered_exactly_from_its_dequantization(synthetic, tmp_path):
    source = synthetic("gpt-oss", "mxfp4")
    assert ckptfix.convert(source, tmp_path / "bf16", to="bf16").fidelity == "exact"
    report = ckptfix.convert(tmp_path / "bf16", tmp_path / "again", to="mxfp4")
    assert (report.fidelity, report.added_error) == ("exact", 0)
    before, after = decoded(source), decoded(tmp_path / "again")
    assert all(torch.equal(before[name], after[name]) for name in before)
