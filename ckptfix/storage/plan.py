"""Every output file, with each tensor's name, shape and offset, fixed before any weight is read."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from ckptfix.context import Team
from ckptfix.findings import Refusal
from ckptfix.formats.floats import CONTAINERS
from ckptfix.formats.schemes import round_up
from ckptfix.storage import limits
from ckptfix.storage.arrays import Array, Computed, Shard, Stored, constant
from ckptfix.storage.checkpoint import CONFIG_FILES, INDEX, ORDER_FILE, Checkpoint, odd_encoding
from ckptfix.storage.documents import encode_document, parse_document, require_few_values
from ckptfix.storage.header import encode_entries, frame_header
from ckptfix.storage.sources import Source

PIECE_BYTES = 1 << 24
BLOCK_BYTES = 4096
# Keeps a header far below the size that safetensors accepts, however large the shards may be.
_MOST_TENSORS_IN_A_SHARD = 50_000


@dataclass(frozen=True)
class PlannedFile:
    """A file whose size and contents are fixed, and not yet written."""

    name: str
    size: int
    parts: tuple[Array, ...]
    """Their bytes, end to end, are the file."""
    original: Path | None = None
    """A file of the source with the very same bytes, where the output may link to that."""
    sources: tuple[Path, ...] = ()
    """The files that it is made from. Whoever may not read one of them may not read it."""

    @classmethod
    def of(cls, name: str, *parts: Array | bytes) -> PlannedFile:
        arrays = tuple(constant(np.frombuffer(p, np.uint8), "U8") if isinstance(p, bytes) else p for p in parts)
        return cls(name, sum(array.nbytes for array in arrays), arrays)

    def pieces(self) -> Iterator[tuple[int, Array]]:
        """Offsets and arrays small enough to hold in memory."""
        offset = 0
        for part in self.parts:
            for piece in _aligned_pieces(part) if isinstance(part, Stored) else part.pieces(PIECE_BYTES):
                yield offset, piece
                offset += piece.nbytes


def _made_again(size: int, encode: Callable[[], bytes]) -> Array:
    """Bytes that are quick to make and large to keep: a large model's headers and index are 90 MB."""
    return Computed("U8", (size,), lambda: np.frombuffer(encode(), np.uint8))


def _aligned_pieces(run: Stored) -> Iterator[Array]:
    """Cut a byte range on block boundaries, since only whole blocks can be reflinked."""
    start, end = run.offset, run.offset + run.nbytes
    first = round_up(start, BLOCK_BYTES)
    last = end - end % BLOCK_BYTES
    inner = [*range(first, last, PIECE_BYTES), last] if run.nbytes > 16 * BLOCK_BYTES else []
    cuts = sorted({start, *inner, end})
    for left, right in pairwise(cuts):
        yield Stored(run.name, run.shard, left, "U8", (right - left,))


def _merge_runs(arrays: list[Array]) -> list[Array]:
    """Neighbours that are also neighbours in the source become one byte range."""
    merged: list[Array] = []
    for array in arrays:
        last = merged[-1] if merged else None
        if isinstance(array, Stored) and isinstance(last, Stored) and array.follows(last):
            merged[-1] = Stored(last.name, last.shard, last.offset, "U8", (last.nbytes + array.nbytes,))
        else:
            merged.append(array)
    return merged


def _header_size(entries: bytes, parts: list[Array]) -> int:
    """Padded so that the longest unchanged run keeps its place within a block, and so can be reflinked."""
    size = round_up(8 + len(entries), 8)
    offset = 0
    longest = PIECE_BYTES // 16
    shift = 0
    for part in parts:
        if isinstance(part, Stored) and part.nbytes > longest and (part.offset - offset) % 8 == 0:
            longest, shift = part.nbytes, (part.offset - offset - size) % BLOCK_BYTES
        offset += part.nbytes
    return size + shift


