"""The keys that each producer's quantization config may have. Any other could change the maths, and is refused.

A schema gives each key None if any value will do, a test for its value, or the schema of the object under it.
`*` stands for every key. A key that is null, false, zero or empty asks for nothing, and is never refused.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

Schema: TypeAlias = Mapping[str, "Schema | Callable[[Any], bool] | None"]

_PROVENANCE = re.compile(
    r"(?:^|_)(?:version|comments?|notes?|description|author|license|date|timestamp|dataset|seed|calib\w*)$"
)


def any_value(keys: str) -> Schema:
    """Return the schema of keys that are understood, or that only record how the weights were found."""
    return dict.fromkeys(keys.split())


def one_of(*values: str) -> Callable[[Any], bool]:
    """Return the test for a key that may have only these values, in any case."""
    return lambda value: str(value).lower() in values


def unknown_settings(
    settings: Any, schema: Schema, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the path and value of each setting that the schema does not allow."""
    for key, value in settings.items() if isinstance(settings, dict) else ():
        if not value or _PROVENANCE.search(key):
            continue
        if key not in schema and "*" not in schema:
            yield (*path, key), value
        elif isinstance(rule := schema.get(key, schema.get("*")), Mapping):
            yield from unknown_settings(value, rule, (*path, key))
        elif rule is not None and not rule(value):
            yield (*path, key), value
