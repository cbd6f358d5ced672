"""What a recipe checks of its source, and says of one that it cannot take."""

from ckptfix.models import known_families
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
