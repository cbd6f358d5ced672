"""--to int4: 4-bit codes as they are, in the compressed-tensors layout that stock vLLM serves."""

from ckptfix.formats.schemes import Integer
from ckptfix.storage.checkpoint import Checkpoint
from ckptfix.targets import integers
from ckptfix.targets.conversion import Conversion
from ckptfix.targets.target import Target
from ckptfix.transforms import grouping


def _recipe(conversion: Conversion) -> Checkpoint:
    names = integers.keep_expert_codes(conversion, (4,))
    if any(conversion.model.matrices[name].zeros for name in names):
        if conversion.deployment.expert_ranks > 1 and not conversion.requirements.splits_zero_points:
            conversion.target = "int8"  # That holds the same values with no zero points.
            integers.widen_experts(conversion, names)
        else:
            model = conversion.model.mapped(grouping.with_zero_points, names)
            conversion.apply(model, "zeros", "Gave every expert zero points")
    return integers.write_compressed_tensors(conversion, names)


TARGET = Target(name="int4", recipe=_recipe, suits=lambda formats, family: formats == {Integer})
