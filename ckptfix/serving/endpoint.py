"""Where the server that a command starts will answer, who listens there, and whether the probe can judge it."""

import os
import socket
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from ckptfix.engines import flags
from ckptfix.engines.command_line import CommandLine
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.flags import EngineFlags
from ckptfix.engines.registry import engine_for
from ckptfix.findings import EnvironmentFailure, finding

_IMITATED_CACHES = (None, "bf16", "bfloat16", "float16", "fp8", "fp8_e4m3")
_LOOPBACK = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}
_LOGPROBS = 20
_EVERY_ADDRESS = ("0.0.0.0", "::")


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """How to ask a server that is about to start."""

    host: str
    port: int | None
    """None where it listens on no TCP port."""
    socket_path: str | None = None
    api_key: str | None = field(repr=False)
    has_fp8_cache: bool
    obstacle: str | None
    """Why the probe cannot ask it at all."""
    doubt: str | None
    """Why a right server may give other numbers than the checkpoint's."""

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"


def _obstacle(command_line: CommandLine, given: EngineFlags) -> str | None:
    if "--max-logprobs" in command_line.counts and flags.count(given, "--max-logprobs") in range(_LOGPROBS):
        return f"it needs {_LOGPROBS} log-probabilities for each token, and --max-logprobs allows fewer"
    if (flags.choice(given, "--logprobs-mode") or "").endswith("logits"):
        return "it needs log-probabilities, and --logprobs-mode makes the server report logits"
    if "--node-rank" in command_line.counts and flags.count(given, "--node-rank"):
        return "only the node of rank 0 answers requests"
    for name in command_line.unprobed_flags:
        if flags.has(given, name):
            return f"it asks over plain HTTP on this machine, which the engine's {name} rules out"
    if flags.count(given, "--port") == 0:
        return "the engine chooses its port itself"
    return None


def _doubt(command_line: CommandLine, given: EngineFlags) -> str | None:
    if command_line.overrides_rope(given):
        return f"{command_line.overrides_flag} changes how positions are encoded"
    if (cache := flags.choice(given, "--kv-cache-dtype")) not in _IMITATED_CACHES:
        return f"the probe does not imitate --kv-cache-dtype {cache}"
    if flags.choice(given, "--load-format") == "dummy":
        return "--load-format dummy loads no weights"
    if flags.choice(given, "--logprobs-mode") == "processed_logprobs":
        return "--logprobs-mode changes what the server reports"
    return None


def endpoint_of(deployment: Deployment) -> Endpoint:
    """Return where the deployment's server will answer."""
    command_line = engine_for(deployment).command_line
    given = deployment.engine_flags
    host = flags.value_of(given, "--host") or ""
    port = flags.count(given, "--port")
    has_port = port != 0 and not flags.has(given, "--uds") and not flags.has(given, "--headless")
    return Endpoint(
        host=_LOOPBACK.get(host, host),
        port=(port or command_line.default_port) if has_port else None,
        socket_path=flags.value_of(given, "--uds"),
        api_key=flags.value_of(given, "--api-key") or os.environ.get(command_line.key_variable),
        has_fp8_cache=(flags.choice(given, "--kv-cache-dtype") or "").startswith("fp8"),
        obstacle=_obstacle(command_line, given),
        doubt=_doubt(command_line, given),
    )


def listeners(host: str, port: int) -> list[int | None]:
    """List the process of each socket that takes connections there; None for one of another user's."""
    addresses = set(_EVERY_ADDRESS)
    with suppress(OSError, UnicodeError):
        addresses.update(str(found[4][0]) for found in socket.getaddrinfo(host, port))
    sockets = [item for item in psutil.net_connections("tcp") if item.status == psutil.CONN_LISTEN]
    return [item.pid for item in sockets if item.laddr and item.laddr.port == port and item.laddr.ip in addresses]


def require_no_stranger(host: str, port: int, parent: int | None = None) -> bool:
    """Return whether a process below `parent` listens there. Raises if any other does: vLLM would share its port."""
    found = listeners(host, port)
    own = _descendants(parent) if parent and found else set()
    if any(process not in own for process in found):
        raise EnvironmentFailure(finding("port-taken", f"{host}:{port}"))
    return bool(found)


def _descendants(process: int) -> set[int]:
    try:
        return {child.pid for child in psutil.Process(process).children(recursive=True)}
    except psutil.NoSuchProcess:
        return set()
