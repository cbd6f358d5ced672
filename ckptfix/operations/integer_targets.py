"""The targets that hold integers: int4, int8, and marlin from int4."""

from functools import partial
from math import lcm

from ckptfix.formats.quantize import INT8
from ckptfix.formats.schemes import Integer, round_up
from ckptfix.mappers import compressed_tensors
from ckptfix.models.architecture import Slot
from ckptfix.models.matrix import Matrix
from ckptfix.operations import shaping
from ckptfix.operations.draft import Draft, Unsuitable
from ckptfix.operations.fp4_targets import expert_formats, marlin_sizes, write_marlin
from ckptfix.operations.repair import drop_input_scales, repair_kv_cache
from ckptfix.reports import Step
from ckptfix.storage.checkpoint import Checkpoint
from ckptfix.transforms import grouping
from ckptfix.transforms.act_order import sorted_by_group
from ckptfix.transforms.precision import requantized, with_bf16_scales

MARLIN_GROUPS = (128, 64, 32)
_LINEARS_FITTED = "Regrouped or widened linears, exactly, to forms that the kernels take"


def quantized_experts(draft: Draft) -> list[str]:
    """The matrices of every block that has any quantized one."""
    expert_groups = (expert_group.matrices() for expert_group in draft.model.architecture.expert_groups)
    return [
        name for names in expert_groups if not all(draft.model.matrices[n].is_dense for n in names) for name in names
    ]


def keep_expert_codes(draft: Draft, widths: tuple[int, ...]) -> list[str]:
    """Undo act-order where that is exact, and make sure that the experts are integers of these widths."""
    names = quantized_experts(draft)
    schemes = [draft.model.matrices[name].format for name in names]
    if not all(isinstance(scheme, Integer) and scheme.bits in widths for scheme in schemes):
        bits = " or ".join(f"{width}-bit" for width in widths)
        raise Unsuitable(f"it keeps the codes of {bits} integer experts, and these are {expert_formats(draft)}")
    draft.apply(
        sorted_by_group(draft.model), "act-order", "Undid act-order on down_proj, reordering gate and up with it"
    )
    if any(draft.model.matrices[name].group_of_column for name in names):
        raise Unsuitable("the experts' gate or up projections are act-order, which no reordering of the model undoes")
    return names


def widen_experts(draft: Draft, names: list[str]) -> None:
    if not all(grouping.can_widen(draft.model.matrices[name]) for name in names):
        raise Unsuitable("the experts are asymmetric 8-bit, which symmetric int8 cannot hold exactly")
    draft.apply(draft.model.mapped(grouping.widened, names), "widen", "Wrote code minus zero point as symmetric int8")


def possible_groups(draft: Draft, names: list[str], sizes: tuple[int, ...]) -> list[int]:
    matrices = {(m.format, m.shape): m for m in map(draft.model.matrices.__getitem__, names)}.values()
    possible = [size for size in sizes if all(grouping.can_regroup(matrix, size) for matrix in matrices)]
    if not possible:
        wanted = ", ".join(map(str, sizes))
        raise Unsuitable(
            f"its kernels take groups of {wanted}, which cannot be made exactly from {expert_formats(draft)}"
        )
    return possible


def regroup_experts(draft: Draft, names: list[str], size: int) -> None:
    model = draft.model.mapped(partial(grouping.regrouped, size=size), names)
    draft.apply(model, "regroup", f"Repeated the experts' scales, for groups of {size}")


def _choose_group(draft: Draft, names: list[str], sizes: tuple[int, ...], hidden: int) -> int:
    """The largest group, unless 128 would need more padding than 64. Below 64, padding is the safer way."""
    possible, width = possible_groups(draft, names, sizes), shaping.expert_width(draft.model, hidden)
    fitting = [size for size in possible if width % size == 0] or possible[-1:]
    ranks = draft.deployment.expert_ranks
    fits_128 = round_up(draft.model.architecture.sizes.get("intermediate", 0), 64 * ranks) % (128 * ranks) == 0
    return fitting[1] if fitting[0] == 128 and not fits_128 else fitting[0]


def _fit_linear(
    draft: Draft, symmetric: bool, slots: list[Slot], matrices: list[Matrix], share: int
) -> list[Matrix] | None:
    schemes = [matrix.format for matrix in matrices if isinstance(matrix.format, Integer)]
    if len(schemes) < len(matrices) or not all(map(grouping.can_widen, matrices)):
        return None
    # vLLM leaves the zero points of Mamba's last, narrow slice unfilled, and the plugin takes none at all.
    symmetric = symmetric or slots[0].role == "in_proj"
    if len({(s.bits, s.symmetric) for s in schemes}) > 1 or (symmetric and not schemes[0].symmetric):
        matrices = list(map(grouping.widened, matrices))
    narrow = (16,) if not (draft.model.architecture.is_gpt_oss or draft.target == "marlin") else ()
    for size in (*MARLIN_GROUPS, *narrow):
        if share % max(size, 32) == 0 and all(grouping.can_regroup(matrix, size) for matrix in matrices):
            return [grouping.regrouped(matrix, size) for matrix in matrices]
    return None


