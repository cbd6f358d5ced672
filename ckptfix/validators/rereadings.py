"""Read a checkpoint again as if it had a known layout fault, and find the options of `convert` that undo one."""

from collections.abc import Iterator
from dataclasses import dataclass

from ckptfix.findings import Finding
from ckptfix.mappers.reading import Reading, read_model
from ckptfix.models.model import GATE_UP_ORDERS, GateUp, Model
from ckptfix.remedies import Command, Keywords, Remedy, by_converting
from ckptfix.transforms.layout_faults import KINDS, LayoutFault, covering, whole_model_faults
from ckptfix.transforms.padding import restored
from ckptfix.validators.difference import measure
from ckptfix.validators.reference import ReferenceCheck, check_architecture

_SETTLING_ROWS = 32
_GATE_UP_CODES = ("gate-up-swapped", "gate-up-misordered")


@dataclass(frozen=True)
class Rereading:
    """The model as it would be if the checkpoint had a known fault, and that were undone."""

    code: str
    options: Keywords
    fix: Remedy
    model: Model
    matrices: list[str]
    """The stored names of those that it changes."""


def _convert_in_order(reading: Reading, order: GateUp) -> Remedy:
    if not reading.has_recorded_order:
        return by_converting("Run:", source_gate_up=order)
    return Remedy(
        "The checkpoint that this was converted from was misread. To learn its order, run on that one:",
        Command("verify", {"forward": True}, needs_original=True),
    )


def _stored_names(model: Model, fault: LayoutFault) -> list[str]:
    return [model.matrices[name].codes.origin for name in fault.matrices(model)]


def _other_orders(reading: Reading) -> Iterator[Rereading]:
    for order in GATE_UP_ORDERS:
        if order != reading.gate_up:
            is_swap = {order, reading.gate_up} == {"gate-first", "up-first"}
            model = restored(read_model(reading.checkpoint, order).model)
            names = _stored_names(model, LayoutFault(_GATE_UP_CODES[0]))
            code = _GATE_UP_CODES[0 if is_swap else 1]
            fix = _convert_in_order(reading, order)
            yield Rereading(code, {"source_gate_up": order}, fix, model, names)


def rereadings(reading: Reading) -> Iterator[Rereading]:
    """Yield the model under each known layout fault that this checkpoint could have throughout."""
    model = restored(reading.model)
    if model.architecture.family.is_gated:
        yield from _other_orders(reading)
    for fault in whole_model_faults(model):
        options = {"undo": [str(fault)]}
        names = _stored_names(model, fault)
        yield Rereading(fault.code, options, by_converting("Run:", **options), fault.undone(model), names)


def order_that_fits(reading: Reading, reference: Model) -> GateUp | None:
    """Return the order of gate and up under which the first expert matches the reference, if one does."""
    if not (reading.model.architecture.family.is_gated and reading.model.has_data and reference.has_data):
        return None
    for order in sorted(GATE_UP_ORDERS, key=lambda order: order != reading.gate_up):
        model = restored((reading if order == reading.gate_up else read_model(reading.checkpoint, order)).model)
        if check_architecture(model, reference):
            return None
        band = slice(0, _SETTLING_ROWS)
        differences = [
            measure(slot, model.matrices[slot.name].rows(band), reference.matrices[slot.name].rows(band))
            for slot in model.slots("experts")[:2]
            if slot.name in reference.matrices
        ]
        if all(difference.cosine > 0.9 for difference in differences):
            return order
    return None


def with_remedies(result: ReferenceCheck, reading: Reading, reference: Model) -> list[Finding]:
    """Give each layout fault among the findings the command that undoes just the matrices that have it."""
    model = restored(reading.model)
    fixes = {}
    for code in KINDS.keys() & result.causes.values():
        named = {name for name, cause in result.causes.items() if cause == code}
        order = order_that_fits(reading, reference) if code in _GATE_UP_CODES else None
        is_everywhere = all(
            name in result.causes
            for expert_group in model.architecture.expert_groups
            for name in expert_group.matrices(expert_group.roles[-2])
        )
        is_everywhere = is_everywhere and all(
            model.architecture.matrices[name].expert is not None for name in named if name in model.matrices
        )
        if order and order != reading.gate_up and is_everywhere:
            fixes[code] = _convert_in_order(reading, order)
            if not reading.has_recorded_order:
                continue
        faults = covering(model, code, named, set(result.causes))
        if faults and _restores(faults[0], model, reference):
            fixes[code] = by_converting("Run:", undo=list(map(str, faults)))
    return [item.with_remedy(fixes[item.code]) if item.code in fixes else item for item in result.findings]


def _restores(fault: LayoutFault, model: Model, reference: Model) -> bool:
    name = fault.matrices(model)[0]
    band = slice(_SETTLING_ROWS)
    ours = fault.undone(model).matrices[name].rows(band)
    theirs = reference.matrices[name].rows(band)
    return measure(model.architecture.matrices[name], ours, theirs).cosine > 0.9
