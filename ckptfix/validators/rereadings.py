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
            code = "gate-up-swapped" if is_swap else "gate-up-misordered"
            model = restored(read_model(reading.checkpoint, order).model)
            names = _stored_names(model, LayoutFault("gate-up-swapped"))
            yield Rereading(code, {"source_gate_up": order}, _convert_in_order(reading, order), model, names)


def rereadings(reading: Reading) -> Iterator[Rereading]:
    """Yield the model under each known layout fault that this checkpoint could have throughout."""
    model = restored(reading.model)
    if model.architecture.family.is_gated and model.architecture.expert_groups:
        yield from _other_orders(reading)
    for fault in whole_model_faults(model):
        options = {"undo": [str(fault)]}
        names = _stored_names(model, fault)
        yield Rereading(fault.code, options, by_converting("Run:", **options), fault.undone(model), names)


def _matches(model: Model, reference: Model, name: str) -> bool:
    """Whether the first rows of this matrix are the reference's."""
    ours, theirs = (side.matrices[name].rows(slice(_SETTLING_ROWS)) for side in (model, reference))
    return measure(model.architecture.matrices[name], ours, theirs).cosine > 0.9


def order_that_fits(reading: Reading, reference: Model) -> GateUp | None:
    """Return the order of gate and up under which the first expert matches the reference, if one does."""
    if not (reading.model.architecture.family.is_gated and reading.model.has_data and reference.has_data):
        return None
    for order in sorted(GATE_UP_ORDERS, key=lambda order: order != reading.gate_up):
        model = restored((reading if order == reading.gate_up else read_model(reading.checkpoint, order)).model)
        if check_architecture(model, reference):
            return None
        if all(_matches(model, reference, name) for name in model.names("experts")[:2] if name in reference.matrices):
            return order
    return None


def with_remedies(result: ReferenceCheck, reading: Reading, reference: Model) -> list[Finding]:
    """Give each layout fault among the findings the command that undoes just the matrices that have it."""
    model = restored(reading.model)
    ups = (name for group in model.architecture.expert_groups for name in group.matrices(group.roles[-2]))
    every_expert_failed = all(name in result.causes for name in ups)
    fixes = {}
    for code in KINDS.keys() & result.causes.values():
        named = {name for name, cause in result.causes.items() if cause == code}
        order = order_that_fits(reading, reference) if code in _GATE_UP_CODES else None
        slots = [model.architecture.matrices[name] for name in named if name in model.matrices]
        is_in_experts_alone = all(slot.expert is not None for slot in slots)
        if order and order != reading.gate_up and every_expert_failed and is_in_experts_alone:
            fixes[code] = _convert_in_order(reading, order)
            if not reading.has_recorded_order:
                continue
        faults = covering(model, code, named, set(result.causes))
        if faults and _matches(faults[0].undone(model), reference, faults[0].matrices(model)[0]):
            fixes[code] = by_converting("Run:", undo=list(map(str, faults)))
    return [item.with_remedy(fixes[item.code]) if item.code in fixes else item for item in result.findings]
