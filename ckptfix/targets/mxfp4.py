"""--to mxfp4: OpenAI's layout, which stock engines serve. Experts in any other format are requantized."""

from functools import partial
from math import lcm

from ckptfix.formats.schemes import Mxfp4
from ckptfix.mappers.dialects import openai_mxfp4
from ckptfix.models.model import Model
from ckptfix.storage.checkpoint import Checkpoint
from ckptfix.targets import shaping
from ckptfix.targets.conversion import Conversion, Formats, Target, Unsuitable, require_stacked_experts
from ckptfix.targets.side_scales import drop_side_scales
from ckptfix.transforms import requantizing


def _suits(formats: Formats, model: Model) -> bool:
    return model.architecture.family.stacks_experts and formats == {Mxfp4}


def _recipe(conversion: Conversion) -> Checkpoint:
    require_stacked_experts(conversion)
    drop_side_scales(conversion)
    model = conversion.model
    names = [name for name in model.names("experts") if model.matrices[name].format != Mxfp4()]
    if any(model.matrices[name].shape[1] % 2 for name in names):
        raise Unsuitable("the experts' sizes are odd")
    requantized = model.mapped_fused(partial(requantizing.requantized, Mxfp4()), names)
    conversion.apply(requantized, "requantize", "Requantized the experts to MXFP4", "lossy")
    hidden = shaping.padded_hidden(conversion, conversion.requirements.mxfp4_width)
    sizes = shaping.choose_sizes(conversion, hidden, expert_share=1)
    # The engine hands out whole groups and pads each rank by itself, so only the total must be made of them.
    sizes["intermediate"] = lcm(sizes["intermediate"], Mxfp4.group_size)
    shaping.fit_linears(conversion, sizes)
    shaping.pad_to(conversion, sizes)
    return openai_mxfp4.write(conversion.model)


TARGET = Target(name="mxfp4", recipe=_recipe, suits=_suits, keeps_codes=False, can_requantize=True)
