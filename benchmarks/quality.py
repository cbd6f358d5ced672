"""How true the ranking is, how good a recalibration, and what an export of another training step looks like.

    python -m benchmarks.quality ranking|calibration|steps CKPT:REF [CKPT:REF ...]

Each CKPT is a quantization of the trained model REF, as its producer calibrated it.
"""

import argparse
import shutil
import tempfile
import time
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import ckptfix
from benchmarks.tables import heading, row
from ckptfix.context import Context, Progress, Team, working
from ckptfix.forward import Kernels, Setting
from ckptfix.forward.comparison import compare
from ckptfix.forward.divergence import kl_by_token
from ckptfix.forward.prompts import Prompts, prompts_for
from ckptfix.forward.ranking import rank
from ckptfix.forward.runner import computing
from ckptfix.forward.texts import for_evaluation
from ckptfix.models.groups import matching
from ckptfix.models.model import Matrix, Model
from ckptfix.operations.loading import load
from ckptfix.storage.arrays import Computed, cast, scalar, with_value
from ckptfix.storage.locating import locate
from ckptfix.validators.compensation import by_role
from ckptfix.validators.reference import as_donor
from ckptfix.validators.structure import typical_structure


def rank_correlation(first: list[float], second: list[float]) -> float:
    return float(np.corrcoef(np.argsort(np.argsort(first)), np.argsort(np.argsort(second)))[0, 1])


def in_transformers(checkpoint: Path) -> torch.nn.Module:
    with tempfile.TemporaryDirectory() as folder:
        assert ckptfix.convert(checkpoint, Path(folder, "bf16"), to="bf16", vllm="none").ok
        settings = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
        return AutoModelForCausalLM.from_pretrained(Path(folder, "bf16"), **settings).eval()


@torch.no_grad()
def recovered_in_turn(checkpoint: Path, reference: Path, patterns: list[str], prompts: Prompts) -> list[float]:
    """Return the KL that each pattern recovers, in transformers' whole model. Layers before it are not run again."""
    stored = load(locate(checkpoint)).model
    ours, theirs = in_transformers(checkpoint), in_transformers(reference)
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, prompts.ids)), batch_first=True)
    counted = torch.nn.utils.rnn.pad_sequence(torch.tensor(prompts.counted()).split(prompts.lengths), batch_first=True)

    def log_probabilities(model: torch.nn.Module) -> torch.Tensor:
        return model.lm_head(model.base_model(ids, use_cache=False).last_hidden_state[counted]).log_softmax(-1)

    def divergence() -> float:
        return float(
            torch.nn.functional.kl_div(log_probabilities(ours), wanted, log_target=True, reduction="batchmean")
        )

    wanted = log_probabilities(theirs)
    layers, outputs = ours.base_model.layers, []
    hooks = [layer.register_forward_hook(lambda layer, given, output: outputs.append(output)) for layer in layers]
    before = divergence()
    for hook in hooks:
        hook.remove()
    recovered = []
    for pattern in patterns:
        slots = [stored.architecture.matrices[name] for name in matching(stored, pattern)]
        modules = {slot.module.replace("backbone.", "model.") for slot in slots}
        pairs = [
            pair
            for module in modules
            for pair in zip(*(side.get_submodule(module).parameters() for side in (ours, theirs)), strict=True)
        ]
        skipped = layers[: int(slots[0].layer.rpartition(".")[2] or len(layers))]
        for layer, output in zip(skipped, outputs, strict=False):
            layer.forward = lambda *given, output=output, **named: output
        for own, other in pairs:
            own.data, other.data = other.data, own.data
        recovered.append(before - divergence())
        for own, other in pairs:
            own.data, other.data = other.data, own.data
        for layer in skipped:
            del layer.forward
    return recovered


def _opened(checkpoint: Path, reference: Path) -> tuple[Model, Model, Prompts]:
    model, original = (load(locate(place)).model for place in (checkpoint, reference))
    return model, original, prompts_for(model.architecture, None, [locate(reference)], texts=for_evaluation())


def ranking(checkpoint: Path, reference: Path, context: Context) -> None:
    model, original, prompts = _opened(checkpoint, reference)
    setting = Setting("cpu", context.team, Progress())
    with computing(context.team):
        started = time.process_time()
        kl = compare(model, original, prompts, setting).logits.kl
        compared = time.process_time()
        groups = rank(model, original, as_donor(model, original, Team(1), Progress()), prompts, setting)
        cost = (time.process_time() - started) / (compared - started)
    estimated = [group.kl_recovered for group in groups]
    measured = recovered_in_turn(checkpoint, reference, [group.pattern for group in groups], prompts)
    value = [own / group.bytes_added for own, group in zip(measured, groups, strict=True)]
    by_value = rank_correlation(value, [-place for place in range(len(groups))])
    figures = (kl, sum(estimated), sum(measured), rank_correlation(estimated, measured), by_value, cost)
    row(checkpoint.name, len(groups), *(f"{figure:.3g}" for figure in figures))


