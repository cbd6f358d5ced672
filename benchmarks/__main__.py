"""Time ckptfix beside its peers on a checkpoint of real sizes, and print the ratios as Markdown.

    python -m benchmarks gpt-oss --layers 8
    python -m benchmarks nemotron --layers 9
    python -m benchmarks gpt-oss --scaling 2 8 24

Every job is a new process with its input in the page cache, and every output is synced.
"""

import argparse
import compileall
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import ckptfix
from benchmarks.measure import Cost, cache_only, run, size_of, typical

CKPTFIX = (sys.executable, "-m", "ckptfix")
MAKER = (sys.executable, "-m", "benchmarks.checkpoints")
PEER = (sys.executable, "-m", "benchmarks.peers")
# For each source format: the targets that are held against a copy, and those held against writing their own size.
CONVERSIONS = {
    "gpt-oss": {
        "nvfp4": (("nvfp4", "modelopt", "marlin", "cutlass", "humming"), ("bf16", "int8", "mxfp4")),
        "gptq": (("int4", "marlin", "humming"), ("int8",)),
    },
    "nemotron": {
        "nvfp4": (("modelopt", "marlin", "cutlass"), ("bf16",)),
        "gptq": (("int4",), ()),
        "fp8-block": (("fp8",), ("bf16",)),
    },
}


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    print("|" + "---|" * len(cells))


def megabytes(cost: Cost) -> str:
    return f"{cost.private_bytes / 1e6:.0f} MB"


