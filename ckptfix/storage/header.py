"""The safetensors header: eight bytes of length, then JSON that gives each tensor's dtype, shape and byte range.

Whatever the safetensors library rejects is rejected here too, with the file's name and the cause.
"""

import json
import math
import struct
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NoReturn

from ckptfix.findings import Refusal, finding
from ckptfix.formats.floats import CONTAINERS
from ckptfix.storage import limits
from ckptfix.storage.arrays import Array, Shape, Shard, Stored
from ckptfix.storage.documents import LFS_POINTER, parse_bounded

_METADATA = "__metadata__"
_FIELDS = {"dtype", "shape", "data_offsets"}


def _invalid(shard: Shard, detail: str, *names: str) -> Refusal:
    return Refusal(finding("shard-invalid", (shard.name, *names), f"The file is not valid safetensors: {detail}."))


def _truncated(shard: Shard, size: int, needed: int) -> Refusal:
    return Refusal(finding("shard-truncated", shard.name, f"The shard has {size:,} bytes and needs {needed:,}."))


def _header_length(shard: Shard, size: int, start: bytes) -> int:
    if size == 0:
        raise Refusal(finding("shard-truncated", shard.name, "The shard is empty."))
    if start.startswith(LFS_POINTER):
        raise Refusal(finding("lfs-pointer", shard.name))
    if start.lstrip(b"\xef\xbb\xbf \t\r\n")[:5].lower() in (b"<!doc", b"<html", b"<?xml", b"<head"):
        raise _invalid(shard, "it is an HTML page, as a failed download saves")
    if size < 8:
        raise _truncated(shard, size, 8)
    (length,) = struct.unpack_from("<Q", start)
    if start[8:].lstrip()[:1] not in (b"{", b""):
        raise _invalid(shard, "it does not start with a header")
    limits.enforce(length, limits.HEADER_BYTES, "bytes of header", shard.name)
    if 8 + length > size:
        raise _truncated(shard, size, 8 + length)
    return int(length)


def _not_an_index(text: str) -> NoReturn:
    raise ValueError(f"{text} where a whole number belongs")


def _index(text: str) -> int:
    return int(text) if text[0] != "-" and len(text) < 19 else _not_an_index(text[:20])


