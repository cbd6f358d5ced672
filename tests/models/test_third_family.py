"""A family is one file. The one in third_family/ is put beside the others, and nothing else is touched."""

from pathlib import Path

import pytest
import torch

import ckptfix
from ckptfix.models import families, known_families
from ckptfix.reports.words import describe_verdict
from tests.support import codes, editing_tensors, median_cosine, named, transformers_logits

pytest.importorskip("modelopt", reason="ModelOpt needs Python 3.11")
from transformers import Qwen3MoeConfig

from examples.export_with_modelopt import export, random_model

TOKENS = torch.arange(40)[None]


@pytest.fixture(autouse=True)
def _with_the_third_family(monkeypatch):
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(Path(__file__).parent / "third_family")])
    known_families.cache_clear()
    yield
    known_families.cache_clear()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The real ModelOpt's NVFP4 export of transformers' own model, and that model in bf16."""
    sizes = {"hidden_size": 128, "moe_intermediate_size": 96, "num_experts": 4, "num_experts_per_tok": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "vocab_size": 256}
    folder = tmp_path_factory.mktemp("qwen")
    export(random_model(Qwen3MoeConfig(num_hidden_layers=2, **sizes)), folder)
    return folder / "nvfp4", folder / "bf16"


def test_it_is_read(exported):
    report = ckptfix.inspect(exported[0])
    assert (report.ok, report.family, report.layers, report.experts) == (True, "qwen3_moe", 2, 4)
    assert ("experts", "nvfp4 g16 W4A4", 24) in {(item.kind, item.format, item.matrices) for item in report.modules}


def test_it_is_compared_with_its_reference_and_the_engine_is_not_judged(exported):
    report = ckptfix.verify(exported[0], reference=exported[1], tp=8)
    assert codes(report) == set() and report.comparison.matrices == 32 and report.comparison.min_cosine > 0.99
    assert "engine-not-judged" in codes(report, "info") and (report.serve, report.kernel) == ([], None)
    assert describe_verdict(report).startswith("NOT JUDGED")
    assert any("engine" in text for text in report.not_checked) and report.forward.first_wrong is None


def test_a_swap_of_gate_and_up_is_diagnosed_and_its_remedy_mends_it(exported, copy, out):
    swapped, expert = copy(exported[0]), "model.layers.1.mlp.experts.2"
    with editing_tensors(swapped) as tensors:
        for gate in [name for name in tensors if name.startswith(f"{expert}.gate_proj")]:
            up = gate.replace("gate_proj", "up_proj")
            tensors[gate], tensors[up] = tensors[up], tensors[gate]
    report = ckptfix.verify(swapped, reference=exported[1])
    assert codes(report) == {"gate-up-swapped"}
    assert named(report, "gate-up-swapped") == {f"{expert}.{role}.weight" for role in ("gate_proj", "up_proj")}
    assert ckptfix.convert(swapped, out, undo=report.findings[0].command[-1], reference=exported[1]).ok


def test_it_keeps_its_layout_or_becomes_bf16(exported, out):
    refused = ckptfix.convert(exported[0], out, to="marlin")
    assert codes(refused) == {"target-unsuitable"} and refused.findings[0].command[-2:] == ["--to", "same"]
    assert ckptfix.convert(exported[0], out, dry_run=True).target == "same"
    report = ckptfix.convert(exported[0], out, to="bf16")
    assert (report.ok, report.target, report.serve) == (True, "bf16", [])
    assert "engine-not-judged" in codes(report, "info")
    assert median_cosine(transformers_logits(out, TOKENS), transformers_logits(exported[1], TOKENS)) > 0.95


def test_its_hidden_size_is_not_padded_unless_it_says_that_it_can_be(exported, out):
    (refusal,) = ckptfix.convert(exported[1], out, to="bf16", pad_hidden=1024, vllm="none").findings
    assert "hidden size can be padded" in refusal.message and refusal.fix.startswith("Without --pad-hidden, these work")
