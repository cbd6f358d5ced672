"""--to humming: FP4 or integer codes as they are, in the layout of stock vLLM's `humming` method."""

from functools import partial
from math import lcm

from ckptfix.formats.schemes import Format, Integer, Mxfp4, Nvfp4, ScaledFp4
from ckptfix.mappers.dialects import humming
from ckptfix.models.architecture import Slot
from ckptfix.models.model import Matrix, Model
from ckptfix.storage.checkpoint import Checkpoint
from ckptfix.targets import integers, shaping
from ckptfix.targets.conversion import (
    Conversion,
    Formats,
    Target,
    Unsuitable,
    describe_experts,
    require_stacked_experts,
)
from ckptfix.targets.side_scales import drop_side_scales
from ckptfix.transforms import recoding

_FP4_FORMATS = (Nvfp4, Mxfp4, ScaledFp4)
_CODES_IN_A_WORD = 8


def _suits(formats: Formats, model: Model) -> bool:
    return model.architecture.family.stacks_experts and formats in ({Nvfp4}, {ScaledFp4})


def _in_format(scheme: Format, matrix: Matrix) -> Matrix | None:
    """Return the matrix in this format and group size, or None where its codes would have to change."""
    if isinstance(scheme, ScaledFp4) and isinstance(matrix.format, _FP4_FORMATS):
        matrix = recoding.with_folded_scales(matrix)
    elif isinstance(scheme, Integer) and scheme.bits == 8 and recoding.can_widen(matrix):
        matrix = recoding.widened(matrix)
    if matrix.format.name != scheme.name or matrix.zeros or not recoding.can_regroup(matrix, scheme.group_size):
        return None
    return recoding.regrouped(matrix, scheme.group_size)


def _fit_linear(scheme: Format, slots: list[Slot], matrices: list[Matrix], share: int) -> list[Matrix] | None:
    fitted = [form for matrix in matrices if (form := _in_format(scheme, matrix))]
    is_whole = share % lcm(scheme.group_size, _CODES_IN_A_WORD) == 0
    return fitted if len(fitted) == len(matrices) and is_whole else None


def _keep_integers(conversion: Conversion, hidden: int) -> Integer:
    kernel = conversion.requirements.humming
    names = integers.keep_expert_codes(conversion, (4, 8))
    matrices = conversion.model.select(names)
    is_wide = any(matrix.zeros or matrix.format.name == "int8" for matrix in matrices)
    if is_wide:
        integers.widen_experts(conversion, names)  # No key reaches Humming's zero points.
    share = integers.padded_share(conversion, kernel.tile)
    possible = integers.possible_groups(conversion, names, kernel.groups)
    size = next(size for size in possible if hidden % size == share % size == 0)
    integers.regroup_experts(conversion, names, size)
    return Integer(8 if is_wide else 4, size)


def _keep_fp4(conversion: Conversion) -> ScaledFp4:
    scheme = ScaledFp4()
    names = conversion.model.names("experts")
    model = conversion.model.mapped_fused(lambda matrix: _in_format(scheme, matrix) or matrix, names)
    if any(matrix.format != scheme for matrix in model.served_experts()):
        raise Unsuitable(f"it holds FP4 in groups of 16, and the experts are {describe_experts(conversion)}")
    rounds = conversion.model.has_format(Nvfp4)
    conversion.apply(model, "scales", "Folded the scales into bf16 block scales", "rounding" if rounds else "exact")
    return scheme


def _recipe(conversion: Conversion) -> Checkpoint:
    require_stacked_experts(conversion)
    tile = conversion.requirements.humming.tile
    experts = conversion.model.served_experts()
    hidden = shaping.padded_hidden(conversion, tile)
    drop_side_scales(conversion)
    scheme: Format
    if all(isinstance(matrix.format, Integer) for matrix in experts):
        scheme = _keep_integers(conversion, hidden)
    elif all(isinstance(matrix.format, _FP4_FORMATS) for matrix in experts):
        scheme = _keep_fp4(conversion)
    else:
        raise Unsuitable(f"it keeps FP4 or integer codes, and the experts are {describe_experts(conversion)}")
    sizes = shaping.choose_sizes(conversion, hidden, expert_share=lcm(tile, scheme.group_size))
    attention = conversion.model.select(conversion.model.names("attention"))
    rounds = any(isinstance(matrix.format, Nvfp4) for matrix in attention)
    shaping.fit_linears(conversion, sizes, partial(_fit_linear, scheme), "Gave attention the experts' format")
    rounded = recoding.with_bf16_scales(conversion.model, conversion.model.matrices)
    conversion.apply(rounded, "scales", "Rounded the scales to bf16", "rounding")
    shaping.pad_to(conversion, sizes)
    conversion.record("layout", "Wrote the codes in Humming's layout", "rounding" if rounds else "exact")
    return humming.write(conversion.model)


TARGET = Target(name="humming", recipe=_recipe, suits=_suits, rank=2)
