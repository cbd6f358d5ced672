import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest


@pytest.fixture(scope="session")
def in_vllm():
    """Call a function in one child process, which keeps the pretend GPU away from other tests and imports vLLM once."""
    assert importlib.util.find_spec("vllm"), "vLLM is not installed: run make test-vllm"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        yield lambda function, *args, **kwargs: child.submit(function, *args, **kwargs).result()
