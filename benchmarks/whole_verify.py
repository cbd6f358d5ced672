"""Default `verify` of a whole gpt-oss-20b, start-up and every check included, against the forward pass's floor.

The floor is measured in a new process: python -m benchmarks.whole_verify CHECKPOINT RESULT
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.bench import CKPTFIX, Bench
from benchmarks.forward import replay, timed
from benchmarks.measure import cache_only, run
from benchmarks.tables import heading, row


def seconds_of_products(checkpoint: str) -> float:
    import ckptfix

    _, products = timed(lambda: ckptfix.verify(checkpoint, vllm="none", device="cpu"))
    return replay(products)


def tables(bench: Bench) -> None:
    heading("Default `verify` of all 24 layers, in one run:", "Time", "Floor", "Ratio", "Private memory")
    with tempfile.TemporaryDirectory(dir=bench.work) as name:
        folder, result = Path(name, "whole"), Path(name, "seconds")
        run(
            [sys.executable, "-m", "benchmarks.checkpoints", "gpt-oss", "nvfp4", folder, "--layers", 24], then_sync=True
        )
        cache_only([], bench.work)
        run([sys.executable, "-m", "benchmarks.whole_verify", folder, result])
        floor = float(result.read_text()) + run(["cat", *folder.iterdir()]).seconds
        cost = run([*CKPTFIX, "verify", folder, "--vllm", "none", "--device", "cpu"])
    row(f"{cost.seconds:.0f} s", f"{floor:.0f} s", f"{cost.seconds / floor:.2f}", f"{cost.private_bytes / 1e9:.1f} GB")


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(str(seconds_of_products(sys.argv[1])))
