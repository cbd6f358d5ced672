"""`convert` against a copy, or against writing as many bytes where the output is larger."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import ckptfix
from benchmarks.bench import CKPTFIX, PEER, Bench
from benchmarks.measure import in_turn, size_of
from benchmarks.tables import heading, megabytes, row

# For each source: the targets that are held against a copy, and those held against writing their own size.
_ON_TMPFS = {
    ("gpt-oss", "nvfp4"): (("nvfp4", "modelopt", "marlin", "cutlass", "humming", "mxfp4"), ("bf16", "int8")),
    ("gpt-oss", "gptq"): (("int4", "marlin"), ()),
    ("nemotron", "nvfp4"): (("modelopt", "marlin", "cutlass"), ()),
}
_ON_DISK = {("gpt-oss", "nvfp4"): (("nvfp4", "modelopt", "marlin"), ())}
_PEERS = {
    "safetensors load, rename, save": "load_rename_save",
    "compressed-tensors `convert_checkpoint`": "compressed_tensors",
}


def _rows(bench: Bench, source: Path, out: Path, commands: Mapping[str, Sequence[object]]) -> None:
    """The first command is the floor."""
    jobs = {name: partial(bench.write, command, source, out) for name, command in commands.items()}
    costs = in_turn(jobs, bench.repeats)
    floor = next(iter(costs.values()))
    for name, cost in costs.items():
        row(
            name,
            f"{cost.seconds:.1f} s",
            f"{cost.seconds / floor.seconds:.1f}",
            "" if cost is floor else megabytes(cost),
        )


def _converting(source: Path, out: Path, *targets: str) -> dict[str, Sequence[object]]:
    return {f"`--to {to}`": [*CKPTFIX, "convert", source, out, "--to", to, "--workers", 2] for to in targets}


def tables(bench: Bench) -> None:
    for place, out, cases in (("a tmpfs", bench.tmpfs / "out", _ON_TMPFS), ("the disk", bench.work / "out", _ON_DISK)):
        heading(f"`convert`, to {place}:", "Job", "Time", "Ratio", "Private memory")
        for (family, scheme), (like_a_copy, like_a_write) in cases.items():
            source = bench.source(family, scheme, 2 * bench.layers)
            floor = {
                f"**{family} {scheme}: `cp` and `sync`, {size_of(source) / 1e9:.1f} GB**": ["cp", "-r", source, out]
            }
            peers = {name: [*PEER, peer, source, out] for name, peer in _PEERS.items() if cases is _ON_DISK}
            _rows(bench, source, out, {**floor, **_converting(source, out, *like_a_copy), **peers})
            for target in like_a_write:
                source = bench.source(family, scheme)  # Twice as many would not fit in memory as bf16.
                size = ckptfix.convert(source, out, to=target, dry_run=True).output_bytes
                floor = {
                    f"**{bench.layers} layers: write and `sync`, {size / 1e9:.1f} GB**": [
                        *PEER,
                        "write_bytes",
                        size,
                        out,
                    ]
                }
                _rows(bench, source, out, {**floor, **_converting(source, out, target)})
