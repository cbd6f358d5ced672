"""Check and parse the options of the public functions."""

import re
from collections.abc import Iterable

from ckptfix.codes import CODES
from ckptfix.engines.registry import RULES
from ckptfix.findings import usage_error
from ckptfix.models.matrix import GATE_UP_ORDERS, GateUp

_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,6})?) ?(?:([kmgt])(i?))?b?", re.ASCII)


def as_list(values: str | Iterable[str] | None) -> list[str]:
    """Return the values of a repeatable option, for which Python callers may give one string."""
    return [values] if isinstance(values, str) else list(values or ())


def parse_ignore(ignore: str | Iterable[str] | None) -> list[str]:
    """Return the codes and rules that --ignore names, or refuse an unknown one."""
    codes = sorted({code for entry in as_list(ignore) for code in entry.split(",")})
    if unknown := [code for code in codes if code not in CODES and code not in RULES]:
        raise usage_error("--ignore", f"{unknown[0][:60]!r} is not a finding code or a rule.", "Run: ckptfix explain")
    return codes


def check_min_cosine(min_cosine: float | None, has_reference: bool) -> None:
    """Refuse a --min-cosine that is out of range, or that has no reference to apply to."""
    if min_cosine is not None and not (isinstance(min_cosine, int | float) and 0 <= min_cosine <= 1):
        raise usage_error("--min-cosine", "--min-cosine must be a number from 0 to 1.")
    if min_cosine is not None and not has_reference:
        raise usage_error("--min-cosine", "--min-cosine needs --reference.")


def parse_size(size: str | int) -> int:
    """Count the bytes in a number with an optional unit: 5GB is 5 x 10^9, and 5GiB is 5 x 2^30."""
    match = _SIZE.fullmatch(str(size).strip().lower())
    power = "_kmgt".index(match[2] or "_") if match else 0
    if not match or (count := int(float(match[1]) * (1024 if match[3] else 1000) ** power)) < 1:
        raise usage_error("--max-shard-size", f"--max-shard-size is {str(size)[:40]!r}; write it like 5GB or 500MiB.")
    return count


def gate_up_option(value: str | None, option: str) -> GateUp | None:
    """Return an order of gate and up, or refuse an unknown one."""
    for order in (*GATE_UP_ORDERS, None):
        if value == order:
            return order
    raise usage_error(option, f"{option} is {str(value)[:40]!r}; it must be one of {', '.join(GATE_UP_ORDERS)}.")
