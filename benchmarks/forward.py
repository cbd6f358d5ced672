"""The forward pass over full-size layers and vocabularies, against its own matrix products and a read of its weights.

Each checkpoint is measured in a new process: python -m benchmarks.forward CHECKPOINT REFERENCE DEVICE RESULT
"""

import json
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from benchmarks.bench import Bench
from benchmarks.measure import cache_only, run
from benchmarks.tables import heading, row

Products = Counter[tuple[int, int, int]]
"""How often so many rows were multiplied by a matrix of so many outputs and inputs."""


class Subject(NamedTuple):
    family: str
    reference: str
    depths: tuple[int, ...]
    settings: dict[str, Any]


MODELS = {
    "gpt-oss-20b": Subject("gpt-oss", "bf16", (1, 4), {}),
    "gpt-oss-120b": Subject("gpt-oss", "mxfp4", (1,), {"num_local_experts": 128}),
    "Nemotron 3 Nano": Subject("nemotron", "bf16", (6,), {"hybrid_override_pattern": "ME*ME*"}),
}


def first_layers(source: Path, count: int) -> Path:
    """The same checkpoint cut short, by links: it has one shard for each layer."""
    folder = source.with_name(f"{source.name}-{count}")
    folder.mkdir()
    placed = json.loads((source / "model.safetensors.index.json").read_text())["weight_map"]
    for file in {file for name, file in placed.items() if "layers" not in name or int(name.split(".")[2]) < count}:
        (folder / file).symlink_to(source / file)
    kept = {name: file for name, file in placed.items() if (folder / file).exists()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": kept}))
    config = json.loads((source / "config.json").read_text()) | {"num_hidden_layers": count}
    config |= {key: config[key][:count] for key in ("layer_types", "hybrid_override_pattern") if key in config}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@contextmanager
def noting_products() -> Iterator[Products]:
    """Those with weights. Attention's own products and Mamba's scan are left out, which lowers the floor."""
    import torch

    from ckptfix.forward import experts, filling, weights

    shapes = []

    def multiply(rows: torch.Tensor, matrix: Any) -> torch.Tensor:
        shapes.append((len(rows), *matrix.shape))
        return weights.multiply(rows, matrix)

    def note(module: torch.nn.Module, given: Any, result: Any) -> None:
        if isinstance(module, torch.nn.Linear) and not module.weight.is_meta:  # The head goes through multiply.
            shapes.append((given[0].numel() // module.in_features, *module.weight.shape))

    products: Products = Counter()
    with (
        mock.patch.object(experts, "multiply", multiply),
        mock.patch.object(filling, "multiply", multiply),
        torch.nn.modules.module.register_module_forward_hook(note),
    ):
        yield products
    products.update(shapes)


def replay(products: Products) -> float:
    """Return the seconds that plain float32 torch takes for these, with the weights ready in memory."""
    import torch

    seconds, matrix = 0.0, torch.empty(0)
    for (rows, *shape), count in sorted(products.items(), key=lambda item: item[0][1:]):
        matrix = matrix if list(matrix.shape) == shape else torch.randn(shape)
        inputs, start = torch.randn(rows, shape[1]), time.perf_counter()
        for _ in range(count):
            torch.nn.functional.linear(inputs, matrix)
        seconds += time.perf_counter() - start
    return seconds


def timed(job: Callable[[], object]) -> tuple[float, Products]:
    with noting_products() as products:
        start = time.perf_counter()
        job()
        return time.perf_counter() - start, products


def measure(checkpoint: str, reference: str, device: str) -> dict[str, Any]:
    started = time.perf_counter()
    import torch

    from ckptfix.context import Progress, Team
    from ckptfix.forward import Setting, choose_device
    from ckptfix.forward.comparison import compare
    from ckptfix.forward.outcome import run_alone
    from ckptfix.forward.prompts import choose_prompts
    from ckptfix.forward.runner import Runner, computing
    from ckptfix.live.computing import compute_expected
    from ckptfix.operations.loading import load
    from ckptfix.storage.locating import locate

    model, other = (load(locate(folder)).model for folder in (checkpoint, reference))
    prompts, team = choose_prompts(None, [], model.architecture.number("vocab_size")), Team()
    device = choose_device(device)
    Runner(model, device, team)  # Imports transformers' modules, and starts a GPU.
    start_up, setting = time.perf_counter() - started, Setting(device, team, Progress())

    def against_reference() -> None:
        outcome = compare(model, other, prompts, setting)
        if outcome.first_wrong or outcome.logits is None:
            sys.exit(f"The checkpoint does not pass, so its times mean nothing: {outcome.findings}")

    with computing(team):
        passes = [timed(lambda: run_alone(model, prompts, setting)), timed(against_reference)]
        probe, _ = timed(lambda: compute_expected(model, checkpoint, prompts, device, team, Progress()))
        products = [replay(products) if device == "cpu" else 0 for _, products in passes]
    seconds, on_gpu = (
        [seconds for seconds, _ in passes],
        0 if device == "cpu" else torch.cuda.max_memory_allocated(device),
    )
    return {"start": start_up, "passes": seconds, "products": products, "probe": probe, "on_gpu": on_gpu}


def _cells(device: str, pair: list[Path]) -> Iterator[str]:
    result = pair[0].with_suffix(".json")
    cost = run([sys.executable, "-m", "benchmarks.forward", *pair, device, result])
    found = json.loads(result.read_text())
    yield f"{found['start']:.0f} s"
    for count, (seconds, products) in enumerate(zip(found["passes"], found["products"], strict=True), start=1):
        floor = products + run(["cat", *(file for folder in pair[:count] for file in folder.iterdir())]).seconds
        yield f"{seconds:.1f} s" + (f" / {floor:.1f} s = **{seconds / floor:.1f}**" if products else "")
    yield f"{found['probe']:.1f} s"
    yield " and ".join(f"{peak / 1e9:.1f} GB" for peak in (cost.private_bytes, found["on_gpu"]) if peak)


def tables(bench: Bench) -> None:
    from benchmarks.checkpoints import make_checkpoint

    peak = "Private memory" if bench.device == "cpu" else "Private and GPU memory"
    cells = ("Model", "Layers", "Start-up", "Alone", "With a reference", "`probe --save`", peak)
    heading(f"`verify --forward --device {bench.device}`:", *cells)
    for name, subject in MODELS.items():
        with tempfile.TemporaryDirectory(dir=bench.work) as folder:
            sources = [
                make_checkpoint(subject.family, scheme, Path(folder, scheme), max(subject.depths), **subject.settings)
                for scheme in ("nvfp4", subject.reference)
            ]
            run(["sync"])
            cache_only([], bench.work)
            for depth in subject.depths:
                row(name, depth, *_cells(bench.device, [first_layers(source, depth) for source in sources]))


if __name__ == "__main__":
    Path(sys.argv[4]).write_text(json.dumps(measure(*sys.argv[1:4])))
