"""The statistics behind `verify --reference`: the worst sound value, and the mildest faulty one.

    python -m benchmarks.limits CKPT:REF [CKPT:REF ...]

Each CKPT is a sound quantization of the trained model REF. Faults are planted in memory, in a seeded sample of its
matrices and in those whose errors are largest.
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

import ckptfix
from ckptfix.context import Progress, Team
from ckptfix.formats.floats import is_column_major
from ckptfix.formats.layouts import swizzle
from ckptfix.formats.schemes import Integer, Nvfp4
from ckptfix.forward import Kernels, Setting
from ckptfix.forward.allowance import allowed_kl
from ckptfix.forward.comparison import compare
from ckptfix.forward.outcome import run_alone
from ckptfix.forward.prompts import choose_prompts
from ckptfix.forward.ranges import summarized
from ckptfix.forward.runner import computing
from ckptfix.models.model import Matrix, Model, scaled
from ckptfix.operations.loading import load
from ckptfix.storage.arrays import constant, scalar, with_value
from ckptfix.storage.locating import locate
from ckptfix.validators import compensation
from ckptfix.validators.compensation import share_out_of_order
from ckptfix.validators.difference import Difference, Packing, Tolerance, measure, sums_of
from ckptfix.validators.lines import Lines
from ckptfix.validators.magnitudes import typical_weight
from ckptfix.validators.reference import measure_against
from ckptfix.validators.rereadings import rereadings
from ckptfix.validators.side_scales import typical_output

Figures = Iterator[tuple[str, str, float]]
"""A statistic, what it was measured on, and its value."""
_SAMPLE, _HARDEST, _KILOBYTE = 24, 6, 1024


def overwritten(matrix: Matrix, by_column: bool, random: np.random.Generator) -> Matrix:
    """With a kilobyte of noise in its codes, were they stored in this order."""
    codes = matrix.codes.read()
    stored = np.array(codes.T if by_column else codes, order="C")
    start = random.integers(stored.nbytes - _KILOBYTE)
    stored.reshape(-1).view(np.uint8)[start : start + _KILOBYTE] = random.integers(256, size=_KILOBYTE)
    return replace(matrix, codes=constant(stored.T if by_column else stored, matrix.codes.dtype))


def shifted_or_swizzled(matrix: Matrix) -> Matrix:
    """Integers with their zero points one too high, or NVFP4 with its scales swizzled."""
    scheme, scales = matrix.format, matrix.scales.read()
    if isinstance(scheme, Integer):
        zeros = matrix.zeros.read() if matrix.zeros else np.full(scales.shape, scheme.midpoint, np.uint8)
        return replace(matrix, zeros=constant(zeros + np.uint8(1), "U8"))
    return replace(matrix, scales=constant(swizzle(scales).ravel()[: scales.size].reshape(scales.shape), "F8_E4M3"))


def line_figures(ours: Matrix, theirs: Matrix, is_compensated: bool) -> dict[str, float]:
    sums, packing = sums_of(ours, theirs), Packing.of(ours, theirs)
    rows, columns = Lines.rows(sums), Lines.columns(sums)
    if not is_compensated:
        worst = max(rows.errors(packing.row_window).max(), columns.errors(packing.column_window).max())
        return {"plain: worst line's error": float(worst)}
    every_column = np.arange(ours.shape[1])
    theirs = scaled(theirs, columns=(~columns.are_zeroed()).astype(np.float32))
    wrong, unrelated = compensation.damage_shares(ours, theirs, every_column, packing.columns_in_a_word)
    lost = Lines.rows(sums_of(ours, theirs)).slopes_lost(packing.row_window)
    return {"row's lost slope": lost.max(), "wrong in a run": wrong.max(), "unrelated in a run": unrelated.max()}


def matrix_figures(item: Difference, ours: Matrix, theirs: Matrix, random: np.random.Generator) -> Figures:
    tolerance = Tolerance(compensated=[item.slot.name] if item.is_compensated else [])
    for name, value in line_figures(ours, theirs, item.is_compensated).items():
        yield name, "sound", value
    if ours.format.name != "fp8":  # Random bytes there are NaN, which needs no reference.
        by_column = is_column_major(ours.codes.read())
        for name, value in line_figures(overwritten(ours, by_column, random), theirs, item.is_compensated).items():
            is_meant = name.startswith("plain") or by_column == name.endswith("run")
            yield from [(name, "a kilobyte overwritten", value)] if is_meant else []
    too_large = scaled(ours, rows=np.full(ours.shape[0], 1.1, np.float32))
    yield (
        "median row's slope, off from 1",
        "a scale times 1.1",
        measure(item.slot, too_large, theirs, tolerance).slope - 1,
    )
    shuffled = replace(ours, codes=constant(ours.codes.read()[::-1], ours.codes.dtype))
    yield "error", "rows of codes in another order", measure(item.slot, shuffled, theirs, tolerance).judged_error
    if isinstance(ours.format, Integer | Nvfp4):
        error = measure(item.slot, shifted_or_swizzled(ours), theirs, tolerance).relative_error
        yield "error that gets a second look", "zero points off by one, or scales swizzled", error


def weight_figures(model: Model, original: Model, team: Team) -> Figures:
    differences, smoothing = measure_against(model, original, team, Progress())
    items = [item for item in differences if item.is_matrix and model.matrices[item.slot.name].was_quantized]
    for item in items:
        ours, theirs = model.matrices[item.slot.name], smoothing.reference.matrices[item.slot.name]
        method = "compensated" if item.is_compensated else "plain"
        yield f"error: {method} {ours.format.name}", "sound", item.judged_error
        yield "median row's slope, off from 1", "sound", abs(item.slope - 1)
        yield "share out of order", method, share_out_of_order(ours, theirs)
        window = Packing.of(ours, theirs).column_window
        spreads = {"sound": theirs}
        if any(item.slot.name in readers for readers in smoothing.readers.values()):
            spreads["its norm not smoothed"] = original.matrices[item.slot.name]
        for case, other in spreads.items():
            in_most, in_all = Lines.columns(sums_of(ours, other)).spread_beyond_rounding(window)
            yield from (("spread of factors, most columns", case, in_most), ("spread of factors, all", case, in_all))
    random = np.random.default_rng(0)
    hardest = sorted(items, key=lambda item: -item.relative_error)[:_HARDEST]
    for item in [*hardest, *(items[index] for index in random.choice(len(items), _SAMPLE))]:
        name = item.slot.name
        yield from matrix_figures(item, model.matrices[name], smoothing.reference.matrices[name], random)


def magnitude_figures(model: Model) -> Figures:
    """Each matrix against the median of its role."""
    by_role: dict[tuple[str, str], list[float]] = defaultdict(list)
    for slot in model.slots():
        if not model.matrices[slot.name].is_dense:
            by_role[slot.kind, slot.role].append(typical_weight(model.matrices[slot.name]))
    for sizes in by_role.values():
        yield from (("typical weight over its role's", "sound", size / np.median(sizes)) for size in sizes)


def with_small_scales(model: Model) -> Model:
    """With every input scale divided by 10, and every KV scale by 1,000."""

    def divided(matrix: Matrix) -> Matrix:
        scale = matrix.input_scale
        return replace(matrix, input_scale=scale and with_value(scale, scalar(scale) / 10))

    kv_scales = {name: with_value(scale, scalar(scale) / 1000) for name, scale in model.kv_scales.items()}
    return replace(model.mapped(divided), kv_scales=kv_scales)


def forward_figures(checkpoint: str, reference: str, team: Team) -> Figures:
    summary = ckptfix.verify(checkpoint, reference=reference, forward=True, vllm="0.35", gpu="b200").forward
    yield "perplexity over the reference's", "sound", summary.perplexity / summary.reference_perplexity
    yield from (("inputs' clipping error", "sound", item.clipping_error) for item in summary.input_ranges)
    yield from (("keys' and values' error", "sound", item.error) for item in summary.kv_ranges)
    for layer in summary.layers:
        kind = "attention" if layer.kind == "attention" else "other parts"
        yield from (
            (f"adds: {kind}", "sound", layer.added_error),
            (f"adds: {kind}, over its limit", "sound", layer.added_error / layer.limit),
        )
    source = locate(checkpoint)
    reading, original = load(source), load(locate(reference)).model
    vocabulary = reading.model.architecture.number("vocab_size")
    prompts, setting = choose_prompts(None, [source], vocabulary), Setting("cpu", team, Progress())
    with computing(team):
        sound = run_alone(replace(reading.model, kv_cache="fp8"), prompts, setting)
        misread = [compare(item.model, original, prompts, setting) for item in rereadings(reading)]
        kernels = Kernels(lambda slot, scheme: True, fp8_cache="kv_cache" in summary.quantized)
        served = replace(setting, kernels=kernels if "activations" in summary.quantized else None)
        allowed = allowed_kl(reading.model, original, prompts, served)
        clipped = run_alone(with_small_scales(reading.model), prompts, setting)
    yield "KL over what the formats allow", "sound", summary.logits.kl / allowed
    yield from (("KL over what the formats allow", "misread", outcome.logits.kl / allowed) for outcome in misread)
    for outcome in misread:
        worst = max(layer.added_error / layer.limit for layer in outcome.layers)
        yield "adds: the worst part, over its limit", "misread", worst
    for is_cache, name, divisor in ((False, "inputs' clipping", "10"), (True, "keys' and values'", "1,000")):
        errors = [summarized(item) for item in clipped.ranges if item.is_cache == is_cache]
        if errors and (reading.model.kv_scales or not is_cache):
            worst = max(item.error if is_cache else item.clipping_error for item in errors)
            yield f"{name} error", f"scales divided by {divisor}", worst
    for item in sound.ranges:
        if item.is_cache:
            room = item.largest / typical_output(reading.model, item.slot.name)
            yield from (("KV scale's room", "sound", room), ("KV scale's room", "divided by 1,000", room / 1000))
    for case, losses in [("sound", sound.losses), *(("misread", outcome.losses) for outcome in misread)]:
        yield "perplexity", case, losses.perplexity()
        yield (
            "best text's perplexity, as a power of the vocabulary",
            case,
            math.log(losses.lowest_perplexity(), vocabulary),
        )
    for outcome in misread:
        yield "perplexity over the sound one's", "misread", outcome.losses.perplexity() / sound.losses.perplexity()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pairs", nargs="+", metavar="CKPT:REF")
    parser.add_argument("--no-forward", action="store_true")
    arguments, team = parser.parse_args(), Team()
    values: dict[tuple[str, str], list[float]] = defaultdict(list)
    for checkpoint, reference in (pair.split(":") for pair in arguments.pairs):
        figures = [*weight_figures(load(locate(checkpoint)).model, load(locate(reference)).model, team)]
        figures += magnitude_figures(load(locate(checkpoint)).model)
        figures += [] if arguments.no_forward else forward_figures(checkpoint, reference, team)
        for statistic, case, value in figures:
            values[statistic, case].append(value)
    print("| Statistic | Case | Count | Least | Largest |\n|---|---|---|---|---|")
    for (statistic, case), found in sorted(values.items()):
        print(f"| {statistic} | {case} | {len(found)} | {min(found):.3g} | {max(found):.3g} |")


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        main()
