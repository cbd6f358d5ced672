"""The options of `convert` that would undo a misreading."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ckptfix.findings import Finding
from ckptfix.mappers.reading import Reading, read_model
from ckptfix.models.matrix import GATE_UP_ORDERS
from ckptfix.models.model import Model
from ckptfix.operations.loading import order_that_fits
from ckptfix.transforms.misreadings import KINDS, Misreading, covering, whole_model_misreadings
from ckptfix.transforms.restore import restored
from ckptfix.validators.difference import measure
from ckptfix.validators.reference import ReferenceCheck

_GATE_UP_CODES = ("gate-up-swapped", "gate-up-misordered")


@dataclass(frozen=True)
class Rereading:
    """The model as it would be if the checkpoint had a known fault, and that were undone."""

    code: str
    options: tuple[str, ...]
    model: Model
    matrices: list[str]
    """The stored names of those that it changes."""

    @property
    def fix(self) -> str:
        return _convert_with(self.options)


def _convert_with(options: tuple[str, ...]) -> str:
    return f"Run: ckptfix convert SRC DST {shlex.join(options)}"


def _stored_names(model: Model, misreading: Misreading) -> list[str]:
    return [model.matrices[name].codes.origin for name in misreading.matrices(model)]


def _other_orders(reading: Reading) -> Iterator[Rereading]:
    for order in GATE_UP_ORDERS:
        if order != reading.gate_up:
            is_swap = {order, reading.gate_up} == {"gate-first", "up-first"}
            model = restored(read_model(reading.checkpoint, order).model)
            names = _stored_names(model, Misreading(_GATE_UP_CODES[0]))
            yield Rereading(_GATE_UP_CODES[0 if is_swap else 1], ("--source-gate-up", order), model, names)


def rereadings(reading: Reading) -> Iterator[Rereading]:
    """Every known misreading that this checkpoint could have throughout."""
    model = restored(reading.model)
    if model.architecture.is_gpt_oss:
        yield from _other_orders(reading)
    for misreading in whole_model_misreadings(model):
        yield Rereading(
            misreading.code, ("--undo", str(misreading)), misreading.undone(model), _stored_names(model, misreading)
        )


def with_remedies(result: ReferenceCheck, reading: Reading, reference: Model) -> list[Finding]:
    """The comparison's findings, each misreading with the command that undoes just the matrices that have it."""
    model, fixes = restored(reading.model), {}
    for code in KINDS.keys() & result.causes.values():
        named = {name for name, cause in result.causes.items() if cause == code}
        order = order_that_fits(reading, reference) if code in _GATE_UP_CODES else None
        is_everywhere = all(
            name in result.causes
            for expert_group in model.architecture.expert_groups
            for name in expert_group.matrices("up_proj")
        )
        if order and order != reading.gate_up and is_everywhere:
            fixes[code] = _convert_with(("--source-gate-up", order))
        elif (misreadings := covering(model, code, named, set(result.causes))) and _mends(
            misreadings[0], model, reference
        ):
            fixes[code] = _convert_with(tuple(word for item in misreadings for word in ("--undo", str(item))))
    return [replace(item, fix=fixes.get(item.code, item.fix)) for item in result.findings]


def _mends(misreading: Misreading, model: Model, reference: Model) -> bool:
    name, band = misreading.matrices(model)[0], slice(32)
    ours, theirs = misreading.undone(model).matrices[name].rows(band), reference.matrices[name].rows(band)
    return measure(model.architecture.matrices[name], ours, theirs).cosine > 0.9
