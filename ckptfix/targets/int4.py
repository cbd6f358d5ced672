"""--to int4: 4-bit codes as they are, in the compressed-tensors layout that stock vLLM serves."""

from ckptfix.formats.schemes import Integer
from ckptfix.models.model import Model
from ckptfix.storage.checkpoint import Checkpoint
from ckptfix.targets import integers
from ckptfix.targets.conversion import Conversion, Formats, Target, is_stored_as
from ckptfix.transforms import recoding


def _suits(formats: Formats, model: Model) -> bool:
    return formats == {Integer} and any(matrix.format.name == "int4" for matrix in model.matrices.values())


def _recipe(conversion: Conversion) -> Checkpoint:
    names = integers.keep_expert_codes(conversion, (4,))
    if any(conversion.model.matrices[name].zeros for name in names):
        if conversion.deployment.expert_ranks > 1 and not conversion.requirements.splits_zero_points:
            conversion.target = "int8"  # That holds the same values with no zero points.
            integers.widen_experts(conversion, names)
        else:
            model = conversion.model.mapped(recoding.with_zero_points, names)
            conversion.apply(model, "zeros", "Gave every expert zero points")
    return integers.write_compressed_tensors(conversion, names)


TARGET = Target(
    name="int4",
    recipe=_recipe,
    suits=_suits,
    is_layout_of=lambda model: is_stored_as(model, ("compressed-tensors",), "int4"),
)
