"""`ckptfix serve` on whole models, beside `vllm serve` of what it serves. It needs vLLM and a GPU to itself."""

import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path

import psutil

import ckptfix
from benchmarks.bench import CKPTFIX, Bench
from benchmarks.measure import cache_only
from benchmarks.servers import FLAGS, POLL_SECONDS, Server, free_port
from benchmarks.tables import heading, row

_MODELS = {"gpt-oss-20b": "gpt-oss", "Nemotron 3 Nano": "nemotron"}
_STAGES = ("Files", "Trial and tokens", "Engine", "Probe and request")
# So many random layers would otherwise turn rounding into garbage, and the probe could tell nothing.
_EMBEDDING_SIZE = 32
_PASSED = "gives the checkpoint's numbers"


def _is_checking(server: Server) -> bool:
    with suppress(psutil.Error):
        return any("ckptfix.serving.child" in " ".join(child.cmdline()) for child in server.process.children())
    return False


def _stages(command: Sequence[object], env: Mapping[str, str], port: int, log: Path) -> list[float]:
    """Return the seconds that each stage took, up to the first answer."""
    checks_began = None
    with closing(Server(command, env, port, log)) as server:
        while not server.is_listening():
            if checks_began is None and _is_checking(server):
                checks_began = server.seconds
            time.sleep(POLL_SECONDS)
        listened = server.seconds
        server.wait_for_an_answer()
        answered = server.seconds
        time.sleep(1)  # The probe's verdict is printed just after the clients are let in.
    engine_began = next((seconds for seconds, line in server.lines if line.startswith("Starting:")), 0.0)
    printed = " ".join(" ".join(line.split()) for _, line in server.lines)
    if engine_began and (_PASSED not in printed or "modules passed" not in printed or "check-not-run" in printed):
        raise SystemExit(f"A check did not run, so the start is no checked one. See {log}.")
    return [end - start for start, end in pairwise((0, checks_began or engine_began, engine_began, listened, answered))]


def _starts(bench: Bench, family: str) -> dict[str, list[float]]:
    source, cache, port = bench.whole(family, "nvfp4", _EMBEDDING_SIZE), bench.work / "cache", free_port()
    flags = [*FLAGS, "--port", str(port)]
    checked = [*CKPTFIX, "serve", source, "--cache", cache, "--", *flags]
    cache_only([source], bench.work)
    try:
        first = _stages(checked, {}, port, bench.work / f"{family}-first.log")
        report = ckptfix.serve(source, cache=cache, dry_run=True, engine_flags=flags)
        plain = _stages(report.serve, report.serve_env, port, bench.work / f"{family}-plain.log")
        restart = _stages(checked, {}, port, bench.work / f"{family}-restart.log")
    finally:
        shutil.rmtree(cache, ignore_errors=True)
    return {"`vllm serve`": plain, "First start": first, "Restart": restart}


def tables(bench: Bench) -> None:
    heading("From the export to the first answer:", "Start", *_STAGES, "In all", "Ratio")
    for title, family in _MODELS.items():
        rounds = [_starts(bench, family) for _ in range(bench.repeats)]
        (name, plain), *others = ((name, min((own[name] for own in rounds), key=sum)) for name in rounds[0])
        for label, stages in ((f"**{title}: {name}**", plain), *others):
            cells = (f"{seconds:.1f} s" if seconds else "" for seconds in (*stages, sum(stages)))
            row(label, *cells, f"{sum(stages) / sum(plain):.2f}")
