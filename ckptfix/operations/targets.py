"""Every target, as a recipe that turns a draft into a planned checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import lcm

from ckptfix.formats.schemes import Format, Integer, Mxfp4, Nvfp4, ScaledFp4, round_up
from ckptfix.mappers import humming, openai_mxfp4
from ckptfix.mappers.writing import assemble
from ckptfix.models.architecture import Slot
from ckptfix.models.matrix import GATE_UP_ORDERS, GateUp, Matrix
from ckptfix.operations import fp4_targets, integer_targets, shaping
from ckptfix.operations.dense_experts import give_each_layer_one_format
from ckptfix.operations.draft import Draft, Unsuitable
from ckptfix.operations.repair import drop_side_scales
from ckptfix.reports import Step
from ckptfix.storage.checkpoint import Checkpoint
from ckptfix.transforms import grouping, precision

RECIPE_REVISION = 2
"""Raise this when the same source and options could give other bytes, so that older outputs are checked again."""
_FP4_FORMATS = (Nvfp4, Mxfp4, ScaledFp4)


def _to_bf16(draft: Draft) -> Checkpoint:
    drop_side_scales(draft)
    shaping.dequantize(draft, draft.model.matrices, report=False)
    draft.apply(
        precision.with_bf16_tensors(draft.model), "cast", "Rounded float16 and float32 tensors to bf16", "rounding"
    )
    shaping.pad_to(draft, shaping.choose_sizes(draft, shaping.padded_hidden(draft, 1), 1))
    return assemble(draft.model)


def _require_gpt_oss(draft: Draft) -> None:
    if not draft.model.architecture.is_gpt_oss:
        raise Unsuitable("it is a layout for gpt-oss")


def _to_mxfp4(draft: Draft) -> Checkpoint:
    _require_gpt_oss(draft)
    drop_side_scales(draft)
    model = draft.model
    names = [slot.name for slot in model.slots("experts") if model.matrices[slot.name].format != Mxfp4()]
    if any(model.matrices[name].shape[1] % 2 for name in names):
        raise Unsuitable("the experts' sizes are odd")
    requantized = model.mapped_fused(partial(precision.requantized, Mxfp4()), names)
    draft.apply(requantized, "requantize", "Requantized the experts to MXFP4", "lossy")
    # vLLM hands out whole blocks of 32 and pads each rank by itself.
    sizes = shaping.choose_sizes(draft, shaping.padded_hidden(draft, Mxfp4.group_size), 1)
    ranks = draft.deployment.tp * draft.deployment.dp
    sizes["intermediate"] = round_up(sizes["intermediate"], lcm(32, ranks, draft.options.pad_intermediate or 1))
    shaping.fit_linears(draft, sizes)
    shaping.pad_to(draft, sizes)
    return openai_mxfp4.write(draft.model)


def _humming_form(scheme: Format, matrix: Matrix) -> Matrix | None:
    if isinstance(scheme, ScaledFp4) and isinstance(matrix.format, _FP4_FORMATS):
        matrix = precision.with_folded_scales(matrix)
    elif isinstance(scheme, Integer) and scheme.bits == 8 and grouping.can_widen(matrix):
        matrix = grouping.widened(matrix)
    if matrix.format.name != scheme.name or matrix.zeros or not grouping.can_regroup(matrix, scheme.group_size):
        return None
    return grouping.regrouped(matrix, scheme.group_size)


def _fit_humming_linear(scheme: Format, slots: list[Slot], matrices: list[Matrix], share: int) -> list[Matrix] | None:
    fitted = [form for matrix in matrices if (form := _humming_form(scheme, matrix))]
    return fitted if len(fitted) == len(matrices) and share % lcm(scheme.group_size, 8) == 0 else None


def _humming_integers(draft: Draft, hidden: int) -> Integer:
    names = integer_targets.keep_expert_codes(draft, (4, 8))
    matrices = [draft.model.matrices[name] for name in names]
    if wide := any(matrix.zeros or matrix.format.name == "int8" for matrix in matrices):
        integer_targets.widen_experts(draft, names)  # No key reaches Humming's zero points.
    possible, ranks = integer_targets.possible_groups(draft, names, (128, 64, 32, 16)), draft.deployment.expert_ranks
    share = round_up(draft.model.architecture.sizes["intermediate"], 32 * ranks) // ranks
    size = next(size for size in possible if hidden % size == share % size == 0)
    integer_targets.regroup_experts(draft, names, size)
    return Integer(8 if wide else 4, size)


def _to_humming(draft: Draft) -> Checkpoint:
    _require_gpt_oss(draft)
    experts, hidden = draft.model.served_experts(), shaping.padded_hidden(draft, 32)
    drop_side_scales(draft)
    scheme: Format = ScaledFp4()
    if all(isinstance(matrix.format, Integer) for matrix in experts):
        scheme = _humming_integers(draft, hidden)
    elif all(isinstance(matrix.format, _FP4_FORMATS) for matrix in experts):
        names = [slot.name for slot in draft.model.slots("experts")]
        model = draft.model.mapped_fused(lambda matrix: _humming_form(scheme, matrix) or matrix, names)
        if any(matrix.format != scheme for matrix in model.served_experts()):
            raise Unsuitable(f"it holds FP4 in groups of 16, and the experts are {fp4_targets.expert_formats(draft)}")
        rounds = any(isinstance(matrix.format, Nvfp4) for matrix in draft.model.matrices.values())
        draft.apply(model, "scales", "Folded the scales into bf16 block scales", "rounding" if rounds else "exact")
    else:
        raise Unsuitable(f"it keeps FP4 or integer codes, and the experts are {fp4_targets.expert_formats(draft)}")
    sizes = shaping.choose_sizes(draft, hidden, lcm(32, scheme.group_size))
    rounds = any(isinstance(draft.model.matrices[slot.name].format, Nvfp4) for slot in draft.model.slots("attention"))
    shaping.fit_linears(draft, sizes, partial(_fit_humming_linear, scheme), "Gave attention the experts' format")
    draft.apply(
        precision.with_bf16_scales(draft.model, draft.model.matrices),
        "scales",
        "Rounded the scales to bf16",
        "rounding",
    )
    shaping.pad_to(draft, sizes)
    draft.steps.append(Step("layout", "Wrote the codes in Humming's layout", "rounding" if rounds else "exact"))
    return humming.write(draft.model)


def _to_marlin(draft: Draft) -> Checkpoint:
    integers = any(isinstance(matrix.format, Integer) for matrix in draft.model.served_experts())
    return (integer_targets if integers else fp4_targets).to_marlin(draft)


@dataclass(frozen=True)
class Target:
    recipe: Callable[[Draft], Checkpoint]
    gate_up: tuple[GateUp, ...] = ("interleaved",)
    """The orders that it can be written in."""
    keeps_codes: bool = True
    """False where it can give the experts a new format, whatever they had."""


TARGETS = {
    "nvfp4": Target(fp4_targets.to_nvfp4, GATE_UP_ORDERS),
    "marlin": Target(_to_marlin),
    "cutlass": Target(fp4_targets.to_cutlass, ("up-first",)),
    "humming": Target(_to_humming),
    "modelopt": Target(fp4_targets.to_modelopt),
    "int4": Target(integer_targets.to_int4),
    "int8": Target(integer_targets.to_int8, keeps_codes=False),
    "mxfp4": Target(_to_mxfp4, keeps_codes=False),
    "bf16": Target(_to_bf16, keeps_codes=False),
}


def run_recipe(draft: Draft) -> Checkpoint:
    target, order = TARGETS[draft.target], draft.options.gate_up
    if draft.model.architecture.is_gpt_oss and order and order not in target.gate_up:
        raise Unsuitable(f"its gate and up are always {target.gate_up[0]}; only nvfp4 follows --gate-up {order}")
    if target.keeps_codes:
        give_each_layer_one_format(draft)
    return target.recipe(draft)
