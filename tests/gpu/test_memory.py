"""The estimate of memory against vLLM's own figures, at full size and with random weights.

It needs the GPU to itself. CKPTFIX_GPU_RESULTS/memory.json gets the figures; tests/data/memory.json is such a file.
"""

import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.engines.memory_cases import CASES, MemoryCase, assert_estimated
from tests.gpu.bench import HERE, find_deployment, outside_pytest

pytestmark = pytest.mark.gpu

TIME_LIMIT_S = int(os.environ.get("CKPTFIX_GPU_START_LIMIT", 900))
FIGURES = {
    "weight_bytes": (r"Model loading took ([\d.]+) GiB", 1 << 30),
    "cache_bytes": (r"Available KV cache memory: (-?[\d.]+) GiB", 1 << 30),
    "concurrency": (r"Maximum concurrency for [\d,]+ tokens per request: ([\d.]+)x", 1),
    "is_up": (r"The engine is up\.()", None),
}
LAST_FIGURE = {"weights": "weight_bytes", "cache": "concurrency", "up": "is_up"}


class Run:
    """One engine, which has done its imports and waits for its turn."""

    def __init__(self, case, folder, results, vllm):
        self.case, self.log = case, results / f"memory-{case.name}.log"
        checkpoint = case.write(folder, vllm)
        self.report = case.verify(checkpoint)
        command = [sys.executable, HERE / "run_memory.py", *self.report.serve[2:]]
        command += ["--load-format", "dummy", "--attention-backend", "TRITON_ATTN"]
        if case.until == "weights":  # These run side by side.
            command += ["--gpu-memory-utilization", "0.05"]
        env = outside_pytest({"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_LOGGING_LEVEL": "DEBUG"})
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command,
                env=env | self.report.serve_env,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def figures(self):
        found = {name: (re.search(pattern, self.log.read_text()), unit) for name, (pattern, unit) in FIGURES.items()}
        return {name: float(match[1]) * unit if unit else True for name, (match, unit) in found.items() if match}

    def measure(self):
        deadline = time.monotonic() + TIME_LIMIT_S
        self.process.stdin.close()
        while (
            LAST_FIGURE[self.case.until] not in self.figures()
            and self.process.poll() is None
            and time.monotonic() < deadline
        ):
            time.sleep(0.2)
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        deployment = self.report.deployment
        setting = {"vllm": deployment.vllm, "gpu": deployment.card.name, "gpu_memory": deployment.gpu_memory}
        return {"deployment": setting, "flags": self.report.serve[3:], **self.figures()}


@pytest.fixture(scope="module")
def measured(request, tmp_path_factory):
    vllm, folder = find_deployment()[0], tmp_path_factory.mktemp("memory")
    results = Path(os.environ.get("CKPTFIX_GPU_RESULTS", folder)).resolve()
    results.mkdir(parents=True, exist_ok=True)
    chosen = (item.callspec.params.get("case") for item in request.session.items if hasattr(item, "callspec"))
    runs = {case.name: Run(case, folder, results, vllm) for case in chosen if isinstance(case, MemoryCase)}
    light = [name for name, run in runs.items() if run.case.until == "weights"]
    with ThreadPoolExecutor(len(runs)) as pool:
        figures = dict(zip(light, pool.map(lambda name: runs[name].measure(), light), strict=True))
    for name in runs:
        figures[name] = figures.get(name) or runs[name].measure()
        (results / "memory.json").write_text(json.dumps(figures, indent=1) + "\n")
    return {name: (runs[name], figures[name]) for name in runs}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_estimate_is_within_a_twentieth(measured, case):
    run, figures = measured[case.name]
    assert LAST_FIGURE[case.until] in figures, run.log.read_text()[-3000:]
    assert_estimated(run.report.memory, figures)
