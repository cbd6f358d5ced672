"""Numbers as people read them."""


def _scaled(count: float, units: tuple[str, ...]) -> str:
    for unit in units[:-1]:
        if count < 999.5:
            return f"{count:.3g}{unit}"
        count /= 1000
    return f"{count:,.3g}{units[-1]}"


def format_bytes(count: float) -> str:
    """Write a size with a decimal unit, such as `1.24 MB`."""
    return _scaled(count, (" B", " kB", " MB", " GB", " TB"))


def format_count(count: float) -> str:
    """Write a large count in short."""
    return _scaled(count, ("", "k", "M", "B", "T"))
