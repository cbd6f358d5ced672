"""Time ckptfix beside its floors and its peers, and print the tables of docs/benchmarks.md.

Every job is a new process with its input in the page cache, and every output is synced. Run nothing else meanwhile.
"""

import argparse
import compileall
import sys
import tempfile
from pathlib import Path

import ckptfix
from benchmarks import checked_start, converting, forward, sizes, starting, throughput, verifying, whole_verify
from benchmarks.bench import Bench
from benchmarks.measure import run

PARTS = {
    "convert": converting,
    "verify": verifying,
    "start": starting,
    "sizes": sizes,
    "forward": forward,
    "whole": whole_verify,
}
WITH_AN_ENGINE = {"serve": checked_start, "throughput": throughput}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PARTS | WITH_AN_ENGINE, default=list(PARTS))
    parser.add_argument("--layers", type=int, default=6, help="for verify; convert takes twice as many")
    parser.add_argument("--repeats", type=int, default=3, help="each time is the best of so many")
    parser.add_argument("--device", default="cpu", help="for the forward pass")
    parser.add_argument("--tmpfs", type=Path, default=Path("/dev/shm"), help="stands in for a fast disk")
    parser.add_argument("--work", type=Path, help="keep the checkpoints here; default: a temporary folder")
    given = parser.parse_args()
    compileall.compile_dir(Path(ckptfix.__file__).parent, quiet=1)
    run([sys.executable, "-m", "ckptfix.precompile"])
    with (
        tempfile.TemporaryDirectory(dir=given.work or Path.cwd()) as disk,
        tempfile.TemporaryDirectory(dir=given.tmpfs) as tmpfs,
    ):
        bench = Bench((given.work or Path(disk)).resolve(), Path(tmpfs), given.layers, given.repeats, given.device)
        for part in given.only:
            (PARTS | WITH_AN_ENGINE)[part].tables(bench)


if __name__ == "__main__":
    main()
