"""Bounds on what is read, so that a damaged file costs little time and memory. A 550B model has 400,000 tensors."""

from ckptfix.findings import Refusal, finding

HEADER_BYTES = 100_000_000  # The limit of safetensors itself.
JSON_BYTES = 128_000_000
JSON_DEPTH = 64
JSON_VALUES = 6_000_000
JSON_CONTAINERS = 2_500_000
TENSORS = 1_500_000
SHARDS = 10_000
LAYERS = 1_024
MATRICES = 400_000
DIMENSION = 1 << 24
POSITIONS = 1 << 40


def enforce(value: int, limit: int, what: str, where: str) -> None:
    """Refuse a count that is past its limit."""
    if value > limit:
        raise Refusal(finding("limit-exceeded", where, f"It has {value:,} {what}; the limit is {limit:,}."))
