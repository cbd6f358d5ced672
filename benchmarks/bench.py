"""What the parts of the benchmark share: its settings, and the checkpoints that it has made."""

import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measure import Cost, cache_only, run

CKPTFIX = (sys.executable, "-m", "ckptfix")
PEER = (sys.executable, "-m", "benchmarks.peers")
_MAKER = (sys.executable, "-m", "benchmarks.checkpoints")


@dataclass(frozen=True)
class Bench:
    work: Path
    """An empty folder on the disk, or one with the checkpoints of an earlier run."""
    tmpfs: Path
    layers: int
    repeats: int
    device: str

    def source(self, family: str, scheme: str, layers: int | None = None) -> Path:
        """The vocabulary is small, so that the experts are most of it, as they are of a whole model."""
        layers = layers or self.layers
        folder = self.work / f"{family}-{scheme}-{layers}"
        if not (folder / "config.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
            run([*_MAKER, family, scheme, folder, "--layers", layers, "--vocab", 2048], then_sync=True)
        return folder

    def write(self, command: Sequence[object], source: Path, out: Path) -> Cost:
        cache_only([source], self.work)
        try:
            return run(command, then_sync=True)
        finally:
            shutil.rmtree(out, ignore_errors=True)
            run(["sync"])