def without_input_scales(checkpoint: Path, folder: Path) -> Path:
    shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = {name: tensor for shard in checkpoint.glob("*.safetensors") for name, tensor in load_file(shard).items()}
    kept = {name: tensor for name, tensor in tensors.items() if not name.endswith("input_scale")}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return folder


def calibration(checkpoint: Path, reference: Path, context: Context) -> None:
    model, original, prompts = _opened(checkpoint, reference)
    scaled = [name for name, matrix in model.matrices.items() if matrix.input_scale]
    clipped = model.mapped(
        lambda own: replace(own, input_scale=with_value(own.input_scale, scalar(own.input_scale) / 30)), scaled
    )
    with tempfile.TemporaryDirectory() as folder:
        source = without_input_scales(checkpoint, Path(folder, "source"))
        report = ckptfix.convert(source, Path(folder, "new"), recalibrate=True, vllm="none")
        assert report.ok, report.findings
        kernels = Kernels(lambda slot, scheme: True, model.kv_cache == "fp8")
        models = [(own, kernels) for own in (model, clipped, load(locate(report.destination)).model)]
        with computing(context.team):
            kl, ranges = kl_by_token(original, models, prompts, Setting("cpu", context.team, Progress()))
    producers, divided, ours = (float(own.mean()) for own in kl)
    used = max(item.largest / item.allowed for item in ranges)
    row(checkpoint.name, *(f"{figure:.3g}" for figure in (producers, divided, ours, ours / producers, used)))


def updated(reference: Model, names: list[str], rank: int, size: float = 0.03) -> Model:
    """Return the reference after a random update of this rank, and this relative size, in each of these matrices."""

    def after(matrix: Matrix) -> Matrix:
        def add(values: np.ndarray) -> np.ndarray:
            draw = np.random.default_rng(zlib.crc32(values[0].tobytes())).standard_normal
            change = draw((len(values), rank)) @ draw((rank, values.shape[1]))
            return np.float32(values + change * size * np.linalg.norm(values) / np.linalg.norm(change))

        return Matrix.dense(cast(Computed("F32", matrix.shape, add, matrix.decoded()), "BF16"), matrix.bias)

    return reference.mapped(after, names)


def gptq(width: int, decay: float, in_order_of_activations: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Return 512 random rows, and their int4 by GPTQ's method, for inputs whose spectrum falls with this power."""
    draw = torch.Generator().manual_seed(0)
    weights = torch.randn(512, width, generator=draw)
    directions = torch.linalg.qr(torch.randn(width, width, generator=draw))[0]
    inputs = (
        directions * torch.arange(1.0, width + 1) ** (-decay / 2) * torch.randn(width, 1, generator=draw).div(2).exp()
    )
    order = inputs.square().sum(1).argsort(descending=True) if in_order_of_activations else torch.arange(width)
    hessian = inputs[order] @ inputs[order].T
    spread = torch.linalg.cholesky(torch.inverse(hessian + 0.01 * hessian.diag().mean() * torch.eye(width)), upper=True)
    sizes = (weights.view(512, -1, 64).abs().amax(-1) / 7.5).repeat_interleave(64, 1).T[order]
    columns = weights.T[order]
    for column, size in enumerate(sizes):
        error = columns[column] - (columns[column] / size).round().clamp(-8, 7) * size
        columns[column:].addr_(spread[column, column:] / spread[column, column], error, alpha=-1)
    return weights, columns[order.argsort()].T


def steps(checkpoint: Path, reference: Path, context: Context) -> None:
    model, original, _ = _opened(checkpoint, reference)
    donor = as_donor(model, original, context.team, Progress())
    for directions in (0, 4, 16, 64):
        roles = by_role(model, donor)
        found = [
            typical_structure(model, updated(donor, names, directions) if directions else donor, names)
            for names in roles
        ]
        figures = np.array(list(filter(None, found)) or [[0] * 4])[:, [0, 1, 3]]
        ranges = (f"{column.min():.2g} to {column.max():.2g}" for column in figures.T)
        named = sum(structure.is_an_update for structure in found if structure)
        row(checkpoint.name, directions or "None", *ranges, f"{named} of {len(roles)}")


HEADINGS = {
    steps: ("Rank of the update", "Out of order", "Correlation", "Weakening", "Roles named"),
    ranking: ("Groups", "KL", "Estimated sum", "Measured sum", "Correlation of KL", "Of value", "Cost"),
    calibration: ("The producer's", "Divided by 30", "Recalibrated", "Ratio", "Most of a range used"),
}


def main() -> None:
    parts = {part.__name__: part for part in HEADINGS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("pairs", nargs="+", metavar="CKPT:REF")
    options = parser.parse_args()
    part = parts[options.part]
    heading(options.part.capitalize(), "Checkpoint", *HEADINGS[part])
    with working(".", None) as context:
        for pair in options.pairs:
            part(*map(Path, pair.split(":")), context)


if __name__ == "__main__":
    main()
