"""JSON over HTTP to one server. The API key goes to that server alone: no proxy is used and no redirect followed."""

import http.client
import ipaddress
import json
import os
import re
import socket
import threading
from contextlib import closing, suppress
from typing import Any
from urllib.parse import urlsplit

from ckptfix.findings import EnvironmentFailure, finding, usage_error
from ckptfix.reports.words import printable

KEY_VARIABLES = ("CKPTFIX_API_KEY", "VLLM_API_KEY")
_MOST_BYTES = 1 << 26
_QUOTED_CHARACTERS = 300
_ENDPOINT = re.compile(r"(/generate|/v1(/models|/completions|/chat/completions)?)?/*$")


class NotReady(EnvironmentFailure):
    """As a server that is still starting would fail."""


class ServerFailed(EnvironmentFailure):
    """It took the request, and failed at it."""


class ReplyNotFinite(Exception):
    """The server computed NaN: it sent some, or could not put it in JSON."""


_FAILURE_BY_STATUS = {500: ServerFailed, 502: NotReady, 503: NotReady, 504: NotReady}


def _api_key(given: str | None) -> str:
    candidates = {"The API key": given} | {name: os.environ.get(name) for name in KEY_VARIABLES}
    for variable, value in candidates.items():
        if key := (value or "").strip():
            if not re.fullmatch(r"[ -~]+", key):
                raise usage_error(variable, f"{variable} holds characters that an HTTP header cannot.", "Set it again.")
            return key
    return ""


def _error_text(data: bytes) -> str:
    """The message of an OpenAI-style error, or else the body."""
    with suppress(ValueError, RecursionError, AttributeError):
        document = json.loads(data)
        error = document.get("error", document)
        return str(error.get("message", error.get("detail", error)) if isinstance(error, dict) else error)
    return data.decode(errors="replace")


class Connection:
    """Sends JSON requests to one server, and turns each kind of failure into a finding."""

    def __init__(self, url: str, timeout: float, api_key: str | None = None) -> None:
        self.headers: dict[str, str] = {}
        try:
            parts = urlsplit(url)
            self._host = parts.hostname or ""
            self._port = parts.port
            self._host.encode("idna")
            is_sound = parts.scheme in ("http", "https") and self._host and re.fullmatch(r"[!-~]+", url)
        except ValueError:
            is_sound = False
        # The URL is not quoted, as it may hold a secret.
        if not is_sound:
            raise usage_error("URL", "URL must be like http://localhost:8000.")
        if "@" in parts.netloc or parts.query or parts.fragment:
            detail = "URL must hold no user name, password or query."
            raise usage_error("URL", detail, f"Put the API key in {KEY_VARIABLES[0]}.")
        self._root = _ENDPOINT.sub("", parts.path, count=1)
        self._is_secure = parts.scheme == "https"
        self._key = _api_key(api_key)
        self.timeout = timeout
        self.url = f"{parts.scheme}://{parts.netloc}{self._root}"

    @property
    def is_local(self) -> bool:
        with suppress(ValueError):
            return ipaddress.ip_address(self._host).is_loopback
        return self._host == "localhost"

    def quoted(self, text: object) -> str:
        """The server's words, fit to print: some servers repeat the key that they refuse."""
        words = str(text)
        if self._key:
            for spelling in (self._key, json.dumps(self._key)[1:-1], repr(self._key)[1:-1]):
                words = words.replace(spelling, "[the API key]")
        return printable(" ".join(words.split())[:_QUOTED_CHARACTERS])

    def invalid(self, path: str, detail: str) -> EnvironmentFailure:
        return EnvironmentFailure(finding("server-reply-invalid", self.url + path, detail))

    def check_peer(self) -> None:
        """Called once connected, and before anything is sent."""

    def _exchange(self, path: str, body: Any, timeout: float) -> tuple[int, bytes]:
        kind = http.client.HTTPSConnection if self._is_secure else http.client.HTTPConnection
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        headers |= self.headers
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        with closing(kind(self._host, self._port or kind.default_port, timeout=timeout)) as link:
            link.connect()
            self.check_peer()
            line = link.sock
            expired = threading.Event()

            def hang_up() -> None:
                expired.set()
                with suppress(OSError):
                    socket.socket.shutdown(line, socket.SHUT_RDWR)

            # A socket's own time-out starts again with each byte, so a trickle would never meet it.
            timer = threading.Timer(timeout, hang_up)
            timer.start()
            try:
                link.request(method, self._root + path, data, headers)
                with link.getresponse() as reply:
                    return reply.status, reply.read(_MOST_BYTES)
            finally:
                timer.cancel()
                if expired.is_set():
                    raise TimeoutError

    def _refusal(self, path: str, status: int, data: bytes) -> Exception:
        text = _error_text(data)
        fix = None
        if "not JSON compliant" in text:
            return ReplyNotFinite()
        if status in (401, 403):
            fix = f"{'Check' if self._key else 'Put'} the server's API key in {' or '.join(KEY_VARIABLES)}."
        elif 300 <= status < 400:
            fix = "Redirects are not followed; give the server's own URL."
        elif status == 404:
            fix = "Give the URL under which the server has /v1/models, and /v1/completions or /generate."
        elif status == 400 and "logprobs" in text.replace(" ", ""):
            fix = "Serve with --max-logprobs 20, which is vLLM's default."
        elif status == 400 and "vocabulary" in text:
            fix = "The server has another model than the one expected; check the URL and --model."
        detail = f"The server answered {status}: {self.quoted(text).rstrip('.') or 'no reason given'}."
        kind = _FAILURE_BY_STATUS.get(status, EnvironmentFailure)
        return kind(finding("server-refused", self.url + path, detail, fix=fix))

    def fetch(self, path: str, body: Any = None, timeout: float | None = None) -> bytes:
        """Return the reply's body. The request is a POST if it has a body itself."""
        timeout = timeout or self.timeout
        try:
            status, data = self._exchange(path, body, timeout)
        except TimeoutError:
            detail = f"The server did not answer within {timeout:.3g} s."
            fix = "Raise --timeout; or pass --wait SECONDS, if the server is still starting."
            raise NotReady(finding("server-unreachable", self.url + path, detail, fix=fix)) from None
        except OSError as error:
            detail = f"The connection failed: {self.quoted(error.strerror or error)}."
            raise NotReady(finding("server-unreachable", self.url + path, detail)) from None
        except (http.client.HTTPException, ValueError) as error:
            raise self.invalid(path, f"The reply is not whole HTTP ({type(error).__name__}).") from None
        if status != 200:
            raise self._refusal(path, status, data)
        return data

    def ask(self, path: str, body: Any = None, timeout: float | None = None) -> Any:
        """Return the reply's JSON."""
        data = self.fetch(path, body, timeout)
        try:
            return json.loads(data)
        except (ValueError, RecursionError):
            raise self.invalid(path, f"The reply is not JSON: {self.quoted(data.decode(errors='replace'))}") from None
