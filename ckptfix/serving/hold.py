"""Runs inside the engine's HTTP server, and answers 503 to all but the probe until ckptfix lets clients in.

It is copied to a folder of its own and imports nothing of ckptfix, which the engine's Python need not have.
"""

import hmac
import os
from importlib import import_module
from pathlib import Path
from typing import Any

HEADER = "x-ckptfix-probe"
SECRET_VARIABLE = "CKPTFIX_HOLD_SECRET"
RELEASE_FILE = "released"
MESSAGE = "ckptfix is still checking this server."
# SGLang calls this on itself as it starts. It runs no model.
_OWN_CALLS = ("/freeze_gc",)


class HoldClients:
    """ASGI middleware."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._secret = os.environ[SECRET_VARIABLE].encode()
        self._release = Path(__file__).with_name(RELEASE_FILE)
        self._is_released = False

    def _may_pass(self, scope: dict[str, Any]) -> bool:
        self._is_released = self._is_released or self._release.exists()
        if self._is_released or scope["type"] == "lifespan" or scope["path"] in _OWN_CALLS:
            return True
        return hmac.compare_digest(dict(scope["headers"]).get(HEADER.encode(), b""), self._secret)

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if self._may_pass(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1013})
        else:
            body = f'{{"error": {{"message": "{MESSAGE}", "type": "ServiceUnavailable", "code": 503}}}}'.encode()
            headers = {b"content-type": b"application/json", b"content-length": b"%d" % len(body), b"retry-after": b"5"}
            await send({"type": "http.response.start", "status": 503, "headers": list(headers.items())})
            await send({"type": "http.response.body", "body": body})


def register_warmup() -> None:
    """SGLang's plugin entry point. It takes no middleware, but runs a warm-up function before its port opens."""

    async def hold_clients(*arguments: Any) -> None:
        app = import_module("sglang.srt.entrypoints.http_server").app
        app.middleware_stack = HoldClients(app.middleware_stack)

    import_module("sglang.srt.entrypoints.warmup").warmup(__name__)(hold_clients)
