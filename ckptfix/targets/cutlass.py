"""--to cutlass: NVFP4 with its scales swizzled for FlashInfer CUTLASS, served through the plugin."""

from ckptfix.mappers.dialects import plugin_cutlass
from ckptfix.storage.checkpoint import Checkpoint
from ckptfix.targets import fp4
from ckptfix.targets.conversion import Conversion, Target


def _recipe(conversion: Conversion) -> Checkpoint:
    fp4.prepare_for_plugin(conversion)
    reordered = "Put up before gate, and swizzled" if conversion.family.is_gated else "Swizzled"
    conversion.record("layout", f"{reordered} the experts' block scales for CUTLASS")
    return plugin_cutlass.write(conversion.model, conversion.deployment.expert_ranks)


TARGET = Target(name="cutlass", recipe=_recipe, gate_up=("up-first",))
