"""Mamba's in_proj, stored as five linear layers so that each can have a format and scales of its own."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ckptfix.mappers.reader import Reader
from ckptfix.models.architecture import Size, Slot
from ckptfix.models.model import Matrix
from ckptfix.storage.arrays import Array, Computed, cast

_SLICES = ("z_proj", "x_proj", "B_proj", "C_proj", "dt_proj")


def slice_slot(slot: Slot, name: str, rows: int) -> Slot:
    """Return the slot of one of in_proj's slices."""
    return slot._replace(name=name, sizes=(Size(rows), slot.sizes[1]))


def _names(slot: Slot) -> list[str]:
    return [slot.name.removesuffix(slot.role) + name for name in _SLICES]


def is_sliced(reader: Reader, slot: Slot) -> bool:
    """Whether the checkpoint has slices in place of this matrix."""
    if slot.role != "in_proj" or reader.architecture.family.is_inferred or f"{slot.name}.weight" in reader:
        return False
    return any(f"{name}.weight" in reader for name in _names(slot))


def _concatenated(parts: Sequence[Array]) -> Array:
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return Computed("F32", shape, lambda *values: np.concatenate(values), *parts)


def read_sliced(reader: Reader, slot: Slot, read_matrix: Callable[[Reader, Slot], Matrix]) -> Matrix:
    """Read the slices, and return them decoded, as one matrix."""
    settings = reader.architecture.for_layer(slot.layer)
    heads = settings.number("mamba_num_heads")
    inner = heads * settings.number("mamba_head_dim")
    state = (slot.shape[0] - heads - 2 * inner) // 2
    rows = dict(zip(_names(slot), (inner, inner, state, state, heads), strict=True))
    slices = {name: read_matrix(reader, slice_slot(slot, name, count)) for name, count in rows.items()}

    biases = [cast(part.bias, "F32") for part in slices.values() if part.bias]
    values = _concatenated([part.decoded() for part in slices.values()])
    joined = replace(Matrix.dense(values, _concatenated(biases) if biases else None), slices=slices)
    if not (quantized := [part for part in slices.values() if not part.is_dense]):
        return joined
    coarsest = max(quantized, key=lambda part: part.format.codes_per_word)
    formats = tuple(dict.fromkeys(part.format.name for part in quantized))
    joined = replace(joined, earlier_formats=formats, decoded_from=coarsest.format)
    if not (rounding := [part for part in quantized if part.input_scale]):
        return joined

    # The slices share their inputs, so the scale that stands for all is the one that clips them first.
    ratios = np.array([part.largest_input_code / rounding[0].largest_input_code for part in rounding], np.float32)
    scales = filter(None, (part.input_scale for part in rounding))
    least = Computed("F32", (), lambda *values: np.asarray(np.min(ratios * values)), *scales)
    return replace(joined, input_scale=least, input_format=rounding[0].activations)
