"""What a recipe checks of its source, and says of one that it cannot take."""

from ckptfix.models import known_families
from ckptfix.models.matrix import Matrix
from ckptfix.models.model import Model
from ckptfix.targets.conversion import Conversion, Unsuitable


def describe_experts(conversion: Conversion) -> str:
    """Name the formats that the routed experts are stored in."""
    formats = dict.fromkeys(matrix.stored_format.describe() for matrix in conversion.model.served_experts())
    return ", ".join(formats) or "absent"


def require_stacked_experts(conversion: Conversion) -> None:
    """Raise Unsuitable for a family that stores each expert by itself."""
    if not conversion.family.stacks_experts:
        titles = " and ".join(family.title for family in known_families() if family.stacks_experts)
        raise Unsuitable(f"it is a layout for {titles}")


def require_plain_model(conversion: Conversion) -> None:
    """Raise Unsuitable for a model that the plugin does not load: a wrapped one, or one whose layers differ in size."""
    architecture = conversion.model.architecture
    if architecture.wrapper or architecture.layer_settings:
        raise Unsuitable("the plugin loads neither multimodal models nor layers with sizes of their own")


def quantized_matrices(model: Model) -> list[Matrix]:
    """Return the matrices that are not dense."""
    return [matrix for matrix in model.matrices.values() if not matrix.is_dense]


def is_stored_as(model: Model, dialects: tuple[str, ...], *formats: str) -> bool:
    """Whether the model is in one of these dialects, and some of its matrices have one of these formats."""
    return model.dialect in dialects and any(matrix.format.name in formats for matrix in model.matrices.values())