@dataclass(frozen=True)
class Bench:
    family: str
    layers: int
    work: Path
    repeats: int

    def source(self, scheme: str) -> Path:
        folder = self.work / f"{self.family}-{scheme}-{self.layers}"
        if not (folder / "config.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
            run([*MAKER, self.family, scheme, folder, "--layers", self.layers], then_sync=True)
        return folder

    @property
    def out(self) -> Path:
        return self.work / "out"

    def write(self, command: Sequence[object], source: Path) -> Cost:
        cache_only([source], self.work)
        try:
            return run(command, then_sync=True)
        finally:
            shutil.rmtree(self.out, ignore_errors=True)
            run(["sync"])

    def converting(self, source: Path, target: str, workers: int = 2) -> list[object]:
        return [*CKPTFIX, "convert", source, self.out, "--to", target, "--workers", workers]

    def verifying(self, scheme: str, workers: int, reference: str = "bf16") -> Cost:
        source, truth = self.source(scheme), self.source(reference)
        cache_only([source, truth], self.work)
        command = [*CKPTFIX, "verify", source, "--reference", truth, "--vllm", "none", "--workers", workers]
        return typical([run(command) for _ in range(self.repeats)])

    def against(self, source: Path, floor: Sequence[object], name: str, jobs: dict[str, Sequence[object]]) -> None:
        """The floor runs before, between and after the jobs, since a disk's speed drifts."""
        floors, costs = [self.write(floor, source)], {job: [] for job in jobs}
        for _ in range(self.repeats):
            for number, (job, command) in enumerate(jobs.items(), start=1):
                costs[job].append(self.write(command, source))
                floors += [self.write(floor, source)] if number % 3 == 0 or number == len(jobs) else []
        times = sorted(cost.seconds for cost in floors)
        row(name, f"{median(times):.1f} s ({times[0]:.1f} to {times[-1]:.1f})", "1.00", "")
        for job, cost in ((job, typical(runs)) for job, runs in costs.items()):
            row(job, f"{cost.seconds:.1f} s", f"{cost.seconds / median(times):.2f}", megabytes(cost))

    def conversions(self) -> None:
        heading("Job", "Time", "Ratio", "Private memory")
        for scheme, (like_a_copy, like_a_write) in CONVERSIONS[self.family].items():
            source = self.source(scheme)
            jobs = {f"{scheme} `--to {target}`": self.converting(source, target) for target in like_a_copy}
            if scheme == "nvfp4":
                jobs["safetensors load, rename, save"] = [*PEER, "load_rename_save", source, self.out]
                jobs["compressed-tensors `convert_checkpoint`"] = [*PEER, "compressed_tensors", source, self.out]
            self.against(
                source, ["cp", "-r", source, self.out], f"**`cp` and `sync`, {size_of(source) / 1e9:.1f} GB**", jobs
            )
            for target in like_a_write:
                size = ckptfix.convert(source, self.out, to=target, dry_run=True).output_bytes
                job = {f"{scheme} `--to {target}`": self.converting(source, target)}
                self.against(
                    source, [*PEER, "write_bytes", size, self.out], f"**write and `sync`, {size / 1e9:.1f} GB**", job
                )

    def verifications(self) -> None:
        peer = [*PEER, "modelopt", self.source("nvfp4"), self.source("bf16")]
        theirs = median(
            json.loads(subprocess.check_output(peer, stderr=subprocess.DEVNULL).splitlines()[-1])
            for _ in range(self.repeats)
        )
        weights = ckptfix.inspect(self.source("nvfp4")).parameters
        heading(
            f"Job, on {weights / 1e9:.1f} B weights",
            "Time",
            "CPU time",
            "Weights per CPU second",
            "Ratio",
            "Private memory",
        )
        row("**ModelOpt's dequantize and a cosine**", "", "", f"{theirs / 1e6:.0f} M", 1, "")
        cases = [("nvfp4", 1, "bf16"), ("nvfp4", 2, "bf16"), ("gptq", 2, "bf16")]
        cases += (
            [("mxfp4", 2, "bf16"), ("nvfp4", 2, "mxfp4")] if self.family == "gpt-oss" else [("fp8-block", 2, "bf16")]
        )
        costs = [self.verifying(*case) for case in cases]
        for (scheme, workers, reference), cost in zip(cases, costs, strict=True):
            rate, job = weights / cost.cpu_seconds, f"`verify` {scheme} against {reference}, `--workers {workers}`"
            row(
                job,
                f"{cost.seconds:.1f} s",
                f"{cost.cpu_seconds:.1f} s",
                f"{rate / 1e6:,.0f} M",
                f"{rate / theirs:.0f}",
                megabytes(cost),
            )
        print(f"\nTwo workers against one: {costs[0].seconds / costs[1].seconds:.2f}x.")


def scaling(family: str, counts: list[int], work: Path) -> None:
    heading(
        "Layers",
        "Size",
        "`cp` and `sync`",
        "`convert`",
        "Private memory",
        "`verify` against the source",
        "Private memory",
    )
    for layers in counts:
        bench = Bench(family, layers, work, 1)
        source = bench.source("nvfp4")
        copy = bench.write(["cp", "-r", source, bench.out], source)
        cache_only([source], work)
        ours = run(bench.converting(source, "auto"), then_sync=True)
        check = run([*CKPTFIX, "verify", bench.out, "--reference", source, "--workers", 2])
        times = (
            f"{copy.seconds:.1f} s",
            f"{ours.seconds:.1f} s",
            megabytes(ours),
            f"{check.seconds:.1f} s",
            megabytes(check),
        )
        row(layers, f"{size_of(source) / 1e9:.1f} GB", *times)
        for folder in (source, bench.out):
            shutil.rmtree(folder)


def warm_up() -> None:
    """Compile the bytecode and the kernels, which happens once for each installation."""
    compileall.compile_dir(Path(ckptfix.__file__).parent, quiet=1)
    example = Path(__file__).parent.parent / "examples" / "gptoss-nvfp4"
    with tempfile.TemporaryDirectory() as scratch:
        for target in ("marlin", "humming", "int8", "mxfp4", "bf16"):
            ckptfix.convert(example, Path(scratch, target), to=target, pad_hidden=2048, reference=example)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("family", choices=CONVERSIONS, nargs="?", default="gpt-oss")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3, help="each figure is the median of so many runs")
    parser.add_argument("--only", choices=("convert", "verify"))
    parser.add_argument(
        "--scaling", type=int, nargs="+", metavar="LAYERS", help="instead, run once at each of these depths"
    )
    parser.add_argument(
        "--work", type=Path, help="keep the checkpoints here for the next run; default: a temporary folder"
    )
    arguments = parser.parse_args()
    warm_up()
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as scratch:
        work = arguments.work or Path(scratch)
        if arguments.scaling:
            return scaling(arguments.family, arguments.scaling, work)
        bench = Bench(arguments.family, arguments.layers, work, arguments.repeats)
        if arguments.only != "convert":
            bench.verifications()
        if arguments.only != "verify":
            bench.conversions()
    return None


if __name__ == "__main__":
    main()
