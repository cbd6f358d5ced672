"""The CPU time of `verify --reference`, against reading both checkpoints and against ModelOpt."""

import json
import subprocess
from functools import partial

import ckptfix
from benchmarks.bench import CKPTFIX, PEER, Bench
from benchmarks.measure import cache_only, in_turn, run
from benchmarks.tables import heading, megabytes, row

_SCHEMES = {"gpt-oss": ("nvfp4", "gptq", "mxfp4"), "nemotron": ("nvfp4",)}


def _modelopt_rate(bench: Bench, family: str) -> float:
    command = [*PEER, "modelopt", bench.source(family, "nvfp4"), bench.source(family, "bf16")]
    outputs = (subprocess.check_output(command, stderr=subprocess.DEVNULL) for _ in range(bench.repeats))
    return max(json.loads(output.splitlines()[-1]) for output in outputs)


def tables(bench: Bench) -> None:
    cells = ("Checkpoint", "Time", "CPU time", "Of `cat`", "Ratio", "Times ModelOpt's rate", "Private memory")
    heading("`verify --reference --no-forward`, against bf16:", *cells)
    for family, schemes in _SCHEMES.items():
        theirs = _modelopt_rate(bench, family)
        for scheme in schemes:
            source, truth = folders = [bench.source(family, name) for name in (scheme, "bf16")]
            cache_only(folders, bench.work)
            verifying = [*CKPTFIX, "verify", source, "--reference", truth, "--no-forward", "--vllm", "none"]
            verifying += ["--workers", 2]
            reading = ["cat", *(file for folder in folders for file in folder.iterdir())]
            floor, ours = in_turn(
                {"cat": partial(run, reading), "verify": partial(run, verifying)}, bench.repeats
            ).values()
            rate = ckptfix.inspect(source).parameters / ours.cpu_seconds
            times = (f"{seconds:.1f} s" for seconds in (ours.seconds, ours.cpu_seconds, floor.cpu_seconds))
            ratios = f"{ours.cpu_seconds / floor.cpu_seconds:.1f}", f"{rate / theirs:.0f}" if scheme == "nvfp4" else ""
            row(f"{family} {scheme}", *times, *ratios, megabytes(ours))
