"""--to bf16: every weight dequantized. Any engine that knows the family serves it, as does transformers."""

from ckptfix.mappers.writing import assemble
from ckptfix.storage.checkpoint import Checkpoint
from ckptfix.targets import shaping
from ckptfix.targets.conversion import Conversion
from ckptfix.targets.side_scales import drop_side_scales
from ckptfix.targets.target import Target
from ckptfix.transforms import precision


def _recipe(conversion: Conversion) -> Checkpoint:
    drop_side_scales(conversion)
    shaping.dequantize(conversion, conversion.model.matrices, report=False)
    cast = precision.with_bf16_tensors(conversion.model)
    conversion.apply(cast, "cast", "Rounded float16 and float32 tensors to bf16", "rounding")
    shaping.pad_to(conversion, shaping.choose_sizes(conversion, shaping.padded_hidden(conversion, 1), expert_share=1))
    return assemble(conversion.model)


TARGET = Target(
    name="bf16", recipe=_recipe, suits=lambda formats, family: True, rank=9, keeps_codes=False, needs_profile=False
)
