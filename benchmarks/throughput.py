"""Tokens a second of gpt-oss-20b in each layout, beside OpenAI's MXFP4. It needs vLLM and 120 GB of a GPU.

The servers are all up at once and take turns, so that a slow minute does not fall on one of them alone.
"""

import random
import re
import shutil
import time
from contextlib import ExitStack, closing

import ckptfix
from benchmarks.bench import Bench
from benchmarks.servers import FLAGS, Server, free_port
from benchmarks.tables import heading, row

_TARGETS = {"nvfp4": ("nvfp4", "marlin", "humming"), "gptq": ("int4", "marlin")}
_BATCHES = (1, 64)
_PROMPT_TOKENS, _NEW_TOKENS = 16, 192
_ROOM = "--max-model-len 512 --max-num-seqs 64 --gpu-memory-utilization 0.05 --kv-cache-memory-bytes 1500000000"
_LOADED = re.compile(r"Model loading took ([\d.]+) GiB")


def _started(bench: Bench, name: str, report: ckptfix.ConvertReport | ckptfix.VerifyReport) -> Server:
    if not report.ok:
        raise SystemExit(f"{name} would not serve: {report.findings[0].message}")
    port = free_port()
    command = [*report.serve, *FLAGS, *_ROOM.split(), "--port", port]
    env = report.serve_env | ({} if report.needs_plugin else {"VLLM_PLUGINS": ""})
    return Server(command, env, port, bench.work / f"throughput-{name}.log")


def _servers(bench: Bench, stack: ExitStack) -> dict[str, Server]:
    """The outputs would not fit on a small disk together, so each goes where most room is left."""
    released = ckptfix.verify(bench.whole("gpt-oss", "mxfp4"), quick=True)
    servers = {"**OpenAI's MXFP4**, stock": stack.enter_context(closing(_started(bench, "mxfp4", released)))}
    for scheme, targets in _TARGETS.items():
        for target in targets:
            source = bench.whole("gpt-oss", scheme)
            name = f"{scheme}-to-{target}"
            output = max(bench.work, bench.tmpfs, key=lambda folder: shutil.disk_usage(folder).free) / name
            stack.callback(shutil.rmtree, output, ignore_errors=True)
            report = ckptfix.convert(source, output, to=target)
            label = f"{scheme.upper()} as `{target}`, {'plugin' if report.needs_plugin else 'stock'}"
            servers[label] = stack.enter_context(closing(_started(bench, name, report)))
    return servers


def _rate(server: Server, batch: int, seed: int) -> float:
    """Random prompts, and sampling, spread a batch over the experts."""
    draw = random.Random(seed)
    prompts = [[draw.randrange(3, 4096) for _ in range(_PROMPT_TOKENS)] for _ in range(batch)]
    began = time.perf_counter()
    return server.complete(prompts, _NEW_TOKENS) / (time.perf_counter() - began)


def tables(bench: Bench) -> None:
    with ExitStack() as stack:
        servers = _servers(bench, stack)
        for server in servers.values():
            server.wait_for_an_answer()
        rounds = [
            {(label, batch): _rate(server, batch, seed) for batch in _BATCHES for label, server in servers.items()}
            for seed in range(bench.repeats)
        ]
    best = {case: max(rates[case] for rates in rounds) for case in rounds[0]}
    columns = (column for batch in _BATCHES for column in (f"Batch of {batch}", "Ratio"))
    heading("Tokens a second:", "Layout", "Weights", *columns)
    baseline = next(iter(servers))
    for label, server in servers.items():
        cells = [(f"{best[label, n]:,.0f}", f"{best[label, n] / best[baseline, n]:.2f}") for n in _BATCHES]
        row(label, f"{_LOADED.findall(server.log.read_text())[0]} GiB", *(cell for pair in cells for cell in pair))
