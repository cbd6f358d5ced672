"""--to nvfp4: ModelOpt's NVFP4 under the keys that the plugin loads. For other families it is --to modelopt."""

from ckptfix.formats.schemes import Nvfp4
from ckptfix.mappers.dialects import plugin_nvfp4
from ckptfix.models.model import GATE_UP_ORDERS, Model
from ckptfix.storage.checkpoint import Checkpoint
from ckptfix.targets import fp4, modelopt
from ckptfix.targets.conversion import Conversion, Formats, Target, is_stored_as


def _suits(formats: Formats, model: Model) -> bool:
    return model.architecture.family.stacks_experts and formats == {Nvfp4}


def _recipe(conversion: Conversion) -> Checkpoint:
    if not conversion.family.stacks_experts:
        return modelopt.recipe(conversion)
    fp4.prepare_for_plugin(conversion)
    order = conversion.options.gate_up or "interleaved"
    description = f"Named the experts' keys as vLLM does, with a scale for each expert, and gate and up {order}"
    conversion.record("layout", description)
    return plugin_nvfp4.write(conversion.model, order, conversion.deployment.expert_ranks)


TARGET = Target(
    name="nvfp4",
    recipe=_recipe,
    suits=_suits,
    is_layout_of=lambda model: is_stored_as(model, ("modelopt", "compressed-tensors"), "nvfp4"),
    gate_up=GATE_UP_ORDERS,
)
