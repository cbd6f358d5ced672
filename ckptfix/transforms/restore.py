"""Undo what `convert` did for an engine's sake, so that every output reads as the model it was made from."""

from ckptfix.models.model import Model
from ckptfix.transforms.act_order import in_original_order
from ckptfix.transforms.padding import unpadded


def restored(model: Model) -> Model:
    """Return the model at its original sizes and in its original order."""
    return in_original_order(unpadded(model))
