"""The one error that the plugin raises."""

from collections.abc import Iterable


class CannotServe(ValueError):
    """The checkpoint cannot be served correctly here. The message names the cause and the way forward."""


def some_names(names: Iterable[str], shown: int = 8) -> str:
    """List the first few names for a message."""
    ordered = sorted(names)
    rest = f" and {len(ordered) - shown} more" if len(ordered) > shown else ""
    return ", ".join(ordered[:shown]) + rest
