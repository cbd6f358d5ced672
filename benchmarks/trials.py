"""`ckptfix trial` at gpt-oss-120b's width, beside the engine's own start. It needs vLLM and a GPU to itself."""

import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.bench import CKPTFIX, Bench
from benchmarks.measure import run
from benchmarks.tables import heading, row

_LAYERS = 4
# It runs on an install without FlashAttention and FlashInfer too.
_FLAGS = ("--attention-backend", "TRITON_ATTN")
_QUERY = ("nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0", "--loop-ms=50")


def _checkpoint(bench: Bench) -> Path:
    source, served = bench.work / "gpt-oss-120b-wide", bench.work / "gpt-oss-120b-wide-nvfp4"
    if not served.exists():
        maker = [sys.executable, "-m", "benchmarks.checkpoints", "gpt-oss", "nvfp4", source, "--layers", _LAYERS]
        run([*maker, "--set", "num_local_experts=128"])
        run([*CKPTFIX, "convert", source, served, "--to", "nvfp4"])
    return served


def _until_it_listens(checkpoint: Path) -> float:
    """Return when it did. It is eager, as the trial is: compiling and capturing graphs would add to that."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", checkpoint, *_FLAGS, "--enforce-eager"]
    command += ["--skip-tokenizer-init", "--host", "127.0.0.1", "--port", port]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        while server.poll() is None:
            with socket.socket() as caller:
                if caller.connect_ex(("127.0.0.1", port)) == 0:
                    listened = time.perf_counter()
                    server.terminate()
                    return listened
            time.sleep(0.1)
    raise SystemExit(f"{' '.join(map(str, command))} ended before it listened.")


def _trial(checkpoint: Path) -> float:
    """Return when it passed."""
    run([*CKPTFIX, "trial", checkpoint, "--", *_FLAGS])
    return time.perf_counter()


def _measured(job: Callable[[], float]) -> tuple[float, float]:
    """Return the seconds, and the most GB of the GPU in use."""
    used: list[int] = []
    with subprocess.Popen(_QUERY, stdout=subprocess.PIPE) as watcher:
        reader = threading.Thread(target=lambda: used.extend(map(int, watcher.stdout)))
        reader.start()
        began = time.perf_counter()
        try:
            seconds = job() - began
        finally:
            watcher.terminate()
            reader.join()
    return seconds, max(used) * 2**20 / 1e9


def tables(bench: Bench) -> None:
    checkpoint = _checkpoint(bench)
    jobs = {
        "`ckptfix trial`": partial(_trial, checkpoint),
        f"`vllm serve --enforce-eager` on {_LAYERS} layers, until it listens": partial(_until_it_listens, checkpoint),
    }
    rounds = [[_measured(job) for job in jobs.values()] for _ in range(bench.repeats)]
    seconds = [min(seconds for seconds, _ in own) for own in zip(*rounds, strict=True)]
    heading("At gpt-oss-120b's width, as NVFP4:", "Job", "Time", "Ratio", "Peak of the GPU")
    for name, own, least in zip(jobs, zip(*rounds, strict=True), seconds, strict=True):
        row(name, f"{least:.0f} s", f"{least / seconds[-1]:.2f}", f"{max(peak for _, peak in own):.1f} GB")
