"""Short jobs, which are mostly start-up: `verify --quick`, and the demo in a fresh container."""

import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import ckptfix
from benchmarks.bench import CKPTFIX, Bench
from benchmarks.many_tensors import like_lightning
from benchmarks.measure import Cost, in_turn, run
from benchmarks.tables import heading, row

_EXAMPLES = Path(__file__).parent.parent / "examples"
_SHORT_REPEATS = 5
_LEAST_PROGRAM = "import numpy, rich.console, typer\ndef main(n: int = 1): pass\ntyper.run(main)"


def _quick(bench: Bench, scratch: Path) -> None:
    folder = like_lightning(scratch / "lightning")
    commands = {
        "**Importing numpy, rich and typer**": [sys.executable, "-c", "import numpy, rich, typer"],
        "The least program that parses an option and can print with them": [sys.executable, "-c", _LEAST_PROGRAM],
        "`ckptfix --version`": [*CKPTFIX, "--version"],
        f"`verify --quick` on {ckptfix.inspect(folder).tensors:,} tensors": [*CKPTFIX, "verify", folder, "--quick"],
    }
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # As ckptfix has it.
    jobs = {name: partial(run, command, env=env) for name, command in commands.items()}
    costs = in_turn(jobs, _SHORT_REPEATS * bench.repeats)
    heading("Start-up:", "Job", "Time", "Ratio")
    for name, cost in costs.items():
        row(name, f"{cost.seconds:.2f} s", f"{cost.seconds / next(iter(costs.values())).seconds:.1f}")


def _demo(site: Path) -> Cost:
    """Run the demo from a copy of this installation, with a new home folder and a new temporary one."""
    with tempfile.TemporaryDirectory() as home:
        shutil.copytree(site / "ckptfix", Path(home, "ckptfix"))
        options = {"cwd": home, "env": {"PATH": os.environ["PATH"], "HOME": home, "TMPDIR": home}}
        first = run([*CKPTFIX, "convert", _EXAMPLES / "gptoss-trained-nvfp4", "out"], **options)
        comparing = ["--reference", _EXAMPLES / "gptoss-trained-bf16", "--no-forward"]
        second = run([*CKPTFIX, "verify", "out", *comparing], **options)
    return Cost(first.seconds + second.seconds, first.cpu_seconds + second.cpu_seconds, second.private_bytes)


def _fresh_container(bench: Bench, scratch: Path) -> None:
    bare, image = scratch / "bare", scratch / "image"
    for site in (bare, image):
        shutil.copytree(
            Path(ckptfix.__file__).parent, site / "ckptfix", ignore=shutil.ignore_patterns("ckptfix-kernels-*")
        )
    building = run([sys.executable, "-m", "ckptfix.precompile"], cwd=image, env={"HOME": scratch, "TMPDIR": scratch})
    jobs = {"With the kernels precompiled, as in the image": partial(_demo, image), "With none": partial(_demo, bare)}
    heading("The demo's `convert` and `verify --reference --no-forward`, in a fresh container:", "Installation", "Time")
    for name, cost in in_turn(jobs, bench.repeats).items():
        row(name, f"{cost.seconds:.1f} s")
    row("Precompiling, once for an image", f"{building.seconds:.0f} s")


def tables(bench: Bench) -> None:
    with tempfile.TemporaryDirectory(dir=bench.work) as scratch:
        _quick(bench, Path(scratch))
        _fresh_container(bench, Path(scratch))
