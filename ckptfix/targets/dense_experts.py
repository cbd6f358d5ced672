"""Experts that calibration never reached, which their producer left dense among quantized ones."""

from functools import partial

from ckptfix.findings import finding
from ckptfix.models.model import Model
from ckptfix.models.slots import ExpertGroup
from ckptfix.targets import shaping
from ckptfix.targets.conversion import Conversion
from ckptfix.transforms.requantizing import can_quantize_like, quantized_like
from ckptfix.validators.experts import count_experts, dense_among_quantized


def partly_dense_groups(model: Model) -> dict[ExpertGroup, list[str]]:
    """Return each layer's experts where only some are quantized, with the names of the dense matrices."""
    return {
        expert_group: names
        for expert_group in model.architecture.expert_groups
        if (names := dense_among_quantized(model, expert_group))
    }


def _quantized(model: Model, expert_group: ExpertGroup, dense: list[str]) -> Model:
    for roles in (expert_group.input_roles, expert_group.roles[-1:]):
        neighbours = (model.matrices[name] for name in (*expert_group.matrices(*roles), *expert_group.matrices()))
        neighbour = next(matrix for matrix in neighbours if not matrix.is_dense)
        names = [name for name in dense if name.endswith(roles)]
        model = model.mapped_fused(partial(quantized_like, neighbour), names)
    return model


def give_each_layer_one_format(conversion: Conversion) -> None:
    """Quantize the dense experts where that is allowed; otherwise dequantize the others of their layers."""
    model, expert_groups = conversion.model, partly_dense_groups(conversion.model)
    quantized = (model.matrices[name] for group in expert_groups for name in group.matrices())
    if not (conversion.options.allow_lossy and all(m.is_dense or can_quantize_like(m) for m in quantized)):
        shaping.dequantize(
            conversion, [name for expert_group in expert_groups for name in expert_group.matrices()], report=False
        )
        return
    for expert_group, names in expert_groups.items():
        model = _quantized(model, expert_group, names)
    dense = [name for names in expert_groups.values() for name in names]
    origins, count = [conversion.model.matrices[name].codes.origin for name in dense], count_experts(dense)
    description = f"Quantized {count} dense expert{'' if count == 1 else 's'} to the format of the others"
    if conversion.apply(model, "experts-unquantized", description, "lossy"):
        fix = "convert quantized them by plain rounding; added_error gives the largest error."
        detail = f"In the source: {count} of the experts are dense among quantized ones."
        conversion.notes.append(finding("experts-unquantized", origins, detail, severity="info", fix=fix))
