"""Wait for a server, and settle which engine it runs and which of its models to ask."""

import time

from ckptfix.context import Progress
from ckptfix.findings import usage_error
from ckptfix.live.client import LEAST_TIMEOUT, Client, reading_reply
from ckptfix.live.connection import Connection, NotReady
from ckptfix.live.sglang_client import SglangClient
from ckptfix.live.vllm_client import VllmClient

_CLIENTS: dict[str, type[Client]] = {client.engine: client for client in (VllmClient, SglangClient)}
_MODELS = "/v1/models"
_SECONDS_BETWEEN_TRIES = 1.0


def _client_for(connection: Connection, wanted: str | None, timeout: float | None) -> Client:
    """A server of any other owner is asked through the OpenAI API, as vLLM is."""
    listing = connection.ask(_MODELS, timeout=timeout)
    with reading_reply(connection, _MODELS, "a list of models"):
        # An adapter has a parent, and the aliases of one model share a root.
        roots = {entry["id"]: entry.get("root") or entry["id"] for entry in listing["data"] if not entry.get("parent")}
        owners = {entry["id"]: str(entry.get("owned_by")) for entry in listing["data"]}
        if not (roots and all(isinstance(name, str) for name in (*owners, *roots.values()))):
            raise ValueError("no model is named")
    if (wanted is None and len(set(roots.values())) > 1) or wanted not in (None, *owners):
        detail = f"The server has these models: {connection.quoted(', '.join(owners))}."
        raise usage_error("--model", detail, "Name one with --model.")
    model = wanted or next(iter(roots))
    return _CLIENTS.get(owners[model], VllmClient)(connection, model)


def ready_client(connection: Connection, wanted: str | None, timeout: float) -> Client:
    """Return the client for the server's model. Raises NotReady if the server cannot run that yet."""
    client = _client_for(connection, wanted, timeout)
    client.require_warm(timeout)
    return client


def connect(connection: Connection, wanted: str | None, wait: float, progress: Progress) -> Client:
    """Return the client for the server's model, once the server is up. Raises NotReady after `wait` seconds."""
    if not wait:
        return _client_for(connection, wanted, None)
    deadline, is_first = time.monotonic() + wait, True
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
