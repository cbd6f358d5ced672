"""What the parts of the benchmark share: its settings, and the checkpoints that it has made."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measure import Cost, cache_only, run

CKPTFIX = (sys.executable, "-m", "ckptfix")
PEER = (sys.executable, "-m", "benchmarks.peers")
_MAKER = (sys.executable, "-m", "benchmarks.checkpoints")
_PUBLISHED_LAYERS = {"gpt-oss": 24, "nemotron": 52}


@dataclass(frozen=True)
class Bench:
    work: Path
    """An empty folder on the disk, or one with the checkpoints of an earlier run."""
    tmpfs: Path
    layers: int
    repeats: int
    device: str

    def _made(self, name: str, family: str, scheme: str, *options: object) -> Path:
        folder = self.work / name
        if not (folder / "config.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
            # torch's threads only stall on its many small tensors.
            run([*_MAKER, family, scheme, folder, *options], then_sync=True, env={**os.environ, "OMP_NUM_THREADS": "1"})
        return folder

    def source(self, family: str, scheme: str, layers: int | None = None) -> Path:
        """The vocabulary is small, so that the experts are most of it, as they are of a whole model."""
        layers = layers or self.layers
        return self._made(f"{family}-{scheme}-{layers}", family, scheme, "--layers", layers, "--vocab", 2048)

    def whole(self, family: str, scheme: str, embedding_size: int = 1) -> Path:
        """All of gpt-oss-20b or of Nemotron 3 Nano, with the files that a server needs."""
        options = ("--layers", _PUBLISHED_LAYERS[family], "--embedding-size", embedding_size, "--tokenizer")
        return self._made(f"{family}-{scheme}-whole-{embedding_size}", family, scheme, *options)

    def write(self, command: Sequence[object], source: Path, out: Path) -> Cost:
        cache_only([source], self.work)
        try:
            return run(command, then_sync=True)
        finally:
            shutil.rmtree(out, ignore_errors=True)
            run(["sync"])
