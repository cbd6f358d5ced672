from contextlib import nullcontext

import pytest

from ckptfix.operations import token_jobs
from tests.loopback import free_port
from tests.pretending import Engine
from tests.support import GPTQ, codes


def run_here(function, context):
    return nullcontext(lambda: function(context))


@pytest.fixture
def engine(tmp_path, monkeypatch):
    return Engine(tmp_path, monkeypatch)


@pytest.fixture(scope="session")
def probed_cache(tmp_path_factory):
    """A conversion and the results of its tokens, which take seconds to compute."""
    folder = tmp_path_factory.mktemp("probed")
    with pytest.MonkeyPatch.context() as monkeypatch:
        engine = Engine(folder, monkeypatch)
        monkeypatch.setattr(token_jobs, "started_in_child", run_here)
        assert codes(engine.serve(GPTQ, device="cpu", engine_flags=["--port", free_port()])) == {"engine-stopped"}
    return engine.cache


@pytest.fixture
def probing(engine, probed_cache):
    engine.cache = probed_cache
    return engine


@pytest.fixture
def tokens_in_this_process(monkeypatch):
    """For tests that are not about the child, which takes seconds to import torch."""
    monkeypatch.setattr(token_jobs, "started_in_child", run_here)