@lru_cache(maxsize=256)
def _form(dtype: str, shape: Shape) -> tuple[str, Shape, int]:
    """The dtype, shape and bytes of a tensor as it is read. Hundreds of thousands of tensors share a handful."""
    if not (dtype in CONTAINERS or dtype == "F4"):
        raise ValueError(f"ckptfix does not read the dtype {dtype[:20]}")
    if len(shape) > 16 or math.prod(filter(None, shape)) >= 1 << 56:
        raise ValueError("a tensor's shape or offsets are out of range")
    if dtype == "F4":  # The same bytes that producers call U8, with a shape that counts the codes.
        if not shape or shape[-1] % 2:
            raise ValueError("the rows of an F4 tensor do not end on a byte")
        dtype, shape = "U8", (*shape[:-1], shape[-1] // 2)
    return dtype, shape, math.prod(shape) * CONTAINERS[dtype].itemsize


def _entry(pairs: Any) -> tuple[str, Shape, int, int]:
    """A tensor's dtype, shape, and the start and end of its bytes. Raises ValueError with the cause."""
    fields = dict(pairs) if type(pairs) is tuple and len(pairs) == len(_FIELDS) else {}
    if fields.keys() != _FIELDS:
        raise ValueError("a tensor's entry is not its dtype, shape and offsets")
    shape, offsets = fields["shape"], fields["data_offsets"]
    if not (type(shape) is type(offsets) is list and {*map(type, shape + offsets)} <= {int}):
        raise ValueError("a tensor's shape or offsets are not whole numbers")
    dtype, shape, nbytes = _form(str(fields["dtype"]), tuple(shape))
    if len(offsets) != 2 or offsets[1] >= 1 << 63:
        raise ValueError("a tensor's shape or offsets are out of range")
    if offsets[1] - offsets[0] != nbytes:
        raise ValueError("a tensor's byte range does not fit its shape")
    return dtype, shape, offsets[0], offsets[1]


def _check_metadata(shard: Shard, entries: list[Any]) -> None:
    pairs = entries[0] if entries and entries[0] is not None else ()
    if len(entries) > 1 or not isinstance(pairs, tuple) or not all(isinstance(text, str) for _, text in pairs):
        raise _invalid(shard, "its metadata is not one object of strings")
    _check_text(shard, [text for pair in pairs for text in pair])


def _check_text(shard: Shard, strings: list[str]) -> None:
    try:
        "".join(strings).encode()
    except UnicodeEncodeError as error:
        raise _invalid(shard, "a name in its header is not Unicode") from error


def _check_coverage(shard: Shard, spans: list[tuple[int, int, str]], data_start: int, size: int) -> None:
    end = 0
    # A name listed twice over the same bytes is left for the caller to report.
    for start, stop, name in sorted(dict.fromkeys(spans)):
        if start != end:
            raise _invalid(shard, "its tensors overlap or leave a gap", name)
        end = stop
    if data_start + end > size:
        raise _truncated(shard, size, data_start + end)
    if data_start + end < size:
        raise _invalid(shard, f"{size - data_start - end:,} bytes follow its last tensor")


def _parse(shard: Shard, data: bytes) -> tuple[tuple[str, Any], ...]:
    """Objects stay tuples of pairs, so that a repeated name is seen."""
    # A hook for each number would double the time, and only a minus sign needs one: -0 would pass for 0.
    parse_int: Callable[[str], int] = _index if b"-" in data else int
    hooks = {"parse_float": _not_an_index, "parse_constant": _not_an_index}
    try:
        entries = parse_bounded(data.decode(), shard.name, object_pairs_hook=tuple, parse_int=parse_int, **hooks)
    except ValueError as error:
        raise _invalid(shard, f"its header is not valid JSON ({error})") from error
    if not isinstance(entries, tuple):
        raise _invalid(shard, "its header is not a JSON object")
    return entries


def read_header(shard: Shard, size: int, read: Callable[[int, int], bytes]) -> list[Stored]:
    """List every tensor in a header, repeats included. `read(offset, count)` gives bytes of the file."""
    length = _header_length(shard, size, read(0, min(size, 64)) if size else b"")
    entries = _parse(shard, read(8, length) if length else b"")
    _check_text(shard, [name for name, _ in entries])
    _check_metadata(shard, [entry for name, entry in entries if name == _METADATA])
    tensors = []
    spans = []
    for name, pairs in entries:
        if name != _METADATA:
            try:
                dtype, shape, start, stop = _entry(pairs)
            except ValueError as error:
                raise _invalid(shard, str(error), name) from None
            tensors.append(Stored(name, shard, 8 + length + start, dtype, shape))
            spans.append((start, stop, name))
    _check_coverage(shard, spans, 8 + length, size)
    return tensors


def encode_entries(tensors: Iterable[tuple[str, Array]]) -> bytes:
    """Return the JSON part of a header, for tensors laid end to end."""
    entries = bytearray(f'{{"{_METADATA}":{{"format":"pt"}}'.encode())
    offset = 0
    for name, array in tensors:
        end = offset + array.nbytes
        shape = ",".join(map(str, array.shape))
        entry = f',{json.dumps(name)}:{{"dtype":"{array.dtype}","shape":[{shape}],"data_offsets":[{offset},{end}]}}'
        entries += entry.encode()
        offset = end
    entries += b"}"
    return bytes(entries)


def frame_header(entries: bytes, total_size: int) -> bytes:
    """Return the whole header, padded with spaces so that the data starts at `total_size`."""
    return struct.pack("<Q", total_size - 8) + entries.ljust(total_size - 8)
