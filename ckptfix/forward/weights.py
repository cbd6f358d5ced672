"""Bring a model's lazy weights to the device, as float32, and multiply by them."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from ckptfix.context import Item, Result, Team
from ckptfix.formats import definitions
from ckptfix.formats.packed import Packed, decode
from ckptfix.formats.schemes import Dense, Fp8, Integer, Mxfp4, Nvfp4, ScaledFp4
from ckptfix.models.model import Matrix
from ckptfix.storage.arrays import Array, floats

_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F8_E5M2": torch.float8_e5m2}
# Decoding in torch takes several times the memory of its result, so threads read side by side but decode in turn.
_DECODING = threading.Lock()
_BAND_WEIGHTS = 1 << 20
_WEIGHTS_AT_ONCE = 1 << 23


def _sent(values: np.ndarray, device: torch.device) -> torch.Tensor:
    if values.dtype.kind == "u" and values.itemsize > 1:  # torch has few operations on the wider unsigned types.
        values = values.view(f"i{values.itemsize}")
    is_shareable = values.flags.writeable and values.flags.aligned and min(values.strides, default=0) >= 0
    return torch.from_numpy(values if is_shareable else values.copy("K")).to(device)


def tensor(array: Array, device: torch.device) -> torch.Tensor:
    """Read an array onto the device as float32."""
    return _sent(floats(array), device)


def decode_on_device(packed: Packed, device: torch.device) -> torch.Tensor:
    """Send the codes to the device and decode them there, since the values are up to eight times the bytes."""
    scheme = packed.format
    has_definition = scheme == Fp8() or isinstance(scheme, Dense | Integer | Nvfp4 | Mxfp4 | ScaledFp4)
    if not has_definition or packed.column_factors is not None:
        return _sent(decode(packed), device)
    codes = _sent(packed.codes, device)
    if isinstance(scheme, Dense):
        return codes.view(_FLOAT_TYPES[scheme.dtype]).float()
    assert packed.scales is not None
    scales = _sent(packed.scales, device)
    if isinstance(scheme, Fp8):
        return definitions.fp8(codes.view(torch.float8_e4m3fn), scales)
    if not isinstance(scheme, Integer):
        return definitions.fp4(codes, scales)
    zeros = torch.full_like(scales, scheme.midpoint) if packed.zeros is None else _sent(packed.zeros, device).float()
    order = packed.group_of_column
    if order is None:
        order = np.arange(packed.shape[1]) // scheme.group_size
    return definitions.integer(codes, scheme.bits, scales, zeros, _sent(order, device).long())


def _decoded(packed: Packed, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return _sent(decode(packed), device)
    with _DECODING:
        return decode_on_device(packed, device)


def fetch(matrix: Matrix, device: torch.device) -> torch.Tensor:
    """Decode a matrix onto the device as [out, in], in either memory order. Any thread may call this."""
    return _decoded(matrix.load(), device)


def multiply(rows: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    """Return rows x the matrix's transpose, with no bias. Any thread may call this.

    A CPU decodes a band at a time, and uses it while it is still in the cache.
    """
    packed = matrix.load()
    if not rows.is_cpu:
        return rows @ _decoded(packed, rows.device).T
    result = rows.new_zeros(len(rows), matrix.shape[0])
    for outputs, inputs, band in packed.bands(_BAND_WEIGHTS):
        result[:, outputs].addmm_(rows[:, inputs], _decoded(band, rows.device).T)
    return result


def multiply_back(rows: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    """Return rows x the matrix, which takes a gradient from its outputs to its inputs."""
    result = rows.new_zeros(len(rows), matrix.shape[1])
    step = max(1, _WEIGHTS_AT_ONCE // matrix.shape[1])
    for start in range(0, matrix.shape[0], step):
        cut = slice(start, start + step)
        result.addmm_(rows[:, cut], fetch(matrix.rows(cut), rows.device))
    return result


@contextmanager
def differentiating() -> Iterator[None]:
    """Record gradients, and compute them on this thread. torch's one thread for a GPU would wait for itself."""
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        yield


def side_by_side(
    team: Team, function: Callable[[Item], Result], items: Iterable[Item]
) -> Generator[Result, None, None]:
    """Give each item a thread, and torch no more. Its own threads share out a narrow product badly, and then spin."""
    threads = torch.get_num_threads()

    def alone(item: Item) -> Result:
        torch.set_num_threads(1)  # Each thread has a setting of its own.
        return function(item)

    torch.set_num_threads(1)
    try:
        yield from team.stream(alone, items)
    finally:
        torch.set_num_threads(threads)
