import gc
import os
import subprocess
import sys
from collections import Counter
from functools import cache

import pytest

from benchmarks.checkpoints import make_checkpoint
from ckptfix.formats import kernels
from ckptfix.forward import texts
from tests import stand_ins
from tests.support import editing_json, fixture, writable_copy

# No two sizes are alike, so that a mistaken axis shows.
_SMALL = {
    "gpt-oss": {
        "layers": 2,
        "hidden_size": 320,
        "intermediate_size": 192,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
    "nemotron": {
        "layers": 3,
        "hybrid_override_pattern": "ME*",
        "hidden_size": 320,
        "moe_intermediate_size": 192,
        "moe_shared_expert_intermediate_size": 448,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "mamba_num_heads": 8,
        "mamba_head_dim": 32,
        "ssm_state_size": 16,
        "n_groups": 2,
        "chunk_size": 16,
    },
}
_frozen = {"modules": 0}
_COMMON = {"vocab_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}


def pytest_sessionstart(session):
    """Small jobs load no kernel, so without this the tests would run only the plain definitions."""
    kernels._LARGE_PIECE = 0
    if not hasattr(session.config, "workerinput"):
        subprocess.run([sys.executable, "-m", "ckptfix.precompile"], check=True, stdout=subprocess.DEVNULL)
    elif session.config.workerinput["workercount"] == len(cores := sorted(os.sched_getaffinity(0))):
        # Threads that hand small jobs from one busy core to another cost a tenth of the run.
        os.sched_setaffinity(0, {cores[int(session.config.workerinput["workerid"].removeprefix("gw"))]})


def pytest_runtest_setup():
    """torch and transformers are millions of objects, which the collector would walk again and again."""
    if len(sys.modules) > _frozen["modules"] + 100:
        _frozen["modules"] = len(sys.modules)
        gc.collect()
        gc.freeze()


def pytest_terminal_summary(terminalreporter):
    """Count the skipped tests by reason, and name the kinds that have a command of their own."""
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    lines = [f"{count} skipped: {reason}" for reason, count in reasons.most_common()]
    markers = [line.split(": ") for line in terminalreporter.config.getini("markers") if "; run by" in line]
    lines += [
        f"{name} tests left out: {need}"
        for name, need in markers
        if f"not {name}" in terminalreporter.config.option.markexpr
    ]
    if lines:
        terminalreporter.section("not run")
        terminalreporter.line("\n".join(lines))


@pytest.fixture(autouse=True, scope="session")
def _no_waiting_for_the_disk():
    """Only a power cut could tell, and it is a third of a small conversion's time."""

    def fsync(descriptor):
        pass

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("os.fsync", fsync)
        monkeypatch.setattr("ckptfix.storage.writer._sync_file_range", None)
        yield


@pytest.fixture(autouse=True)
def _no_long_prompt(monkeypatch):
    """It would be most of every probe's time. tests/live/test_long_prompt.py has it."""
    monkeypatch.setattr("ckptfix.forward.prompts._DEPTHS", ())


@pytest.fixture(autouse=True)
def _short_texts(request, monkeypatch):
    """The passages would be most of every forward pass's time."""
    if not request.node.get_closest_marker("whole_texts"):
        few = {"evaluation": (), "calibration": texts.for_calibration()[::6]}
        monkeypatch.setattr(texts, "_passages", lambda use, length: few[use])


@pytest.fixture(autouse=True)
def _no_ranking(request, monkeypatch):
    """It would be over half of every forward pass with a reference."""
    if not any(map(request.node.get_closest_marker, ("ranked", "whole_texts", "exhaustive", "gpu", "hub"))):
        monkeypatch.setattr("ckptfix.operations.forward._ranking", lambda *arguments: [])


@pytest.fixture(autouse=True)
def _no_deployment_from_outside(monkeypatch):
    for name in ("VLLM", "SGLANG", "GPU", "GPU_MEMORY", "TP", "DP", "EP", "MOE_BACKEND", "NO_PLUGIN"):
        monkeypatch.delenv(f"CKPTFIX_{name}", raising=False)


@pytest.fixture(autouse=True)
def _no_engine_to_import(request, monkeypatch):
    """Beside an engine's code, each command with flags would take ten seconds more. A few tests put it back."""
    if request.node.get_closest_marker("vllm") or request.node.get_closest_marker("sglang"):
        monkeypatch.setattr("ckptfix.engines.installed.ask_parser", lambda *request: None)


@pytest.fixture(scope="session")
def synthetic(tmp_path_factory):
    """Make a small checkpoint whose hidden and intermediate sizes differ. Do not write to it."""

    @cache
    def make(family, scheme, **settings):
        folder = tmp_path_factory.mktemp("synthetic") / f"{family}-{scheme}"
        return make_checkpoint(family, scheme, folder, **(_COMMON | _SMALL[family] | settings))

    return make


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Make transformers' own small model of a family, or the real ModelOpt's export of it. Do not write to it."""
    pytest.importorskip("modelopt", reason="ModelOpt needs Python 3.11")
    from examples.export_with_modelopt import random_model
    from tests.producers import modelopt

    @cache
    def make(family, recipe="bf16", **sizes):
        folder = tmp_path_factory.mktemp("exported") / f"{family}-{recipe if isinstance(recipe, str) else 'mixed'}"
        if recipe != "bf16":
            return modelopt.export(make(family, **sizes), folder, recipe)
        random_model(modelopt.CONFIGS[family](**sizes)).save_pretrained(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Make a small model of one of transformers' types, or the real ModelOpt's export of it. Do not write to it."""
    from tests.models.small import save_small

    @cache
    def make(model_type, recipe="bf16", **settings):
        folder = tmp_path_factory.mktemp("small") / f"{model_type}-{recipe}"
        if recipe == "bf16":
            return save_small(model_type, folder, **settings)
        pytest.importorskip("modelopt", reason="ModelOpt needs Python 3.11")
        from tests.producers import modelopt

        return modelopt.export(make(model_type, **settings), folder, recipe)

    return make


@pytest.fixture
def copy(tmp_path):
    return lambda source, name="source": writable_copy(source, tmp_path / name)


@pytest.fixture
def unknown_model(copy):
    """A checkpoint of a type that transformers does not have."""
    folder = copy(fixture("llama-llmcompressor015-fp8"), "unknown")
    with editing_json(folder / "config.json") as config:
        config |= {"model_type": "unheard_of", "architectures": ["UnheardOfForCausalLM"]}
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def on_machine(tmp_path, monkeypatch):
    """Put an nvidia-smi with this answer on the PATH."""

    def install(answer):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")

    return install


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """Make the stand-in for a published model, as `stand_ins.published_like` names them. It has only headers."""
    return cache(lambda name: stand_ins.published_like(name, tmp_path_factory.mktemp("published") / name))
