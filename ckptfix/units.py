"""Numbers as people read and write them."""

import re

_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,6})?) ?(?:([kmgt])(i?))?b?", re.ASCII)


def parse_bytes(size: object, is_binary: bool = False) -> int | None:
    """Count the bytes in a number with an optional unit: 5GiB is 5 x 2^30, and 5GB is 5 x 10^9 unless `is_binary`."""
    if not (match := _SIZE.fullmatch(str(size).strip().lower())):
        return None
    return int(float(match[1]) * (1024 if match[3] or is_binary else 1000) ** "_kmgt".index(match[2] or "_"))


def _scaled(count: float, units: tuple[str, ...], step: int = 1000) -> str:
    for unit in units[:-1]:
        if count < 999.5:
            return f"{count:.3g}{unit}"
        count /= step
    return f"{count:,.3g}{units[-1]}"


def format_bytes(count: float) -> str:
    """Write a size with a decimal unit, such as `1.24 MB`."""
    return _scaled(count, (" B", " kB", " MB", " GB", " TB"))


def format_memory(count: float) -> str:
    """Write a size with a binary unit, as engines and nvidia-smi do for a GPU's memory."""
    return _scaled(count, (" B", " KiB", " MiB", " GiB", " TiB"), 1024)


def format_count(count: float) -> str:
    """Write a large count in short."""
    return _scaled(count, ("", "k", "M", "B", "T"))
