"""The estimate of memory against vLLM's own figures, at full size and with random weights.

It needs the GPU to itself, and waits for test_serve.py if that runs beside it.
CKPTFIX_GPU_RESULTS/memory.json gets the figures, and CI replays those in tests/data/memory.json.
"""

import fcntl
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
    "cache_bytes": (r"(?:Available KV cache memory: |KV cache blocks \()([\d.]+) GiB(?:\n|\) fit)", 1 << 30),
    "concurrency": (r"Maximum concurrency for [\d,]+ tokens per request: ([\d.]+)x", 1),
    "is_up": (r"The engine is up\.()", None),
}
SIDE_BY_SIDE = ("--gpu-memory-utilization", "0.05", "--kv-cache-memory-bytes", "6000000000")
LAST_FIGURE = {"weights": "weight_bytes", "cache": "concurrency", "up": "is_up"}


class Run:
    """One engine, which has done its imports and waits for its turn."""

    def __init__(self, report, log, until, *flags):
        self.report, self.log, self.until = report, log, until
        command = [sys.executable, HERE / "run_memory.py", *report.serve[2:], *flags]
        command += ["--load-format", "dummy", "--attention-backend", "TRITON_ATTN"]
        env = outside_pytest({"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_LOGGING_LEVEL": "DEBUG", **report.serve_env})
        with log.open("w") as output:
            self.process = subprocess.Popen(
                command, env=env, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
            )

    def figures(self):
        """vLLM gives the cache's size before its warm-up, and from 0.34 again after it."""
        found = {name: (re.findall(pattern, self.log.read_text()), unit) for name, (pattern, unit) in FIGURES.items()}
        return {
            name: round(float(texts[-1]) * unit, 2) if unit else True for name, (texts, unit) in found.items() if texts
        }

    def measure(self):
        deadline = time.monotonic() + TIME_LIMIT_S
        self.process.stdin.close()
        while self.until not in self.figures() and self.process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.2)
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        deployment = self.report.deployment
        setting = {"vllm": deployment.vllm, "gpu": deployment.card.name, "gpu_memory": deployment.gpu_memory}
        return {"deployment": setting, "flags": self.report.serve[3:], **self.figures()}


@pytest.fixture(scope="module")
def measured(request, tmp_path_factory):
    """All the engines first run side by side, to weigh and to compile. Those that size a cache then run alone."""
    vllm, folder = find_deployment()[0], tmp_path_factory.mktemp("memory")
    results = Path(os.environ.get("CKPTFIX_GPU_RESULTS", folder)).resolve()
    results.mkdir(parents=True, exist_ok=True)
    chosen = (item.callspec.params.get("case") for item in request.session.items if hasattr(item, "callspec"))
    together, alone = {}, {}
    for case in (case for case in chosen if isinstance(case, MemoryCase)):
        report, until = case.verify(case.write(folder, vllm)), LAST_FIGURE[case.until]
        if case.compiles_first:
            log = results / f"memory-{case.name}-together.log"
            together[case.name] = Run(report, log, until if case.until == "weights" else "is_up", *SIDE_BY_SIDE)
        if case.until != "weights":
            alone[case.name] = Run(report, results / f"memory-{case.name}.log", until)
    with ThreadPoolExecutor(len(CASES)) as pool:
        figures = dict(zip(together, pool.map(Run.measure, together.values()), strict=True))
    figures = {name: found for name, found in figures.items() if name not in alone}
    with (results / "turns").open("a") as turns:
        fcntl.flock(turns, fcntl.LOCK_EX)
        for name in together | alone:
            figures[name] = figures.get(name) or alone[name].measure()
            (results / "memory.json").write_text(json.dumps(figures, indent=1) + "\n")
    return {name: (run, figures[name]) for name, run in (together | alone).items()}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_estimate_is_within_a_twentieth(measured, case):
    run, figures = measured[case.name]
    assert run.until in figures, run.log.read_text()[-3000:]
    assert_estimated(run.report.memory, figures)
