"""JSON as checkpoints really have it: with a byte-order mark, CRLF or a bare Infinity."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ckptfix.findings import Refusal, finding
from ckptfix.storage import limits

Document = dict[str, Any]
LFS_POINTER = b"version https://git-lfs"
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
# Nested or piled-up repeats can take exponential time.
_EXPLOSIVE = re.compile(r"\)[*+{]|(?:[*+{][^*+{]*){5}")
_MOST_PATHS = 1 << 17
_LONGEST_EXPRESSION = 1 << 22


def _nesting(data: bytes) -> int:
    structure = re.sub(rb"\\.", b"", data).translate(None, _NOT_STRUCTURE)
    marks = np.frombuffer(structure.replace(b'""', b""), np.uint8)
    outside = ~np.logical_xor.accumulate(marks == ord('"'))
    opens = np.isin(marks, tuple(b"[{")) & outside
    closes = np.isin(marks, tuple(b"]}")) & outside
    return int(np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32).max(initial=0))


def require_few_values(parts: Iterable[str], name: str) -> None:
    """Refuse JSON text with so many values that parsing it would exhaust memory."""
    count: Counter[str] = Counter()
    for part in parts:
        count.update({mark: part.count(mark) for mark in ',{[}]\\"'})
    limits.enforce(count[","], limits.JSON_VALUES, "JSON values", name)
    limits.enforce(count["{"] + count["["], limits.JSON_CONTAINERS, "JSON objects and lists", name)
    limits.enforce(count["\\"] + count['"'] // 4, limits.JSON_VALUES, "JSON strings and escapes", name)
    limits.enforce(count["}"] + count["]"], limits.JSON_CONTAINERS, "JSON objects and lists", name)


def parse_bounded(text: str, name: str, **hooks: Callable[..., Any]) -> Any:
    """Parse JSON, after ruling out what would exhaust memory or the stack. Raises ValueError if it is not JSON."""
    require_few_values([text], name)
    limits.enforce(_nesting(text.encode()), limits.JSON_DEPTH, "levels of nesting", name)
    return json.loads(text, **hooks)  # type: ignore[arg-type]


def parse_document(data: bytes, name: str) -> Document:
    """Parse a file that must hold a JSON object, or refuse it."""
    if data.startswith(LFS_POINTER):
        raise Refusal(finding("lfs-pointer", name))
    try:
        document = parse_bounded(data.decode(json.detect_encoding(data)), name)
    except ValueError as error:
        raise Refusal(finding("json-invalid", name, f"The file is not valid JSON: {error}.")) from error
    if not isinstance(document, dict):
        raise Refusal(finding("json-invalid", name))
    return document


def encode_document(document: Document) -> bytes:
    """Encode a JSON object as the files of an output hold it."""
    return (json.dumps(document, indent=2) + "\n").encode()


def section(document: Any, *keys: str) -> Document:
    """Return the object under these keys, or an empty one if anything on the way is something else."""
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}


def texts(value: Any) -> list[str]:
    """Return a list of strings, where a config may have one string, null, or other things mixed in."""
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]


def whole_number(value: Any) -> int | None:
    """Return the value as an int if it is one, also where a tool wrote it as 16.0."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if type(value) is int else None


def _may_be_slow(expression: str) -> bool:
    """The alternatives of one group add up, and only those of different groups multiply."""
    if len(expression) > _LONGEST_EXPRESSION or _EXPLOSIVE.search(expression):
        return True
    plain = expression.replace("(?:", "(")
    doublings = plain.count("?") + sum(math.log2(part.count("|") + 1) for part in re.split("[()]", plain))
    return doublings > math.log2(_MOST_PATHS)


def expressions_in(entries: list[str]) -> list[re.Pattern[str]] | None:
    """Compile the entries that start with `re:`. Return None, to leave the list unjudged, if one is wrong or slow."""
    expressions = [entry.removeprefix("re:") for entry in entries if entry.startswith("re:")]
    if any(map(_may_be_slow, expressions)):
        return None
    try:
        return [re.compile(expression) for expression in expressions]
    except (re.error, RecursionError, OverflowError):
        return None
