"""Check that a model and its reference hold the same tensors, in the same shapes."""

from collections.abc import Iterator
from dataclasses import replace

from ckptfix.findings import Finding, finding
from ckptfix.models.model import Model
from ckptfix.models.slots import Slot
from ckptfix.storage.arrays import Shape

_MOST_DIFFERING = 0.25
"""Where a larger share of the names is on one side only, it is another model and not one that has lost tensors."""


def _shapes(side: Model, other: Model) -> dict[str, Shape]:
    """By name, less what one side may lack as a whole: MTP layers, towers, or an output head that is tied."""
    has_towers = any(slot.kind == "tower" for slot in other.architecture.matrices.values())
    is_tied = any(model.config.get("tie_word_embeddings", True) for model in (side, other))

    def counts(slot: Slot) -> bool:
        if slot.kind == "lm_head" and slot.name not in other.matrices:
            return not is_tied
        return not slot.is_mtp and (slot.kind != "tower" or has_towers)

    slots = {**side.architecture.tensors, **side.architecture.matrices}
    return {name: slot.shape for name, slot in slots.items() if counts(slot)}


def _comes_from_headers(model: Model, slot: Slot) -> bool:
    return model.architecture.family.is_inferred or slot.kind == "tower"


def check_architecture(model: Model, reference: Model) -> Finding | None:
    """Report a reference that is another model. A few tensors that no config accounts for may be on one side only."""
    ours, theirs = _shapes(model, reference), _shapes(reference, model)
    differing = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    slots = {name: slot for side in (model, reference) for name, slot in _slots(side).items()}
    are_few = len(differing) <= _MOST_DIFFERING * len(theirs)
    if are_few and all(
        (name in ours) != (name in theirs) and _comes_from_headers(model, slots[name]) for name in differing
    ):
        return None
    first = differing[0]
    here, there = (list(side[first]) if first in side else "absent" for side in (ours, theirs))
    return finding(
        "reference-mismatch", differing, f"The reference is another model: {first} is {here} here, {there} there."
    )


def _slots(model: Model) -> dict[str, Slot]:
    return {**model.architecture.tensors, **model.architecture.matrices}


def _stored_name(model: Model, name: str) -> str:
    return (model.tensors[name] if name in model.tensors else model.matrices[name].codes).origin


def missing_beside(model: Model, reference: Model) -> Iterator[Finding]:
    """Report the tensors that only one side has, in a model whose config does not list its tensors."""
    ours, theirs = _shapes(model, reference), _shapes(reference, model)
    lost = [name for name in theirs if name not in ours]
    # Buffers that follow from the config are saved by some releases of transformers and not by others.
    names = [_stored_name(reference, name) for name in lost if not name.endswith(("inv_freq", "position_ids"))]
    biases = (
        matrix.bias for name, matrix in reference.matrices.items() if name in ours and not model.matrices[name].bias
    )
    if names := names + [bias.origin for bias in biases if bias]:
        yield finding("tensor-missing", names, "The reference has these tensors, and the checkpoint does not.")
    if extra := [_stored_name(model, name) for name in ours if name not in theirs and not name.endswith("inv_freq")]:
        fix = "Check that the reference is the model that this one was made from."
        yield finding("tensor-unexpected", extra, "The reference has no such tensors.", severity="warning", fix=fix)


def with_tied_head(model: Model, reference: Model) -> Model:
    """Give the reference its embedding as an output head, where it ties the two and the model stores both."""
    heads = [slot for slot in model.slots("lm_head") if slot.name not in reference.matrices]
    tied = {
        head.name: reference.matrices[embedding.name]
        for head in heads
        for embedding in reference.slots("embedding")[:1]
        if embedding.shape == head.shape
    }
    return replace(reference, matrices={**reference.matrices, **tied}) if tied else reference
