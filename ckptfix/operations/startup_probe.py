"""The probe of a server that `serve` has just started. Unless it was asked for, only clear evidence fails it."""

import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from threading import Event

from ckptfix.codes.behaviour import RUN_A_TRIAL
from ckptfix.engines.deployment import Deployment
from ckptfix.findings import EnvironmentFailure, Finding, errors, finding, fold
from ckptfix.live.clients import ready_client
from ckptfix.live.connection import Connection, NotReady, ServerFailed
from ckptfix.live.expected import Expected
from ckptfix.live.judgement import Setup
from ckptfix.operations.probe import examine_server
from ckptfix.remedies import Invocation, by_trying
from ckptfix.reports import ProbeReport
from ckptfix.reports.behaviour import UNDECIDED
from ckptfix.serving import hold
from ckptfix.serving.endpoint import Endpoint, require_no_stranger
from ckptfix.serving.supervision import Hold
from ckptfix.storage import limits

_SECONDS_BETWEEN_TRIES = 0.1
_LEAST_TIMEOUT = 2.0
# The server has no clients yet, and takes about as long for a batch as for one prompt.
_REQUESTS_AT_ONCE = 8
_AFTER_A_TRIAL = by_trying(
    "The trial passed the first layers, with no compilation or CUDA graphs, so try the server without those. To try "
    "every layer, run:",
    layers=limits.LAYERS,
)
_UNCLEAR = ("probe-inconclusive", "server-gpu-unknown", "server-refused", "server-reply-invalid")


def _too_late(wait: float, *findings: Finding) -> EnvironmentFailure:
    fix = f"It had {wait:g} s to start. Raise --wait, if the engine's log shows it still at work."
    return EnvironmentFailure(*(item.with_remedy(fix) for item in findings))


def _is_listening(endpoint: Endpoint, parent: int) -> bool:
    if endpoint.socket_path:
        with socket.socket(socket.AF_UNIX) as caller:
            caller.settimeout(_LEAST_TIMEOUT)
            return caller.connect_ex(endpoint.socket_path) == 0
    return endpoint.port is None or require_no_stranger(endpoint.host, endpoint.port, parent)


def wait_until_listening(endpoint: Endpoint, wait: float, parent: int, has_ended: Event) -> None:
    """Wait for a server that will not be probed. Raises CkptfixError if it does not come up in time."""
    deadline = time.monotonic() + wait
    while not _is_listening(endpoint, parent):
        if time.monotonic() > deadline or has_ended.wait(_SECONDS_BETWEEN_TRIES):
            raise _too_late(wait, finding("server-unreachable", endpoint.socket_path or endpoint.url))


class _ToOwnEngine(Connection):
    """Sends nothing to any process but the engine's, and waits for no reply past the deadline."""

    def __init__(self, endpoint: Endpoint, parent: int, deadline: float) -> None:
        super().__init__(endpoint.url, _LEAST_TIMEOUT, endpoint.api_key)
        self._endpoint, self._parent, self._deadline = endpoint, parent, deadline

    def check_peer(self) -> None:
        if not _is_listening(self._endpoint, self._parent):
            raise ConnectionRefusedError("the engine is not what listens there")

    def fetch(self, path: str, body: object = None, timeout: float | None = None) -> bytes:
        """An engine may compile its kernels for minutes on its first request."""
        return super().fetch(path, body, timeout or max(self._deadline - time.monotonic(), _LEAST_TIMEOUT))


@dataclass(frozen=True, kw_only=True)
class StartupProbe:
    """The probe of one server that is about to start."""

    expected: Expected
    endpoint: Endpoint
    deployment: Deployment
    invocation: Invocation
    """For the remedies, which speak of the checkpoint and the flags that the engine was started with."""
    doubt: str | None
    """Why a right server may give other numbers than the expected ones."""
    is_asked: bool
    passed_trial: bool
    ignored: Sequence[str]
    wait: float

    def _setup(self) -> Setup:
        deployment = self.deployment
        is_known = deployment.has_capability and deployment.origins.get("gpu") != "assumed"
        return Setup(deployment, is_known, self.endpoint.has_fp8_cache)

    def _check_hold(self, parent: int, deadline: float) -> list[Finding]:
        """Ask as any client would."""
        try:
            _ToOwnEngine(self.endpoint, parent, deadline).fetch("/v1/models")
        except NotReady as refusal:
            if hold.MESSAGE.rstrip(".") in refusal.findings[0].message:
                return []
        return [finding("clients-not-held", self.endpoint.url)]

    def _probe(self, held: Hold, parent: int, deadline: float) -> ProbeReport:
        connection = _ToOwnEngine(self.endpoint, parent, deadline)
        connection.headers = held.headers
        report = ProbeReport(
            ok=False, checkpoint=self.invocation.source, url=connection.url, positions=len(self.expected.predictions)
        )
        try:
            client = ready_client(connection, None, max(deadline - time.monotonic(), _LEAST_TIMEOUT))
            report = report.extended(self._check_hold(parent, deadline))
            return examine_server(report, client, self.expected, self._setup(), _REQUESTS_AT_ONCE)
        except EnvironmentFailure as error:
            if isinstance(error, NotReady | ServerFailed) or self.is_asked or error.findings[0].code not in _UNCLEAR:
                raise
            return report.extended(error.findings)

    def _as_evidence(self, item: Finding) -> Finding:
        if self.passed_trial and item.how_to_fix == RUN_A_TRIAL:
            item = item.with_remedy(_AFTER_A_TRIAL)
        if item.severity != "error" or self.is_asked:
            return item
        if item.code == "server-differs" and self.doubt:
            message = f"{item.message} That proves nothing here, as {self.doubt}."
            return replace(item, severity="warning", message=message)
        return replace(item, severity="warning") if item.code in _UNCLEAR else item

    def ask(self, held: Hold, parent: int, has_ended: Event) -> ProbeReport:
        """Probe the server below the process `parent` as soon as it answers. Raises CkptfixError if it does not."""
        deadline = time.monotonic() + self.wait
        while True:
            try:
                report = self._probe(held, parent, deadline)
                break
            except NotReady as error:
                if time.monotonic() > deadline or has_ended.wait(_SECONDS_BETWEEN_TRIES):
                    raise _too_late(self.wait, *error.findings) from None
        findings = fold(map(self._as_evidence, report.findings))
        doubts = [UNDECIDED] if errors(findings) != errors(report.findings) else []
        report = replace(report, findings=findings).extended(not_checked=doubts).ignoring(self.ignored)
        return replace(report, ok=not errors(report.findings)).for_invocation(self.invocation)
