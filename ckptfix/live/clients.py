"""Find out which engine a server runs, and ask it for log-probabilities in that engine's way."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ckptfix.context import Progress
from ckptfix.findings import EnvironmentFailure, usage_error
from ckptfix.live.connection import Connection, NotReady, ReplyNotFinite
from ckptfix.live.expected import TOP, Top
from ckptfix.storage.documents import whole_number

LEAST_TIMEOUT = 5.0
# What vLLM writes in place of minus infinity.
_MINUS_INFINITY = -9999.0
# No log-probability is above zero, but for rounding.
_LEAST_LOGIT = 0.01
_COMPLETIONS = "/v1/completions"
_TOKEN_ID = "token_id:"
_GENERATE = "/generate"
_MODELS = "/v1/models"
_SECONDS_BETWEEN_TRIES = 1.0


def _top_of(entries: dict[int, Any]) -> Top:
    """Keep the likeliest tokens: a server may add the prompt's own, wherever that ranks. Raises ReplyNotFinite."""
    if not all(value is None or type(value) in (float, int) for value in entries.values()):
        raise TypeError("a log-probability is not a number")
    has_nan = any(value is None or math.isnan(value) or value == math.inf for value in entries.values())
    if has_nan or max(entries.values()) <= _MINUS_INFINITY:
        raise ReplyNotFinite
    if max(entries.values()) > _LEAST_LOGIT:
        raise ValueError("these are logits; start the server without --logprobs-mode")
    ranked = sorted(entries, key=entries.__getitem__, reverse=True)[:TOP]
    return {token: max(float(entries[token]), _MINUS_INFINITY) for token in ranked}


def _require_full(tops: list[Top]) -> None:
    """With one token for each position, the distances would be too small to mean anything."""
    if min(map(len, tops)) < TOP:
        raise ValueError(f"fewer than the {TOP} asked for")


@contextmanager
def _reading_reply(connection: Connection, path: str, wanted: str) -> Iterator[None]:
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

    def __init__(self, connection: Connection, model: str, context: int | None) -> None:
        """`context` is the most tokens that the server takes, if it says."""
        self.connection, self.model, self.context = connection, model, context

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


class VllmClient(Client):
    """Asks a vLLM server."""

    engine = "vllm"
    version_path = "/version"

    def require_warm(self, timeout: float) -> None:
        """It lists its model only once it can run it."""

    def _complete(self, prompt: list[int], **settings: Any) -> Any:
        return self.connection.ask(_COMPLETIONS, {"model": self.model, "prompt": prompt, "temperature": 0, **settings})

    def read(self, prompt: list[int]) -> list[Top]:
        reply = self._complete(prompt, max_tokens=1, prompt_logprobs=TOP)
        with _reading_reply(self.connection, _COMPLETIONS, "prompt_logprobs for each token of the prompt"):
            positions = reply["choices"][0].get("prompt_logprobs") or []
            if len(positions) != len(prompt):
                raise ValueError(f"{len(positions)} positions for {len(prompt)} tokens")
            entries = [{int(token): entry["logprob"] for token, entry in at.items()} for at in positions[1:]]
            tops = list(map(_top_of, entries))
            if any(token not in at for token, at in zip(prompt[1:], entries, strict=True)):
                raise ValueError("they are for other tokens than those sent")
            _require_full(tops)
            return tops

    def generate(self, prompt: list[int], count: int) -> tuple[list[int], list[Top]]:
        reply = self._complete(prompt, max_tokens=count, logprobs=TOP, ignore_eos=True, return_tokens_as_token_ids=True)
        with _reading_reply(self.connection, _COMPLETIONS, "log-probabilities by token id for the generated tokens"):
            found = reply["choices"][0]["logprobs"]
            if not all(token.startswith(_TOKEN_ID) for token in found["tokens"]):
                raise ValueError("the tokens are text")
            tokens = [int(token.removeprefix(_TOKEN_ID)) for token in found["tokens"]]
            tops = [
                _top_of({int(token.removeprefix(_TOKEN_ID)): value for token, value in at.items()})
                for at in found["top_logprobs"]
            ]
            if not len(tokens) == len(tops) == count:
                raise ValueError(f"{len(tops)} positions for {count} tokens")
            return tokens, tops


def _tokens(entries: list[Any]) -> list[int]:
    """Each entry is a log-probability, a token id and the token's text."""
    return [int(entry[1]) for entry in entries]


