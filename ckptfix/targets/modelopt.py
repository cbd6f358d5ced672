"""--to modelopt: NVFP4 and FP8 in ModelOpt's own layout, repaired and padded, for a stock engine."""

from ckptfix.findings import finding
from ckptfix.formats.schemes import Dense, Fp8, Mxfp8, Nvfp4
from ckptfix.mappers.dialects import modelopt
from ckptfix.models.model import PLUGIN_DIALECTS, Model
from ckptfix.storage.checkpoint import Checkpoint
from ckptfix.targets import fp4, shaping
from ckptfix.targets.conversion import Conversion, Formats, Target, Unsuitable, describe_experts


def _suits(formats: Formats, model: Model) -> bool:
    if model.architecture.family.stacks_experts:  # Engines load this layout only around dense ones.
        return formats == {Dense} and model.dialect in ("modelopt", *PLUGIN_DIALECTS) and model.has_format(Nvfp4, Fp8)
    if not formats or not formats <= {Nvfp4, Fp8, Mxfp8}:
        return False
    return Nvfp4 in formats or model.dialect == "modelopt"


def _require_its_formats(conversion: Conversion) -> None:
    model = conversion.model
    holds_experts = all(
        isinstance(matrix.format, Dense | Nvfp4 | Fp8 | Mxfp8) and not matrix.decoded_from
        for matrix in model.served_experts()
    )
    if not (holds_experts and model.has_format(Nvfp4, Fp8, Mxfp8)):
        raise Unsuitable(f"it holds NVFP4 or FP8 weights, and the experts are {describe_experts(conversion)}")


def _share(conversion: Conversion, least: int, *kinds: str) -> int:
    """NVFP4 is regrouped to fit any share. FP8's blocks and MXFP8's groups must stay whole."""
    model = conversion.model
    names = [name for name in model.names(*kinds) if isinstance(model.matrices[name].format, Fp8 | Mxfp8)]
    return max(least, shaping.whole_groups(model, names, least))


def recipe(conversion: Conversion) -> Checkpoint:
    """Plan the output. Where the engine cannot load it and none was named, it is written for other engines."""
    fp4.cast_mxfp4(conversion)
    _require_its_formats(conversion)
    needs = conversion.requirements
    experts = conversion.model.served_experts()
    are_dense = all(matrix.is_dense for matrix in experts)
    if not (are_dense or needs.loads_modelopt_experts) and not conversion.deployment.engine_was_given:
        conversion.deployment = conversion.deployment.without_engine()
        conversion.notes.append(finding("not-for-vllm", "quant_method"))
    has_nvfp4 = any(isinstance(matrix.format, Nvfp4) for matrix in experts)
    hidden = shaping.padded_hidden(conversion, needs.nvfp4_width if has_nvfp4 else needs.nvfp4_group)
    share = 1 if are_dense else _share(conversion, needs.modelopt_share, "experts")
    linear_share = _share(conversion, needs.nvfp4_group, "shared experts", "mlp")
    sizes = shaping.choose_sizes(conversion, hidden, expert_share=share, linear_share=linear_share)
    fp4.keep_formats(conversion, sizes, for_plugin=False)
    shaping.require_quantized(conversion)
    return modelopt.write(conversion.model)


TARGET = Target(name="modelopt", recipe=recipe, suits=_suits, is_layout_of=lambda model: model.dialect == "modelopt")
