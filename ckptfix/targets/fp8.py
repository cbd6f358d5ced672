"""--to fp8: FP8 and MXFP8 codes as they are, in the compressed-tensors layout that stock vLLM serves."""

from dataclasses import replace

from ckptfix.formats.schemes import Fp8, Mxfp8
from ckptfix.mappers.dialects import compressed_tensors
from ckptfix.models.architecture import Slot
from ckptfix.models.model import Matrix, Model
from ckptfix.storage.checkpoint import Checkpoint
from ckptfix.targets import shaping
from ckptfix.targets.conversion import Conversion, Formats, Target, Unsuitable, describe_experts, is_stored_as
from ckptfix.targets.side_scales import repair_side_scales


def _suits(formats: Formats, model: Model) -> bool:
    has_stacked_codes = model.architecture.family.stacks_experts and not model.served_experts()[0].is_dense
    return bool(formats) and formats <= {Fp8, Mxfp8} and not has_stacked_codes


def _are_alike(matrices: list[Matrix]) -> bool:
    forms = {(matrix.format, matrix.activations, matrix.input_scale is None) for matrix in matrices}
    return len(forms) == 1 and isinstance(matrices[0].format, Fp8 | Mxfp8)


def _fit_linear(slots: list[Slot], matrices: list[Matrix], share: int) -> list[Matrix] | None:
    return matrices if _are_alike(matrices) else None


def _with_dynamic_inputs(conversion: Conversion, names: list[str]) -> None:
    """The engine has no FP8 experts with unquantized inputs, nor any by channel with static ones."""
    model = conversion.model
    static = [name for name in names if model.matrices[name].format != Fp8() and model.matrices[name].input_scale]
    weight_only = [name for name in names if model.matrices[name].activations is None]
    if weight_only and not (conversion.options.allow_lossy or conversion.options.to == TARGET.name):
        raise Unsuitable("the experts are weight-only, and it would round their inputs to FP8")
    changed = static + weight_only
    dynamic = model.mapped(lambda matrix: replace(matrix, input_scale=None, input_format=matrix.format.name), changed)
    conversion.apply(dynamic, "activations", "Labelled the experts' inputs dynamic FP8, as the engine's kernels need")


def _keep_experts(conversion: Conversion) -> list[str]:
    """Return the expert matrices that stay quantized."""
    kept = []
    for group in conversion.model.architecture.expert_groups:
        matrices = conversion.model.select(group.matrices())
        if _are_alike(matrices) and not conversion.family.stacks_experts:
            kept += group.matrices()
        elif group.name.startswith("mtp."):
            shaping.dequantize(conversion, group.matrices())
        elif not all(matrix.is_dense and not matrix.decoded_from for matrix in matrices):
            formats = describe_experts(conversion)
            raise Unsuitable(f"it keeps the codes of FP8 experts that are not stacked, and these are {formats}")
    return kept


def _recipe(conversion: Conversion) -> Checkpoint:
    if not conversion.model.has_format(Fp8, Mxfp8):
        raise Unsuitable(f"it keeps FP8 codes, and the model has none; the experts are {describe_experts(conversion)}")
    repair_side_scales(conversion)
    experts = _keep_experts(conversion)
    _with_dynamic_inputs(conversion, experts)

    model, needs = conversion.model, conversion.requirements
    sizes = shaping.choose_sizes(
        conversion,
        shaping.padded_hidden(conversion, 1),
        expert_share=shaping.whole_groups(model, experts, needs.modelopt_share),
        linear_share=shaping.whole_groups(model, model.names("shared experts", "mlp"), needs.nvfp4_group),
    )
    shaping.fit_linears(conversion, sizes, _fit_linear)
    shaping.pad_to(conversion, sizes)
    shaping.require_quantized(conversion)
    if conversion.model.dialect != compressed_tensors.DIALECT.name:
        conversion.record("layout", "Wrote the codes in the compressed-tensors layout that vLLM loads")
    return compressed_tensors.write(conversion.model)


TARGET = Target(
    name="fp8",
    recipe=_recipe,
    suits=_suits,
    is_layout_of=lambda model: is_stored_as(model, ("compressed-tensors", "fp8", "modelopt"), "fp8", "mxfp8"),
    rank=2,
)
