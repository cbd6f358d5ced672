"""What the probe asks of a server, whichever engine it runs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ckptfix.findings import EnvironmentFailure
from ckptfix.live.connection import Connection, ReplyNotFinite
from ckptfix.live.distance import TOP, Top

LEAST_TIMEOUT = 5.0
# What vLLM writes in place of minus infinity.
_MINUS_INFINITY = -9999.0


def top_of(entries: dict[int, Any]) -> Top:
    """Keep the likeliest tokens: a server may add the prompt's own, wherever that ranks. Raises ReplyNotFinite."""
    if not all(value is None or type(value) in (float, int) for value in entries.values()):
        raise TypeError("a log-probability is not a number")
    if any(value is None or math.isnan(value) or value == math.inf for value in entries.values()):
        raise ReplyNotFinite
    if max(entries.values()) <= _MINUS_INFINITY:
        raise ReplyNotFinite
    ranked = sorted(entries, key=entries.__getitem__, reverse=True)[:TOP]
    return {token: min(max(float(entries[token]), _MINUS_INFINITY), -_MINUS_INFINITY) for token in ranked}


def require_full(tops: list[Top]) -> None:
    """With one token for each position, the distances would be too small to mean anything."""
    if min(map(len, tops)) < TOP:
        raise ValueError(f"fewer than the {TOP} asked for")


@contextmanager
def reading_reply(connection: Connection, path: str, wanted: str) -> Iterator[None]:
    """Turn whatever goes wrong in taking a reply apart into a finding."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        reason = connection.quoted(f"{type(error).__name__}: {error}")
        raise connection.invalid(path, f"The reply does not hold {wanted} ({reason}).") from None


class Client(ABC):
    """Asks one model of one server for log-probabilities on token ids."""

    engine: str
    """Its name, which is also the owner that its servers give their models."""
    version_path: str

    def __init__(self, connection: Connection, model: str) -> None:
        self.connection, self.model = connection, model

    def version(self) -> str | None:
        """The engine's release. Other servers, and gateways, need not say."""
        try:
            reply = self.connection.ask(self.version_path, timeout=min(LEAST_TIMEOUT, self.connection.timeout))
        except (EnvironmentFailure, ReplyNotFinite):
            return None
        version = reply.get("version") if isinstance(reply, dict) else None
        return self.connection.quoted(version)[:60] if isinstance(version, str) else None

    @abstractmethod
    def require_warm(self, timeout: float) -> None:
        """Raise NotReady if the server lists its model, and is not yet able to run it."""

    @abstractmethod
    def read(self, prompt: list[int]) -> list[Top]:
        """The predictions after each token of the prompt but its last. Raises ReplyNotFinite."""

    @abstractmethod
    def generate(self, prompt: list[int], count: int) -> tuple[list[int], list[Top]]:
        """Greedily: the tokens, and the prediction that each was taken from. Raises ReplyNotFinite."""
