"""The regular expressions with which a config lists modules."""

import re

# Nested or piled-up repeats can take exponential time.
_EXPLOSIVE = re.compile(r"\)[*+{]|(?:[*+{][^*+{]*){5}|(?:[?|][^?|]*){16}")


def expressions_in(entries: list[str]) -> list[re.Pattern[str]] | None:
    """Compile the entries that start with `re:`. Return None, to leave the list unjudged, if one is wrong or slow."""
    expressions = [entry.removeprefix("re:") for entry in entries if entry.startswith("re:")]
    if any(len(expression) > 500 or _EXPLOSIVE.search(expression) for expression in expressions):
        return None
    try:
        return [re.compile(expression) for expression in expressions]
    except (re.error, RecursionError, OverflowError):
        return None