def _source_order(array: Array) -> tuple[str, int]:
    while array.inputs:
        array = array.inputs[0]
    return (array.shard.name, array.offset) if isinstance(array, Stored) else ("", 0)


def _plan_shard(file: str, names: Iterable[str], tensors: Mapping[str, Array]) -> PlannedFile:
    # Wider types first keep every tensor aligned to its own type, with no gaps.
    in_order = sorted(names, key=lambda name: -CONTAINERS[tensors[name].dtype].itemsize)

    def entries() -> bytes:
        return encode_entries((name, tensors[name]) for name in in_order)

    parts = _merge_runs([tensors[name] for name in in_order])
    size = _header_size(entries(), parts)
    return PlannedFile.of(file, _made_again(size, lambda: frame_header(entries(), size)), *parts)


def _in_source_order(names: Iterable[str], tensors: Mapping[str, Array]) -> Iterator[str]:
    by_shard = defaultdict(list)
    for name in names:
        by_shard[_source_order(tensors[name])[0]].append(name)
    for shard in sorted(by_shard):
        yield from sorted(by_shard[shard], key=lambda name: _source_order(tensors[name]))


def _split_into_shards(names: list[str], tensors: Mapping[str, Array], most_bytes: int) -> list[list[str]]:
    shards: list[list[str]] = []
    size = 0
    last_origin = ""
    # Only one run of bytes in a file can be lined up for reflinking, so a mere copy keeps the source's shards apart.
    is_copy = all(isinstance(tensors[name], Stored) for name in names)
    for name in _in_source_order(names, tensors):
        nbytes = tensors[name].nbytes
        origin = _source_order(tensors[name])[0]
        has_room = shards and size + nbytes <= most_bytes and len(shards[-1]) < _MOST_TENSORS_IN_A_SHARD
        if not has_room or (is_copy and origin != last_origin):
            shards.append([])
            size = 0
        shards[-1].append(name)
        size += nbytes
        last_origin = origin
    return shards


def _plan_index(contents: Mapping[str, list[str]], total_size: int) -> PlannedFile:
    """The JSON that `encode_document` would give, in a part for each shard."""

    def lines(file: str) -> bytes:
        text = "".join(f',\n    {json.dumps(name)}: "{file}"' for name in contents[file])
        return text.removeprefix("," if file == next(iter(contents)) else "").encode()

    start = f'{{\n  "metadata": {{\n    "total_size": {total_size}\n  }},\n  "weight_map": {{'.encode()
    parts = (_made_again(len(lines(file)), partial(lines, file)) for file in contents)
    return PlannedFile.of(INDEX, start, *parts, b"\n  }\n}\n")


def unchanged_shards(source: Checkpoint, output: Checkpoint) -> dict[Shard, list[str]]:
    """Return the shards of the source that hold nothing but tensors which the output has as they are."""
    runs: dict[Shard, list[Stored]] = {}
    for name, old in source.tensors.items():
        new = output.tensors.get(name)
        if isinstance(old, Stored) and isinstance(new, Stored) and old.is_same_as(new):
            runs.setdefault(old.shard, []).append(old)
    return {
        shard: [tensor.name for tensor in tensors]
        for shard, tensors in sorted(runs.items(), key=lambda item: item[0].name)
        if shard.path and _header_bytes(shard) + sum(tensor.nbytes for tensor in tensors) == shard.path.stat().st_size
    }


def _header_bytes(shard: Shard) -> int:
    return 8 + int.from_bytes(shard.read(0, 8).tobytes(), "little")


def _whole(name: str, shard: Shard, size: int) -> PlannedFile:
    return PlannedFile.of(name, Stored(name, shard, 0, "U8", (size,)))


