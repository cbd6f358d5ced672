"""Undo act-order on the down projections by sorting each expert's intermediate units by group, and put it back."""

from dataclasses import replace
from functools import partial

import numpy as np

from ckptfix.findings import Refusal, finding
from ckptfix.formats.memory import pack, unpack
from ckptfix.formats.schemes import Integer
from ckptfix.models.model import Matrix, Model
from ckptfix.storage.arrays import Array, Computed
from ckptfix.storage.checkpoint import ORDER_FILE


def _take_columns(bits: int, words: np.ndarray, order: np.ndarray) -> np.ndarray:
    return pack(unpack(words, bits).take(order, axis=1), bits)


def _reorder_expert(model: Model, down_name: str, order: Array, groups: Array | None) -> dict[str, Matrix]:
    """Unit i of the result is unit order[i] of the expert: a row of gate and up, and a column of down."""

    def take_rows(part: Array) -> Array:
        return Computed(part.dtype, part.shape, lambda values, order: values[order], part, order)

    down = model.matrices[down_name]
    prefix = down_name.removesuffix("down_proj")
    assert isinstance(down.format, Integer)
    codes = Computed("I32", down.codes.shape, partial(_take_columns, down.format.bits), down.codes, order)
    inputs = [name for name in (f"{prefix}gate_proj", f"{prefix}up_proj") if name in model.matrices]
    changes = {name: model.matrices[name].map_rows(take_rows) for name in inputs}
    return {**changes, down_name: replace(down, codes=codes, group_of_column=groups)}


def _argsort(values: np.ndarray) -> np.ndarray:
    return np.argsort(values, kind="stable").astype(np.int32)


def sorted_by_group(model: Model) -> Model:
    """Undo act-order on each down projection, by reordering the units of gate and up with it."""
    changes: dict[str, Matrix] = {}
    orders: dict[str, Array] = {}
    for slot in model.slots("experts"):
        matrix = model.matrices[slot.name]
        if slot.role == "down_proj" and matrix.group_of_column:
            orders[slot.name] = Computed("I32", matrix.shape[1:], _argsort, matrix.group_of_column)
            changes |= _reorder_expert(model, slot.name, orders[slot.name], None)
    return replace(model.with_matrices(changes), orders=orders) if orders else model


def _is_order(order: Array, units: int, has_data: bool) -> bool:
    if (order.dtype, order.shape) != ("I32", (units,)):
        return False
    return not has_data or np.array_equal(np.sort(order.read()), np.arange(units))


def in_original_order(model: Model) -> Model:
    """Undo `sorted_by_group`."""
    changes: dict[str, Matrix] = {}
    for name, order in model.orders.items():
        down = model.matrices.get(name)
        if not (down and isinstance(down.format, Integer) and _is_order(order, down.shape[1], model.has_data)):
            raise Refusal(finding("shard-invalid", ORDER_FILE, "The file does not hold an order for each expert."))
        inverse = Computed("I32", order.shape, _argsort, order)
        groups = Computed("I32", order.shape, partial(_group_of, down.format.group_size), inverse)
        changes |= _reorder_expert(model, name, inverse, groups)
    return replace(model.with_matrices(changes), orders={}) if changes else model


def _group_of(size: int, places: np.ndarray) -> np.ndarray:
    return np.asarray(places // np.int32(size))
