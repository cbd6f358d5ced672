"""--to bf16: every weight dequantized. Any engine that knows the family serves it, as does transformers."""

from dataclasses import replace

from ckptfix.formats.schemes import Dense
from ckptfix.mappers.renaming import as_transformers_saves
from ckptfix.mappers.writing import assemble
from ckptfix.storage.checkpoint import Checkpoint
from ckptfix.targets import shaping
from ckptfix.targets.conversion import Conversion, Target, Unsuitable
from ckptfix.targets.side_scales import drop_side_scales
from ckptfix.transforms import recoding


def _recipe(conversion: Conversion) -> Checkpoint:
    drop_side_scales(conversion)
    narrow = [name for name, matrix in conversion.model.matrices.items() if matrix.format == Dense("F8_E5M2")]
    conversion.apply(recoding.dequantized(conversion.model, narrow), "cast", "Widened E5M2 weights to bf16")
    shaping.dequantize(conversion, conversion.model.matrices, report=False)
    cast = recoding.with_bf16_tensors(conversion.model)
    conversion.apply(cast, "cast", "Rounded float16 and float32 tensors to bf16", "rounding")
    if not conversion.family.is_inferred:
        hidden = shaping.padded_hidden(conversion, 1)
        shaping.pad_to(conversion, shaping.choose_sizes(conversion, hidden, expert_share=1))
    elif conversion.options.pad_hidden or conversion.options.pad_intermediate:
        raise Unsuitable(f"ckptfix does not know which of {conversion.family.title}'s axes can be padded")
    return assemble(replace(conversion.model, architecture=as_transformers_saves(conversion.model.architecture)))


TARGET = Target(
    name="bf16", recipe=_recipe, suits=lambda formats, model: True, rank=9, keeps_codes=False, needs_profile=False
)
