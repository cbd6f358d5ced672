import pytest

from ckptfix.operations import serve_trial
from ckptfix.operations import trial as trial_command
from ckptfix.trials import lengths, running
from ckptfix.trials.installation import Installation
from tests.trials.stand_in import InThisProcess


@pytest.fixture(autouse=True)
def _logs_in_the_tests_folder(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))


@pytest.fixture
def engines(monkeypatch):
    """Has every trial start the stand-in, in this process and on a shorter prompt."""
    started = InThisProcess(Installation("python", {"vllm": "0.35.0"}, ["H100, 580"], {}))
    monkeypatch.setattr(running, "ChildEngine", started.start)
    monkeypatch.setattr(running, "_POLL_SECONDS", 0)
    monkeypatch.setattr(lengths, "_LONG", 400)
    for module in (trial_command, serve_trial):
        monkeypatch.setattr(module, "find_installation", lambda engine: started.installation)
    monkeypatch.setattr(serve_trial, "call_in_child", lambda function, context: function(context))
    return started