def _write_stock(draft: Draft, names: list[str]) -> Checkpoint:
    is_gpt_oss = draft.model.architecture.is_gpt_oss
    # With H not a multiple of 128, vLLM falls back on a kernel that leaves out the biases, which Nemotron has none of.
    needs_marlin = is_gpt_oss or draft.deployment.moe_backend == "marlin"
    hidden = shaping.padded_hidden(draft, 128 if needs_marlin and names else 32)
    size = _choose_group(draft, names, MARLIN_GROUPS if is_gpt_oss else (*MARLIN_GROUPS, 16), hidden)
    if names and shaping.expert_width(draft.model, hidden) % size:
        raise Unsuitable(f"the experts' latent size is not a multiple of their group of {size}")
    regroup_experts(draft, names, size)
    # Groups of 16 run on Humming, which unpacks rows 32 codes at a time and asserts on any other length.
    share = 1 if not names else 32 if size == 16 else lcm(64, size)
    quantized_linears = any(
        draft.model.matrices[slot.name].scales for slot in draft.model.slots("shared experts", "mlp")
    )
    sizes = shaping.choose_sizes(draft, hidden, share, 32 if quantized_linears else 1)
    drop_input_scales(draft)
    repair_kv_cache(draft)
    shaping.fit_linears(draft, sizes, partial(_fit_linear, draft, False), _LINEARS_FITTED)
    shaping.pad_to(draft, sizes)
    if all(matrix.is_dense for matrix in draft.model.matrices.values()):
        raise Unsuitable(
            f"it keeps integer codes, and the model has none that it can; the experts are {expert_formats(draft)}"
        )
    if draft.model.dialect != compressed_tensors.DIALECT.name or is_gpt_oss:
        draft.steps.append(Step("layout", "Wrote the codes in the compressed-tensors layout that vLLM loads"))
    return compressed_tensors.write(draft.model)


def to_int4(draft: Draft) -> Checkpoint:
    names = keep_expert_codes(draft, (4,))
    if any(draft.model.matrices[name].zeros for name in names):
        if draft.model.architecture.is_gpt_oss and draft.deployment.expert_ranks > 1:
            draft.target = "int8"  # vLLM cannot slice gpt-oss's zero points.
            widen_experts(draft, names)
        else:
            draft.apply(draft.model.mapped(grouping.with_zero_points, names), "zeros", "Gave every expert zero points")
    return _write_stock(draft, names)


def to_exact_int8(draft: Draft) -> Checkpoint:
    names = keep_expert_codes(draft, (4, 8))
    widen_experts(draft, names)
    return _write_stock(draft, names)


def to_int8(draft: Draft) -> Checkpoint:
    dense = [matrix for matrix in draft.model.served_experts() if matrix.is_dense]
    exact = draft.branch(draft.target)
    try:
        if not dense:
            checkpoint = to_exact_int8(exact)
            draft.model, draft.steps, draft.notes, draft.guesses = exact.model, exact.steps, exact.notes, exact.guesses
            return checkpoint
    except Unsuitable:
        pass
    drop_input_scales(draft)
    served = [slot.name for slot in draft.model.slots("experts") if not slot.is_draft]
    names = list(dict.fromkeys(served + quantized_experts(draft)))
    if any(draft.model.matrices[name].shape[1] % 4 for name in names):
        raise Unsuitable("the experts' sizes are not multiples of 4")
    model = draft.model.mapped_fused(partial(requantized, INT8), names)
    draft.apply(model, "requantize", "Requantized the experts to int8 in groups of 32", "lossy")
    return _write_stock(draft, names)


def to_marlin(draft: Draft) -> Checkpoint:
    names = keep_expert_codes(draft, (4,))
    dense = draft.model.architecture.is_gpt_oss and any(matrix.is_dense for matrix in draft.model.served_experts())
    if dense or any(draft.model.matrices[name].zeros for name in names):
        raise Unsuitable(f"it holds NVFP4 or symmetric int4 experts, and these are {expert_formats(draft)}")
    size = _choose_group(draft, names, MARLIN_GROUPS, shaping.padded_hidden(draft, 64))
    regroup_experts(draft, names, size)
    draft.apply(with_bf16_scales(draft.model, names), "scales", "Rounded the experts' scales to bf16", "rounding")
    sizes = marlin_sizes(draft, size, 32)
    drop_input_scales(draft)
    repair_kv_cache(draft)
    shaping.fit_linears(draft, sizes, partial(_fit_linear, draft, True), _LINEARS_FITTED)
    shaping.pad_to(draft, sizes)
    return write_marlin(draft)
