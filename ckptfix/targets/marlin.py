"""--to marlin: NVFP4 or symmetric int4 experts repacked into Marlin's tiles, served through the plugin."""

from ckptfix.findings import finding
from ckptfix.formats.schemes import Integer
from ckptfix.mappers.dialects import plugin_marlin
from ckptfix.storage.checkpoint import Checkpoint
from ckptfix.targets import fp4, integers, shaping
from ckptfix.targets.conversion import Conversion, Target, Unsuitable, describe_experts, require_plain_model
from ckptfix.transforms import recoding
from ckptfix.transforms.repairs import for_marlin

_ACCEPTS = "NVFP4 or symmetric int4"


def _prepare_nvfp4(conversion: Conversion) -> None:
    fp4.prepare_for_plugin(conversion, _ACCEPTS)
    model, flushed = for_marlin(conversion.model, conversion.context.team)
    conversion.apply(model, "rescale", "Moved a power of two from the global scales into the block scales")
    if flushed.blocks:
        fix = "To keep them, leave out --to."
        fault = finding("scale-flushed", flushed.blocks, f"{flushed.describe()}.", severity="warning", fix=fix)
        conversion.record("scale-flushed", flushed.describe(), "lossy")
        conversion.notes.append(fault)
        conversion.guesses.append(fault)


def _prepare_int4(conversion: Conversion) -> None:
    require_plain_model(conversion)
    names = integers.keep_expert_codes(conversion, (4,))
    needs = conversion.requirements
    model = conversion.model
    has_dense_layers = conversion.family.stacks_experts and any(matrix.is_dense for matrix in model.served_experts())
    if has_dense_layers or any(model.matrices[name].zeros for name in names):
        raise Unsuitable(f"it holds {_ACCEPTS} experts, and these are {describe_experts(conversion)}")
    hidden = shaping.padded_hidden(conversion, needs.marlin.tile)
    size = integers.choose_group(conversion, names, needs.marlin.groups, hidden)
    integers.regroup_experts(conversion, names, size)
    rounded = recoding.with_bf16_scales(conversion.model, names)
    conversion.apply(rounded, "scales", "Rounded the experts' scales to bf16", "rounding")
    sizes = shaping.marlin_sizes(conversion, size, linear_share=needs.integer_row)
    integers.fit_the_rest(conversion, sizes, needs.marlin.groups, takes_zero_points=False)


def _recipe(conversion: Conversion) -> Checkpoint:
    if any(isinstance(matrix.format, Integer) for matrix in conversion.model.served_experts()):
        _prepare_int4(conversion)
    else:
        _prepare_nvfp4(conversion)
    rounded = recoding.with_bf16_biases(conversion.model, conversion.model.names("experts"))
    conversion.apply(rounded, "biases", "Rounded the experts' biases to bf16", "rounding")
    conversion.record("layout", "Repacked the experts into Marlin's tiles")
    return plugin_marlin.write(conversion.model, conversion.deployment.expert_ranks)


TARGET = Target(name="marlin", recipe=_recipe, suits=lambda formats, model: formats == {Integer}, rank=3)
