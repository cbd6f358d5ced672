"""Each rule is met where it should be, and not one step away. Without the rule, its test fails."""

from importlib import metadata
from types import SimpleNamespace

import pytest

import ckptfix
from ckptfix.engines.registry import RULES
from tests.engines.rule_cases import CASES
from tests.engines.rule_checkpoints import maker


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return maker(tmp_path_factory.mktemp("rules"))


def rules_in(report):
    return {item.rule for item in report.findings}


def test_every_rule_has_a_case():
    assert RULES.keys() == {*CASES, "vllm-layer-names-refused"}


@pytest.mark.parametrize("rule", CASES)
def test_a_rule_is_met_only_where_it_holds(rule, made, monkeypatch):
    engine, (faulty, sound) = rule.partition("-")[0], CASES[rule]
    assert rule not in rules_in(sound.verify(engine, made))
    for name, value in faulty.env.items():
        monkeypatch.setenv(name, value)
    report = faulty.verify(engine, made)
    assert rule in rules_in(report), report.findings
    assert all(item.where and item.fix and item.evidence for item in report.findings if item.rule == rule)


@pytest.mark.parametrize(("transformers", "is_refused"), [("5.12.1", True), ("5.13.0", False)])
def test_the_transformers_beside_vllm_decides_on_the_layer_names(transformers, is_refused, made, monkeypatch):
    checkpoint = made("nemotron-newer-names")
    monkeypatch.setattr("ckptfix.engines.resolution.installed_version", {"vllm": "0.25.1"}.get)
    monkeypatch.setattr(metadata, "distributions", lambda name: [SimpleNamespace(version=transformers)])
    assert ("vllm-layer-names-refused" in rules_in(ckptfix.verify(checkpoint, quick=True))) == is_refused