def _tops(positions: list[Any]) -> list[Top]:
    tops = [_top_of({int(entry[1]): entry[0] for entry in at}) for at in positions]
    _require_full(tops)
    return tops


class SglangClient(Client):
    """Asks an SGLang server."""

    engine = "sglang"
    version_path = "/server_info"

    def require_warm(self, timeout: float) -> None:
        """It lists its model before its first request, at which it may compile kernels for minutes."""
        try:
            self.connection.fetch("/health", timeout=timeout)
        except NotReady:
            raise
        except EnvironmentFailure:  # A gateway may have no such path.
            return

    def _ask(self, prompt: list[int], count: int, **settings: Any) -> Any:
        sampling = {"max_new_tokens": count, "temperature": 0, "ignore_eos": True}
        request = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True, "top_logprobs_num": TOP}
        return self.connection.ask(_GENERATE, request | settings)

    def read(self, prompt: list[int]) -> list[Top]:
        reply = self._ask(prompt, 1, logprob_start_len=0)
        with _reading_reply(self.connection, _GENERATE, "log-probabilities for each token of the prompt"):
            tokens = _tokens(reply["meta_info"]["input_token_logprobs"])
            positions = reply["meta_info"]["input_top_logprobs"]
            if len(positions) != len(prompt):
                raise ValueError(f"{len(positions)} positions for {len(prompt)} tokens")
            # It reports the last token of the vocabulary as 0.
            if any(token not in (sent, 0) for token, sent in zip(tokens, prompt, strict=True)):
                raise ValueError("they are for other tokens than those sent")
            return _tops(positions[1:])

    def generate(self, prompt: list[int], count: int) -> tuple[list[int], list[Top]]:
        reply = self._ask(prompt, count)
        with _reading_reply(self.connection, _GENERATE, "log-probabilities for the generated tokens"):
            tokens = _tokens(reply["meta_info"]["output_token_logprobs"])
            tops = _tops(reply["meta_info"]["output_top_logprobs"])
            if not len(tokens) == len(tops) == count:
                raise ValueError(f"{len(tops)} positions for {count} tokens")
            return tokens, tops


def _client_for(connection: Connection, wanted: str | None, timeout: float | None) -> Client:
    """A server of any other owner is asked through the OpenAI API, as vLLM is."""
    listing = connection.ask(_MODELS, timeout=timeout)
    with _reading_reply(connection, _MODELS, "a list of models"):
        # An adapter has a parent, and the aliases of one model share a root.
        roots = {entry["id"]: entry.get("root") or entry["id"] for entry in listing["data"] if not entry.get("parent")}
        owners = {entry["id"]: str(entry.get("owned_by")) for entry in listing["data"]}
        contexts = {entry["id"]: whole_number(entry.get("max_model_len")) for entry in listing["data"]}
        if not (roots and all(isinstance(name, str) for name in (*owners, *roots.values()))):
            raise ValueError("no model is named")
    if (wanted is None and len(set(roots.values())) > 1) or wanted not in (None, *owners):
        detail = f"The server has these models: {connection.quoted(', '.join(owners))}."
        raise usage_error("--model", detail, "Name one with --model.")
    model = wanted or next(iter(roots))
    client = SglangClient if owners[model] == SglangClient.engine else VllmClient
    return client(connection, model, contexts[model])


def ready_client(connection: Connection, wanted: str | None, timeout: float) -> Client:
    """Return the client for the server's model. Raises NotReady if the server cannot run that yet."""
    client = _client_for(connection, wanted, timeout)
    client.require_warm(timeout)
    return client


def connect(connection: Connection, wanted: str | None, wait: float, progress: Progress) -> Client:
    """Return the client for the server's model, once the server is up. Raises NotReady after `wait` seconds."""
    if not wait:
        return _client_for(connection, wanted, None)
    deadline = time.monotonic() + wait
    is_first = True
    while True:
        timeout = min(max(deadline - time.monotonic(), LEAST_TIMEOUT), connection.timeout)
        try:
            return ready_client(connection, wanted, timeout)
        except NotReady:
            if (left := deadline - time.monotonic()) <= 0:
                raise
        if is_first:
            progress.note(f"Waiting up to {wait:g} s for {connection.url}")
        is_first = False
        time.sleep(min(left, _SECONDS_BETWEEN_TRIES))
