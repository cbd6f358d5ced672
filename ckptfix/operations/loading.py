"""From a path or Hub id to a model."""

from dataclasses import replace

from ckptfix.findings import Refusal, usage_error
from ckptfix.mappers.reading import Reading, read_model
from ckptfix.models.matrix import GATE_UP_ORDERS, GateUp
from ckptfix.models.model import Model
from ckptfix.storage.checkpoint import open_checkpoint
from ckptfix.storage.sources import Source
from ckptfix.transforms.restore import restored
from ckptfix.validators.difference import measure
from ckptfix.validators.reference import check_architecture

_SETTLING_ROWS = 32


def gate_up_option(value: str | None, option: str) -> GateUp | None:
    for order in (*GATE_UP_ORDERS, None):
        if value == order:
            return order
    raise usage_error(option, f"{option} is {str(value)[:40]!r}; it must be one of {', '.join(GATE_UP_ORDERS)}.")


def load(source: Source, gate_up: GateUp | None = None, *, headers_only: bool = False) -> Reading:
    """With `headers_only`, a Hub repository is not downloaded."""
    return read_model(
        open_checkpoint(source if headers_only else source.download(), headers_only=headers_only), gate_up
    )


def load_reference(source: Source, *, headers_only: bool = False) -> Model:
    try:
        return restored(load(source, headers_only=headers_only).model)
    except Refusal as refusal:
        about = f"In the reference, {source.name}: "
        raise Refusal(*(replace(item, message=about + item.message) for item in refusal.findings)) from refusal


def order_that_fits(reading: Reading, reference: Model) -> GateUp | None:
    """The order of gate and up under which the first expert matches the reference, if one does."""
    if not (reading.model.architecture.is_gpt_oss and reading.model.has_data and reference.has_data):
        return None
    for order in sorted(GATE_UP_ORDERS, key=lambda order: order != reading.gate_up):
        model = restored((reading if order == reading.gate_up else read_model(reading.checkpoint, order)).model)
        if check_architecture(model, reference):
            return None
        band = slice(0, _SETTLING_ROWS)
        differences = [
            measure(slot, model.matrices[slot.name].rows(band), reference.matrices[slot.name].rows(band))
            for slot in model.slots("experts")[:2]
        ]
        if all(difference.cosine > 0.9 for difference in differences):
            return order
    return None
