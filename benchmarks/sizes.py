"""Private memory at the largest sizes: the most bytes that fit here, and the most tensors that a model has."""

import shutil
from pathlib import Path

import ckptfix
from benchmarks.bench import CKPTFIX, Bench
from benchmarks.many_tensors import narrow_550b
from benchmarks.measure import run, size_of
from benchmarks.tables import heading, megabytes, row


def _row(name: str, source: Path, out: Path, *verifying: object) -> None:
    size = f"{size_of(source) / 1e9:.1f} GB", f"{ckptfix.inspect(source).tensors:,}"
    try:
        commands = (("convert", source, out), ("verify", out, "--no-forward", *verifying))
        costs = [run([*CKPTFIX, *command, "--workers", 2], then_sync=True) for command in commands]
    finally:
        for folder in (source, out):
            shutil.rmtree(folder, ignore_errors=True)
    row(name, *size, *(f"{cost.seconds:.0f} s, {megabytes(cost)}" for cost in costs))


def tables(bench: Bench) -> None:
    heading(
        "Time and private memory by size, in one run each:", "Checkpoint", "Size", "Tensors", "`convert`", "`verify`"
    )
    whole = bench.source("gpt-oss", "nvfp4", layers=24)
    _row("All 24 layers of gpt-oss-20b, verified against the source", whole, bench.work / "out", "--reference", whole)
    _row("A narrow Nemotron with a 550B model's tensors", narrow_550b(bench.work / "narrow"), bench.work / "out")