def plan_checkpoint(
    checkpoint: Checkpoint, max_shard_size: int, linked: Mapping[Shard, list[str]] | None = None
) -> list[PlannedFile]:
    """Lay the tensors out in shards, and add the index and the JSON files. The `linked` shards stay whole."""
    linked = linked or {}
    kept = {name for names in linked.values() for name in names}
    tensors = checkpoint.tensors
    shards = _split_into_shards([name for name in tensors if name not in kept], tensors, max_shard_size)
    contents = [*shards, *linked.values()]
    numbered = [f"model-{number + 1:05d}-of-{len(contents):05d}.safetensors" for number in range(len(contents))]
    names = numbered if len(contents) > 1 else ["model.safetensors"]
    files = [_plan_shard(name, shard, tensors) for name, shard in zip(names, shards, strict=False)]
    for name, shard in zip(names[len(shards) :], linked, strict=True):
        assert shard.path is not None
        files.append(replace(_whole(name, shard, shard.path.stat().st_size), original=shard.path))
    if checkpoint.orders:
        files.append(_plan_shard(ORDER_FILE, checkpoint.orders, checkpoint.orders))
    files.append(_plan_index(dict(zip(names, contents, strict=True)), sum(array.nbytes for array in tensors.values())))
    return files + [PlannedFile.of(name, encode_document(document)) for name, document in checkpoint.documents.items()]


def headers_of(checkpoint: Checkpoint) -> Checkpoint:
    """Return a planned checkpoint as its headers will show it, so that it can be judged before it is written."""
    nowhere = Shard("the planned output", None)
    planned = {
        name: Stored(name, nowhere, 0, array.dtype, array.shape)
        for name, array in checkpoint.tensors.items()
        if not (isinstance(array, Stored) and array.name == name)
    }
    tensors = checkpoint.tensors | planned if planned else checkpoint.tensors
    return Checkpoint(tensors, checkpoint.documents, checkpoint.orders)


def plan_copy(source: Source, file: str, link: bool = False) -> PlannedFile:
    """Plan a side file as it is, but in the plain UTF-8 that the engines read."""
    path = source.path(file)
    if path is None:
        return _whole(file, Shard(file, None), source.sizes[file])
    if encoding := odd_encoding(source, file):
        planned = PlannedFile.of(file, path.read_bytes().decode(encoding, "replace").encode())
    else:
        planned = replace(_whole(file, Shard(file, path), source.sizes[file]), original=path if link else None)
    return replace(planned, sources=(path,))


def share_of_rank(files: list[PlannedFile], team: Team) -> list[PlannedFile]:
    """Return this rank's files. Each, from the largest down, goes to the rank that has least so far."""
    loads = [0] * team.size
    own = set()
    for file in sorted(files, key=lambda file: -file.size):
        taker = loads.index(min(loads))
        loads[taker] += file.size
        if taker == team.rank:
            own.add(file.name)
    return [file for file in files if file.name in own]


def _check(files: list[PlannedFile], tensors: int) -> None:
    shards = sum(file.name.endswith(".safetensors") for file in files)
    limits.enforce(shards, limits.SHARDS, "shards", "--max-shard-size")
    for file in files:
        first = file.parts[0]
        if file.name not in (*CONFIG_FILES, INDEX) or (isinstance(first, Stored) and first.shard.path is None):
            continue
        limits.enforce(file.size, limits.JSON_BYTES, "bytes", file.name)
        if file.name == INDEX:  # Parsed, it would take as much memory as the rest of the plan.
            require_few_values((part.read().tobytes().decode() for part in file.parts), INDEX)
            limits.enforce(tensors, limits.TENSORS, "tensors", INDEX)
        else:
            parse_document(first.read().tobytes(), file.name)


def require_readable(files: list[PlannedFile], tensors: int) -> None:
    """Refuse files past the reader's limits, or JSON that it would refuse. The tensors were read back before."""
    try:
        _check(files, tensors)
    except Refusal as refusal:
        (item,) = refusal.findings
        fix = "Raise --max-shard-size." if item.where == ("--max-shard-size",) else "Fix that file where it came from."
        raise Refusal(replace(item, message=f"In the planned output: {item.message}").with_remedy(fix)) from None
