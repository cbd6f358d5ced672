"""Lazy arrays: the dtype and shape are known at once, and no byte is read until `read`.

Slicing and transposing cost nothing, and undoing them gives the stored array back, so unchanged bytes get copied.
"""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ckptfix.findings import EnvironmentFailure, finding
from ckptfix.formats.floats import CONTAINERS, from_float32, to_float32
from ckptfix.formats.memory import contiguous, empty_like

Shape = tuple[int, ...]
CUT_SHORT = "A file was cut short, or could no longer be read, while ckptfix was reading it."
# Mapping a file saves a copy, but costs more than reading below this size.
_SMALLEST_MAPPED = 1 << 17
# Large pages of the file cache are mapped whole, at one fault each, only where the mapping covers them.
_LARGE_PAGE = 1 << 21


class Array:
    """A tensor whose dtype and shape are known, and whose values are read on demand."""

    __slots__ = ("dtype", "shape")
    dtype: str
    shape: Shape

    def read(self) -> np.ndarray:
        """The values, in any memory order, and possibly read-only."""
        raise NotImplementedError

    @property
    def inputs(self) -> Sequence[Array]:
        return ()

    @property
    def origin(self) -> str:
        """The name of the stored tensor that this comes from."""
        return self.inputs[0].origin if self.inputs else ""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * CONTAINERS[self.dtype].itemsize

    @property
    def reads_by_row(self) -> bool:
        """Whether reading some rows costs no more than those rows."""
        return False

    @property
    def T(self) -> Array:
        return _view(self, tuple(map(range, self.shape)), transposed=True)

    def __getitem__(self, key: int | slice | tuple[slice, ...]) -> Array:
        if isinstance(key, int):
            return self[key : key + 1].reshaped(self.shape[1:])
        cuts = key if isinstance(key, tuple) else (key,)
        cuts += (slice(None),) * (len(self.shape) - len(cuts))
        kept = tuple(range(size)[cut] for size, cut in zip(self.shape, cuts, strict=True))
        if tuple(map(len, kept)) == self.shape:
            return self
        if kept[0].step == 1 and tuple(map(len, kept[1:])) == self.shape[1:]:
            return self._rows(kept[0].start, kept[0].start + len(kept[0]))
        return self._cut(kept)

    def _rows(self, start: int, stop: int) -> Array:
        return self._cut((range(start, stop), *map(range, self.shape[1:])))

    def _cut(self, kept: tuple[range, ...]) -> Array:
        return View(self, kept, transposed=False)

    def reshaped(self, shape: Shape) -> Array:
        if shape == self.shape:
            return self
        return Computed(self.dtype, shape, lambda values: contiguous(values).reshape(shape), self)

    def sources(self) -> list[Array]:
        """The arrays that this one is only a selection or arrangement of. They are the quickest to scan."""
        return [self]

    def pieces(self, most_bytes: int) -> Iterator[Array]:
        """Arrays whose bytes, end to end, are this one's; each within `most_bytes` where that costs nothing."""
        if self.nbytes <= most_bytes or not self.reads_by_row:
            yield self
            return
        step = max(1, self.shape[0] * most_bytes // self.nbytes)
        for start in range(0, self.shape[0], step):
            yield self[start : start + step]


@dataclass(frozen=True, eq=False)
class Shard:
    """A safetensors file."""

    name: str
    path: Path | None
    """None where only the header was fetched."""

    def read(self, offset: int, size: int) -> np.ndarray:
        if self.path is None:
            raise RuntimeError(f"only the header of {self.name} was fetched")
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            if size < _SMALLEST_MAPPED:
                return np.frombuffer(os.pread(descriptor, size, offset), np.uint8, size)
            lead = offset % _LARGE_PAGE
            mapping = mmap.mmap(descriptor, lead + size, prot=mmap.PROT_READ, offset=offset - lead)
            return np.frombuffer(mapping, np.uint8)[lead:]
        except ValueError as error:  # The file is now shorter than when its header was read.
            raise EnvironmentFailure(finding("source-changed", self.name)) from error
        finally:
            os.close(descriptor)


class Stored(Array):
    """A range of bytes in a shard."""

    __slots__ = ("name", "offset", "shard")

    def __init__(self, name: str, shard: Shard, offset: int, dtype: str, shape: Shape) -> None:
        self.name, self.shard, self.offset, self.dtype, self.shape = name, shard, offset, dtype, shape

    @property
    def origin(self) -> str:
        return self.name

    @property
    def reads_by_row(self) -> bool:
        return True

    def read(self) -> np.ndarray:
        return self.shard.read(self.offset, self.nbytes).view(CONTAINERS[self.dtype]).reshape(self.shape)

    def _rows(self, start: int, stop: int) -> Array:
        offset = self.offset + start * (self.nbytes // self.shape[0])
        return Stored(self.name, self.shard, offset, self.dtype, (stop - start, *self.shape[1:]))

    def reshaped(self, shape: Shape) -> Array:
        return self if shape == self.shape else Stored(self.name, self.shard, self.offset, self.dtype, shape)

    def is_same_as(self, other: Stored) -> bool:
        """Whether both are the same bytes of one file, read in the same way."""
        is_same_place = self.shard is other.shard and self.offset == other.offset
        return is_same_place and self.dtype == other.dtype and self.shape == other.shape

    def follows(self, other: Array) -> bool:
        return isinstance(other, Stored) and other.shard is self.shard and other.offset + other.nbytes == self.offset


class DerivedArray(Array):
    """An array that is made from one other."""

    __slots__ = ("base",)
    base: Array

    @property
    def inputs(self) -> Sequence[Array]:
        return (self.base,)


class Computed(Array):
    """A function of other arrays. With `rowwise`, each row depends on the same row of each input alone."""

    __slots__ = ("function", "inputs", "rowwise")
    inputs: Sequence[Array]

    def __init__(
        self, dtype: str, shape: Shape, function: Callable[..., np.ndarray], *inputs: Array, rowwise: bool = False
    ) -> None:
        self.dtype, self.shape, self.function, self.inputs, self.rowwise = dtype, shape, function, inputs, rowwise

    @property
    def reads_by_row(self) -> bool:
        return self.rowwise and self.inputs[0].reads_by_row

    def read(self) -> np.ndarray:
        values = np.asarray(self.function(*(array.read() for array in self.inputs)))
        if values.shape != self.shape or values.dtype != CONTAINERS[self.dtype]:
            raise RuntimeError(f"{self.origin}: planned {self.dtype} {self.shape}, got {values.dtype} {values.shape}")
        return values

    def _rows(self, start: int, stop: int) -> Array:
        if not self.rowwise:
            return super()._rows(start, stop)
        cut = (array[start:stop] for array in self.inputs)
        return Computed(self.dtype, (stop - start, *self.shape[1:]), self.function, *cut, rowwise=True)


class Joined(Computed):
    """The rows of two arrays in one."""

    __slots__ = ()

    def sources(self) -> list[Array]:
        return [source for array in self.inputs for source in array.sources()]


class View(DerivedArray):
    """Evenly spaced indices along each axis of `base`, and then perhaps a transposition."""

    __slots__ = ("kept", "transposed")

    def __init__(self, base: Array, kept: tuple[range, ...], transposed: bool) -> None:
        self.base, self.kept, self.transposed = base, kept, transposed
        self.dtype = base.dtype
        self.shape = tuple(map(len, kept[::-1] if transposed else kept))

    @property
    def reads_by_row(self) -> bool:
        return isinstance(self.base, Stored) or (self.base.reads_by_row and not self.transposed)

    @property
    def T(self) -> Array:
        return _view(self.base, self.kept, not self.transposed)

    def sources(self) -> list[Array]:
        return self.base.sources()

    def read(self) -> np.ndarray:
        base = self.base
        cuts = [slice(kept.start, kept.stop, kept.step) for kept in self.kept]
        if base.reads_by_row:
            base = base[cuts[0].start : cuts[0].stop]
            cuts[0] = slice(None, None, cuts[0].step)
        values = base.read()[tuple(cuts)]
        return values.T if self.transposed else values

    def _cut(self, kept: tuple[range, ...]) -> Array:
        pairs = zip(self.kept, kept[::-1] if self.transposed else kept, strict=True)
        return _view(self.base, tuple(old[new.start : new.stop : new.step] for old, new in pairs), self.transposed)


def _view(base: Array, kept: tuple[range, ...], transposed: bool) -> Array:
    whole = tuple(map(len, kept)) == base.shape
    return base if whole and not (transposed and len(kept) > 1) else View(base, kept, transposed)


class Padded(DerivedArray):
    """`base`, grown at the end of each axis."""

    __slots__ = ("fill",)

    def __init__(self, base: Array, shape: Shape, fill: int = 0) -> None:
        self.base, self.dtype, self.shape, self.fill = base, base.dtype, shape, fill

    @property
    def reads_by_row(self) -> bool:
        return self.base.reads_by_row

    def read(self) -> np.ndarray:
        inner = self.base.read()
        values = empty_like(inner, self.shape)
        values[tuple(map(slice, inner.shape))] = inner
        for axis, size in enumerate(inner.shape):
            values[(slice(None),) * axis + (slice(size, None),)] = self.fill
        return values

    def _rows(self, start: int, stop: int) -> Array:
        shape = (stop - start, *self.shape[1:])
        if start >= self.base.shape[0]:
            return constant(np.broadcast_to(np.array(self.fill, CONTAINERS[self.dtype]), shape), self.dtype)
        return pad(self.base[start:stop], shape, self.fill)


class Repeated(DerivedArray):
    """Each row of `base` so many times over, up to a number of rows."""

    __slots__ = ("times",)

    def __init__(self, base: Array, times: int, rows: int) -> None:
        self.base, self.times, self.dtype, self.shape = base, times, base.dtype, (rows, *base.shape[1:])

    def sources(self) -> list[Array]:
        return self.base.sources()

    def read(self) -> np.ndarray:
        return self.base.read().repeat(self.times, axis=0)[: self.shape[0]]


class Stacked(Array):
    """Arrays of one shape along a new first axis. Only one of them is in memory while it is written."""

    __slots__ = ("inputs",)
    inputs: Sequence[Array]

    def __init__(self, parts: Sequence[Array]) -> None:
        self.inputs = parts
        self.dtype = parts[0].dtype
        self.shape = (len(parts), *parts[0].shape)

    def __getitem__(self, key: int | slice | tuple[slice, ...]) -> Array:
        return self.inputs[key] if isinstance(key, int) else super().__getitem__(key)

    def read(self) -> np.ndarray:
        return np.stack([part.read() for part in self.inputs])

    def pieces(self, most_bytes: int) -> Iterator[Array]:
        if self.nbytes < _SMALLEST_MAPPED:
            yield self
        else:
            for part in self.inputs:
                yield from part.pieces(most_bytes)


def shared_name(name: str, array: Array) -> str:
    """Return the string that a stored array has for this name already. The names are a third of a model's memory."""
    return array.name if isinstance(array, Stored) and array.name == name else name


def constant(values: np.ndarray, dtype: str) -> Array:
    """Wrap values that are already in memory."""
    return Computed(dtype, values.shape, lambda: values)


def pad(array: Array, shape: Shape, fill: int = 0) -> Array:
    """Grow an array at the end of each axis."""
    if shape == array.shape:
        return array
    return Padded(array.base if isinstance(array, Padded) and array.fill == fill else array, shape, fill)


def stack(parts: Sequence[Array]) -> Array:
    """Stack arrays along a new first axis. Neighbours in one shard stay a plain range of bytes."""
    first = parts[0]
    if any((part.dtype, part.shape) != (first.dtype, first.shape) for part in parts):
        raise RuntimeError(f"{first.origin}: cannot stack arrays of different types")
    pairs = zip(parts[1:], parts, strict=False)
    if isinstance(first, Stored) and all(isinstance(part, Stored) and part.follows(last) for part, last in pairs):
        return first.reshaped((len(parts), *first.shape))
    return Stacked(parts)


def join_rows(first: Array, second: Array, interleave: bool) -> Array:
    """Return the rows of two arrays of one shape, in turn or one block after the other."""
    if whole := _rejoined(first, second, interleave):
        return whole
    shape = (2 * first.shape[0], *first.shape[1:])
    if not interleave:
        for start, pair in enumerate([(first, second), (second, first)]):
            if whole := _rejoined(*pair, interleave=True):
                return Joined(first.dtype, shape, partial(_deinterleaved, start), whole)
    places = (np.s_[0::2], np.s_[1::2]) if interleave else (np.s_[: first.shape[0]], np.s_[first.shape[0] :])

    def join(upper: np.ndarray, lower: np.ndarray) -> np.ndarray:
        values = empty_like(upper, shape)
        values[places[0]], values[places[1]] = upper, lower
        return values

    return Joined(first.dtype, shape, join, first, second)


def _deinterleaved(start: int, values: np.ndarray) -> np.ndarray:
    """Transposing first is far quicker than taking every other item of each column."""
    rows = contiguous(values)
    return np.concatenate([rows[start::2], rows[1 - start :: 2]])


def _rejoined(first: Array, second: Array, interleave: bool) -> Array | None:
    """The array that these two were cut from, with their padding, if joining them only undoes the cut."""
    if interleave and isinstance(first, Padded) and isinstance(second, Padded):
        is_alike = first.base.shape == second.base.shape and first.fill == second.fill
        inner = _rejoined(first.base, second.base, interleave) if is_alike else None
        return Padded(inner, (2 * first.shape[0], *first.shape[1:]), first.fill) if inner else None
    if not (isinstance(first, View) and isinstance(second, View)):
        return None
    axis = len(first.kept) - 1 if first.transposed else 0
    start = first.kept[axis].start
    count = len(first.kept[axis])
    rows = range(start, start + 2 * count)

    def with_rows(kept: range) -> tuple[range, ...]:
        return (*first.kept[:axis], kept, *first.kept[axis + 1 :])

    halves = (rows[0::2], rows[1::2]) if interleave else (rows[:count], rows[count:])
    same_base = first.base is second.base and first.transposed == second.transposed
    if same_base and (first.kept, second.kept) == tuple(map(with_rows, halves)):
        return _view(first.base, with_rows(rows), first.transposed)
    return None


def floats(array: Array) -> np.ndarray:
    """Read an array as float32."""
    return to_float32(array.read(), array.dtype)


def scalar(array: Array) -> float:
    """Read an array of one element."""
    return float(floats(array).reshape(()))


def elementwise(array: Array, dtype: str, function: Callable[[np.ndarray], np.ndarray]) -> Array:
    """Apply a function to the stored elements."""
    return Computed(dtype, array.shape, function, array, rowwise=bool(array.shape))


def with_value(array: Array, value: float) -> Array:
    """Return a float32 scalar that takes the place of `array`, and still reports its name."""
    return Computed("F32", (), lambda _: np.array(value, np.float32), array)


def _cast(source: str, target: str, values: np.ndarray) -> np.ndarray:
    return from_float32(to_float32(values, source), target)


def cast(array: Array, dtype: str) -> Array:
    """Return the array rounded to another dtype."""
    return array if array.dtype == dtype else elementwise(array, dtype, partial(_cast, array.dtype, dtype))


def relabelled(array: Array, dtype: str) -> Array:
    """Return the same bytes under another dtype of the same size."""
    if array.dtype == dtype:
        return array
    if isinstance(array, Stored):
        return Stored(array.name, array.shard, array.offset, dtype, array.shape)
    return elementwise(array, dtype, lambda values: values.view(CONTAINERS[dtype]))
