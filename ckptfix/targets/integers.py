"""Steps of the targets that hold integers: int4, int8, and humming and marlin from integers."""

from collections.abc import Sequence
from functools import partial
from math import lcm

from ckptfix.formats.schemes import Integer, round_up
from ckptfix.mappers.dialects import compressed_tensors
from ckptfix.models.architecture import Slot
from ckptfix.models.model import Matrix
from ckptfix.storage.checkpoint import Checkpoint
from ckptfix.targets import shaping
from ckptfix.targets.conversion import Conversion, Unsuitable, describe_experts
from ckptfix.targets.side_scales import drop_input_scales, repair_kv_cache
from ckptfix.transforms import recoding
from ckptfix.transforms.act_order import sorted_by_group


def quantized_experts(conversion: Conversion) -> list[str]:
    """Return the expert matrices of every layer that has a quantized one."""
    model = conversion.model
    layers = [expert_group.matrices() for expert_group in model.architecture.expert_groups]
    quantized = [names for names in layers if not all(model.matrices[name].is_dense for name in names)]
    return [name for names in quantized for name in names]


def keep_expert_codes(conversion: Conversion, widths: tuple[int, ...]) -> list[str]:
    """Undo act-order where that is exact, and make sure that the experts are integers of these widths."""
    names = quantized_experts(conversion)
    schemes = [conversion.model.matrices[name].format for name in names]
    if not all(isinstance(scheme, Integer) and scheme.bits in widths for scheme in schemes):
        bits = " or ".join(f"{width}-bit" for width in widths)
        raise Unsuitable(f"it keeps the codes of {bits} integer experts, and these are {describe_experts(conversion)}")
    model = sorted_by_group(conversion.model)
    conversion.apply(model, "act-order", "Undid act-order on down_proj, reordering gate and up with it")
    if any(conversion.model.matrices[name].group_of_column for name in names):
        raise Unsuitable("the experts' gate or up projections are act-order, which no reordering of the model undoes")
    return names


def widen_experts(conversion: Conversion, names: list[str]) -> None:
    """Rewrite the experts as symmetric int8, with the same values."""
    if not all(recoding.can_widen(conversion.model.matrices[name]) for name in names):
        raise Unsuitable("the experts are asymmetric 8-bit, which symmetric int8 cannot hold exactly")
    model = conversion.model.mapped(recoding.widened, names)
    conversion.apply(model, "widen", "Wrote code minus zero point as symmetric int8")


def possible_groups(conversion: Conversion, names: list[str], sizes: Sequence[int]) -> list[int]:
    """Return those of the group sizes that all these matrices can be given exactly."""
    matrices = {(matrix.format, matrix.shape): matrix for matrix in conversion.model.select(names)}.values()
    possible = [size for size in sizes if all(recoding.can_regroup(matrix, size) for matrix in matrices)]
    if not possible:
        wanted = ", ".join(map(str, sizes))
        formats = describe_experts(conversion)
        raise Unsuitable(f"its kernels take groups of {wanted}, which cannot be made exactly from {formats}")
    return possible


def regroup_experts(conversion: Conversion, names: list[str], size: int) -> None:
    """Repeat the experts' scales, for groups of this size."""
    model = conversion.model.mapped(partial(recoding.regrouped, size=size), names)
    conversion.apply(model, "regroup", f"Repeated the experts' scales, for groups of {size}")


def padded_share(conversion: Conversion, tile: int) -> int:
    """Return each rank's share of an expert's intermediate size, once that is padded to whole tiles."""
    ranks = conversion.deployment.expert_ranks
    return round_up(conversion.model.architecture.sizes.get("intermediate", 0), tile * ranks) // ranks


def choose_group(conversion: Conversion, names: list[str], sizes: Sequence[int], hidden: int) -> int:
    """Choose the largest group, unless the widest would need more padding than Marlin's tiles do anyway."""
    tile = conversion.requirements.marlin.tile
    possible = possible_groups(conversion, names, sizes)
    width = shaping.expert_width(conversion.model, hidden)
    fitting = [size for size in possible if width % size == 0] or possible[-1:]
    needs_more_padding = fitting[0] > tile and padded_share(conversion, tile) % fitting[0] != 0
    return fitting[1] if needs_more_padding else fitting[0]


def fit_the_rest(conversion: Conversion, sizes: shaping.Sizes, groups: Sequence[int], takes_zero_points: bool) -> None:
    """Once the experts are settled: drop the input scales, give the linears one of these group sizes, and pad."""
    row = conversion.requirements.integer_row

    def fit(slots: list[Slot], matrices: list[Matrix], share: int) -> list[Matrix] | None:
        schemes = [matrix.format for matrix in matrices if isinstance(matrix.format, Integer)]
        if len(schemes) < len(matrices) or not all(map(recoding.can_widen, matrices)):
            return None
        # vLLM leaves the zero points of Mamba's last, narrow slice unfilled.
        must_be_symmetric = not takes_zero_points or slots[0].role == "in_proj"
        differ = len({(scheme.bits, scheme.symmetric) for scheme in schemes}) > 1
        if differ or (must_be_symmetric and not schemes[0].symmetric):
            matrices = list(map(recoding.widened, matrices))
        for size in groups:
            if share % lcm(size, row) == 0 and all(recoding.can_regroup(matrix, size) for matrix in matrices):
                return [recoding.regrouped(matrix, size) for matrix in matrices]
        return None

    drop_input_scales(conversion)
    repair_kv_cache(conversion)
    shaping.fit_linears(conversion, sizes, fit, "Regrouped or widened linears, exactly, to forms that the kernels take")
    shaping.pad_to(conversion, sizes)


def write_compressed_tensors(conversion: Conversion, names: list[str]) -> Checkpoint:
    """Regroup and pad these integer experts for the stock kernels, and plan the output."""
    needs = conversion.requirements
    groups = tuple(needs.integer_shares)
    hidden = shaping.padded_hidden(conversion, needs.integer_width if names else needs.integer_row)
    size = choose_group(conversion, names, groups, hidden)
    if names and shaping.expert_width(conversion.model, hidden) % size:
        raise Unsuitable(f"the experts' latent size is not a multiple of their group of {size}")
    regroup_experts(conversion, names, size)
    mlps = conversion.model.select(conversion.model.names("shared experts", "mlp"))
    sizes = shaping.choose_sizes(
        conversion,
        hidden,
        expert_share=needs.integer_shares[size] if names else 1,
        linear_share=needs.integer_row if any(matrix.scales for matrix in mlps) else 1,
    )
    fit_the_rest(conversion, sizes, groups, takes_zero_points=True)
    if all(matrix.is_dense for matrix in conversion.model.matrices.values()):
        formats = describe_experts(conversion)
        raise Unsuitable(f"it keeps integer codes, and the model has none that it can; the experts are {formats}")
    if conversion.model.dialect != compressed_tensors.DIALECT.name or conversion.family.stacks_experts:
        conversion.record("layout", "Wrote the codes in the compressed-tensors layout that vLLM loads")
    return compressed_tensors.write(conversion.model)
