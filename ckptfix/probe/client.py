"""Ask an OpenAI-compatible server for log-probabilities on token ids."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ckptfix.findings import EnvironmentFailure, usage_error
from ckptfix.probe.connection import Connection, NotReady, ReplyNotFinite
from ckptfix.probe.distance import TOP, Top
from ckptfix.progress import Progress

_MODELS, _COMPLETIONS = "/v1/models", "/v1/completions"
_SECONDS_BETWEEN_TRIES = 1.0
_LEAST_TIMEOUT = 5.0
# What vLLM writes in place of minus infinity.
_MINUS_INFINITY = -9999.0
_TOKEN_ID = "token_id:"


def _top(entries: dict[int, Any]) -> Top:
    """The server adds the prompt's own token, wherever that ranks."""
    if not all(value is None or type(value) in (float, int) for value in entries.values()):
        raise TypeError("a log-probability is not a number")
    if any(value is None or math.isnan(value) or value == math.inf for value in entries.values()):
        raise ReplyNotFinite
    if max(entries.values()) <= _MINUS_INFINITY:
        raise ReplyNotFinite
    ranked = sorted(entries, key=entries.__getitem__, reverse=True)[:TOP]
    return {token: min(max(float(entries[token]), _MINUS_INFINITY), -_MINUS_INFINITY) for token in ranked}


class Client:
    """Asks a vLLM server for log-probabilities."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.model = ""

    @contextmanager
    def _reading(self, path: str, wanted: str) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            reason = self.connection.quoted(f"{type(error).__name__}: {error}")
            raise self.connection.invalid(path, f"The reply does not hold {wanted} ({reason}).") from None

    def _listing(self, wait: float, progress: Progress) -> Any:
        deadline, is_first = time.monotonic() + wait, True
        while True:
            left = max(deadline - time.monotonic(), _LEAST_TIMEOUT)
            try:
                return self.connection.ask(_MODELS, timeout=min(left, self.connection.timeout) if wait else None)
            except NotReady:
                if (left := deadline - time.monotonic()) <= 0:
                    raise
            if is_first:
                progress.note(f"Waiting up to {wait:g} s for {self.connection.url}")
            is_first = False
            time.sleep(min(left, _SECONDS_BETWEEN_TRIES))

    def connect(self, wanted: str | None, wait: float, progress: Progress) -> None:
        """Wait for the server, and settle which of its models to ask."""
        listing = self._listing(wait, progress)
        with self._reading(_MODELS, "a list of models"):
            # An adapter has a parent, and the aliases of one model share a root.
            roots = {
                entry["id"]: entry.get("root") or entry["id"] for entry in listing["data"] if not entry.get("parent")
            }
            names = [entry["id"] for entry in listing["data"]]
            if not (roots and all(isinstance(name, str) for name in (*names, *roots.values()))):
                raise ValueError("no model is named")
        if (wanted is None and len(set(roots.values())) > 1) or wanted not in (None, *names):
            detail = f"The server has these models: {self.connection.quoted(', '.join(names))}."
            raise usage_error("--model", detail, "Name one with --model.")
        self.model = wanted or next(iter(roots))

    def version(self) -> str | None:
        """vLLM's release. Other servers, and gateways, need not say."""
        try:
            reply = self.connection.ask("/version", timeout=min(_LEAST_TIMEOUT, self.connection.timeout))
        except (EnvironmentFailure, ReplyNotFinite):
            return None
        version = reply.get("version") if isinstance(reply, dict) else None
        return self.connection.quoted(version)[:60] if isinstance(version, str) else None

    def _complete(self, prompt: list[int], **settings: Any) -> Any:
        return self.connection.ask(_COMPLETIONS, {"model": self.model, "prompt": prompt, "temperature": 0, **settings})

    def read(self, prompt: list[int]) -> list[Top]:
        """The predictions after each token of the prompt but its last. Raises ReplyNotFinite."""
        reply = self._complete(prompt, max_tokens=1, prompt_logprobs=TOP)
        with self._reading(_COMPLETIONS, "prompt_logprobs for each token of the prompt"):
            positions = reply["choices"][0].get("prompt_logprobs") or []
            if len(positions) != len(prompt):
                raise ValueError(f"{len(positions)} positions for {len(prompt)} tokens")
            entries = [{int(token): entry["logprob"] for token, entry in at.items()} for at in positions[1:]]
            tops = list(map(_top, entries))
            if any(token not in at for token, at in zip(prompt[1:], entries, strict=True)):
                raise ValueError("they are for other tokens than those sent")
            # With one token for each position, the distances would be too small to mean anything.
            if min(map(len, tops)) < TOP:
                raise ValueError(f"fewer than the {TOP} asked for")
            return tops

    def generate(self, prompt: list[int], count: int) -> tuple[list[int], list[Top]]:
        """Greedily: the tokens, and the prediction that each was taken from. Raises ReplyNotFinite."""
        reply = self._complete(prompt, max_tokens=count, logprobs=TOP, ignore_eos=True, return_tokens_as_token_ids=True)
        with self._reading(_COMPLETIONS, "log-probabilities by token id for the generated tokens"):
            found = reply["choices"][0]["logprobs"]
            if not all(token.startswith(_TOKEN_ID) for token in found["tokens"]):
                raise ValueError("the tokens are text")
            tokens = [int(token.removeprefix(_TOKEN_ID)) for token in found["tokens"]]
            tops = [
                _top({int(token.removeprefix(_TOKEN_ID)): value for token, value in at.items()})
                for at in found["top_logprobs"]
            ]
            if not len(tokens) == len(tops) == count:
                raise ValueError(f"{len(tops)} positions for {count} tokens")
            return tokens, tops
