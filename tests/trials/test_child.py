"""The real child process and its scripts, on the stand-in for vLLM in `pretend/`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ckptfix
from ckptfix.context import Context, Progress, Team
from ckptfix.storage.checkpoint import open_checkpoint
from ckptfix.storage.sources import Folder
from ckptfix.trials import process
from ckptfix.trials.cut import write_checkpoint
from ckptfix.trials.installation import find_installation
from ckptfix.trials.random_weights import with_random_weights
from ckptfix.trials.recording import engines_error
from tests.pretending import is_alive
from tests.support import (
    CORPUS,
    REFERENCE,
    ROOT,
    TRAINED_EXAMPLE,
    TRAINED_REFERENCE,
    codes,
    corpus,
    decoded,
    sample,
    tensors_of,
)

SHORT = ["--max-model-len", "300"]


@pytest.fixture
def pretend(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", f"{Path(__file__).with_name('pretend')}:{ROOT}")
    monkeypatch.setenv("PRETEND_WORKER", str(tmp_path / "worker"))
    return lambda **backends: monkeypatch.setenv("PRETEND_BACKENDS", json.dumps(backends))


@pytest.mark.processes
@pytest.mark.parametrize(
    ("role", "code", "words"),
    [
        ("refuse", "engine-refused", "ValueError: no kernel takes these sizes"),
        ("crash", "engine-crashed", "an illegal memory access"),
        ("spin", "engine-hung", "still answering a request after 12 s"),
        ("sleep", "engine-hung", "did nothing for 2 s"),
    ],
)
def test_an_engine_that_fails_is_reported_with_its_own_error_and_leaves_nothing(
    role, code, words, pretend, tmp_path, monkeypatch
):
    pretend(auto=role)
    monkeypatch.setattr(process, "_IDLE_SECONDS", 2)
    report = ckptfix.trial(REFERENCE, trial_timeout=12, engine_flags=SHORT)
    (item,) = report.findings
    assert (report.ok, item.code, item.where) == (False, code, (report.log,)) and words in item.message
    assert Path(report.log).is_file() and not is_alive(int((tmp_path / "worker").read_text()))


@pytest.mark.processes
def test_a_reproducer_shows_the_fault_with_no_ckptfix_and_nothing_private(pretend, out):
    pretend(auto=1.05)
    private = ["--api-key", "sk-private", "--served-model-name", "private-model"]
    report = ckptfix.trial(TRAINED_REFERENCE, reproducer=out, engine_flags=[*SHORT, *private])
    assert codes(report) == {"kernel-wrong"} and report.reproducer == str(out)
    assert json.loads((out / "model" / "config.json").read_text())["num_hidden_layers"] == 1
    assert "1.05 times" in (out / "ISSUE.md").read_text() and "vllm==0.35.0" in (out / "versions.txt").read_text()
    texts = [path.read_text() for path in out.rglob("*") if path.suffix in (".py", ".json", ".md", ".txt")]
    assert not any(
        words in text for text in texts for words in ("private", str(ROOT), "import ckptfix", "from ckptfix")
    )
    moved = out.rename(out.with_name("moved"))
    assert subprocess.run([sys.executable, moved / "reproduce.py", "--moe-backend", "marlin"]).returncode == 0


def test_a_reproducer_never_goes_into_a_folder_that_is_in_use(tmp_path):
    (tmp_path / "notes").touch()
    with pytest.raises(ckptfix.CkptfixError, match="new or empty"):
        ckptfix.trial(REFERENCE, reproducer=tmp_path)


@pytest.mark.parametrize("name", sample(CORPUS, "gptoss-square-onecomp140-g64-actorder", "nemotron-modelopt049-mixed"))
def test_random_weights_keep_the_layout_and_none_of_the_values(name, out):
    whole = open_checkpoint(Folder(corpus(name)))
    write_checkpoint(with_random_weights(whole), whole, out, Context(Team(1), Progress()))
    forms = [{key: (own.dtype, own.shape) for key, own in tensors_of(folder).items()} for folder in (corpus(name), out)]
    assert forms[0] == forms[1]
    real, random = decoded(corpus(name)), decoded(out)
    for key, values in real.items():
        if values.ndim == 2 and values.numel() > 4096:
            assert abs(torch.corrcoef(torch.stack([values.flatten(), random[key].flatten()]))[0, 1]) < 0.1, key
            assert 0.2 < random[key].norm() / values.norm() < 5, key


@pytest.mark.parametrize(
    ("log", "error"),
    [
        (
            "(EngineCore pid=7) ERROR 12-31 10:00:00 [core.py:9] KeyError: 'w2_bias'\n"
            "    raise RuntimeError(\nRuntimeError: Engine core initialization failed. See root cause above.\n"
            "Exception ignored in: <function AsyncLLM.__del__>\nTypeError: 'NoneType' object is not callable",
            "KeyError: 'w2_bias'",
        ),
        ("usage: x\nrun_vllm.py: error: unrecognized arguments: --tp", "error: unrecognized arguments: --tp"),
        (
            "pydantic_core.ValidationError: 1 validation error for ModelConfig\n  Value error, no such dtype",
            "pydantic_core.ValidationError: 1 validation error for ModelConfig Value error, no such dtype",
        ),
        ("WARNING 12-31 optional import failed: ImportError: x\nKilled", None),
    ],
)
def test_the_engines_own_error_is_found_under_those_that_pass_it_on(log, error, tmp_path):
    (tmp_path / "log").write_text(log)
    assert engines_error(tmp_path / "log") == error


def test_the_engine_is_found_in_the_python_of_its_program(tmp_path, monkeypatch):
    python = tmp_path / "python3"
    python.write_text(f'#!/bin/sh\nPYTHONPATH={Path(__file__).with_name("pretend")} exec {sys.executable} "$@"\n')
    (tmp_path / "vllm").write_text(f"#!{python}\n")
    for file in (python, tmp_path / "vllm"):
        file.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("VLLM_API_KEY", "VLLM_HOST_IP", "VLLM_USE_DEEP_GEMM"):
        monkeypatch.setenv(name, "1")
    found = find_installation("vllm")
    assert (found.python, found.packages["vllm"], found.variables) == (
        str(python),
        "0.35.0",
        {"VLLM_USE_DEEP_GEMM": "1"},
    )


@pytest.mark.parametrize(
    ("log", "error"),
    [
        ("    assert a % b == 0\n    ^^^^^\nAssertionError\n", "AssertionError at: assert a % b == 0"),
        ("ckptfix.plugin.refusal.CannotServe: No tiles.\nEOFError\n", "ckptfix.plugin.refusal.CannotServe: No tiles."),
    ],
)
def test_a_bare_assertion_and_the_plugins_refusal_say_why(log, error, tmp_path):
    (tmp_path / "log").write_text(log)
    assert engines_error(tmp_path / "log") == error


@pytest.mark.processes
def test_the_engine_is_started_before_torch_is_imported(pretend, out):
    assert ckptfix.convert(TRAINED_EXAMPLE, out, to="nvfp4").ok
    script = (
        "import sys, ckptfix; from ckptfix.trials import running; "
        "running.ChildEngine = lambda *job: sys.exit(3 + ('torch' in sys.modules)); ckptfix.trial(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, out]).returncode == 3
