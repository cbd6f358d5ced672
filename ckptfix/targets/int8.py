"""--to int8: symmetric int8 for stock vLLM. It is exact from integers, and requantizes anything else."""

from contextlib import suppress
from functools import partial

from ckptfix.formats.quantize import INT8
from ckptfix.formats.schemes import Integer
from ckptfix.storage.checkpoint import Checkpoint
from ckptfix.targets import integers
from ckptfix.targets.conversion import Conversion, Target, Unsuitable, is_stored_as
from ckptfix.targets.side_scales import drop_input_scales
from ckptfix.transforms import requantizing


def _requantized(conversion: Conversion) -> Checkpoint:
    drop_input_scales(conversion)
    served = [slot.name for slot in conversion.model.slots("experts") if not slot.is_mtp]
    names = list(dict.fromkeys(served + integers.quantized_experts(conversion)))
    if any(conversion.model.matrices[name].shape[1] % 4 for name in names):
        raise Unsuitable("the experts' sizes are not multiples of 4")
    model = conversion.model.mapped_fused(partial(requantizing.requantized, INT8), names)
    conversion.apply(model, "requantize", "Requantized the experts to int8 in groups of 32", "lossy")
    return integers.write_compressed_tensors(conversion, names)


def _recipe(conversion: Conversion) -> Checkpoint:
    if not any(matrix.is_dense for matrix in conversion.model.served_experts()):
        with suppress(Unsuitable):
            attempt = conversion.branch(conversion.target)  # A copy, so that a failure leaves no steps behind.
            names = integers.keep_expert_codes(attempt, (4, 8))
            integers.widen_experts(attempt, names)
            checkpoint = integers.write_compressed_tensors(attempt, names)
            vars(conversion).update(vars(attempt))
            return checkpoint
    return _requantized(conversion)


TARGET = Target(
    name="int8",
    recipe=_recipe,
    suits=lambda formats, model: formats == {Integer},
    is_layout_of=lambda model: is_stored_as(model, ("compressed-tensors",), "int8"),
    rank=2,
    keeps_codes=False,
    can_requantize=True,
)
