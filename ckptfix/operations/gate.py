"""`serve --probe`: work out what is right before the engine starts, and hold the engine to it once it answers."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event

from ckptfix.context import Context
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.interface import Endpoint
from ckptfix.findings import CkptfixError, EnvironmentFailure, Finding, Refusal, UsageError, finding, usage_error
from ckptfix.operations.cache import Cache
from ckptfix.operations.probe import probe
from ckptfix.probe.connection import NotReady
from ckptfix.probe.expected import read_expected
from ckptfix.remedies import Invocation, as_argument, flags_of
from ckptfix.reports import ProbeReport
from ckptfix.storage.sources import PathLike, Source

_SECONDS_BETWEEN_TRIES = 1.0
_ERRORS = {kind.exit_code: kind for kind in (Refusal, UsageError, EnvironmentFailure, CkptfixError)}


def _compute(served: Source, path: Path, device: str | None, prompts: PathLike | None) -> None:
    """In a process of its own, as this one would otherwise keep part of the GPU from the engine."""
    options = [word for words in flags_of(save=path, device=device, prompts=prompts).values() for word in words]
    command = [sys.executable, "-m", "ckptfix", "probe", as_argument(served.name), *options, "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if done.returncode in _ERRORS and done.stdout:
        printed = json.loads(done.stdout)["findings"]
        raise _ERRORS[done.returncode](*(Finding(**{**item, "where": tuple(item["where"])}) for item in printed))
    if done.returncode:
        detail = f"Computing the probe's expected values ended with status {done.returncode}."
        raise EnvironmentFailure(finding("forward-failed", served.name, detail, fix="Allow it more memory."))


def expected_values(
    served: Source, cache: Cache, device: str | None, prompts: PathLike | None, context: Context
) -> Path:
    """Return the file of the checkpoint's expected values, which is computed once and kept in the cache."""
    path = cache.expected_values(served, Path(prompts).read_bytes() if prompts else b"")
    with suppress(UsageError):
        read_expected(path)
        return path
    path.unlink(missing_ok=True)
    cache.root.mkdir(parents=True, exist_ok=True)
    context.progress.note("Computing what the server should answer.")
    _compute(served, path, device, prompts)
    return path


@dataclass(frozen=True, kw_only=True)
class Gate:
    """The probe of one server that is about to start."""

    expected: Path
    endpoint: Endpoint
    deployment: Deployment
    invocation: Invocation
    """For the remedies, which speak of the checkpoint and the flags that the engine was started with."""
    wait: float

    def check_length(self, context_length: int | None) -> None:
        """Refuse now a server that would refuse the probe's prompts."""
        longest = max(map(len, read_expected(self.expected).prompts))
        if context_length is not None and context_length <= longest:
            detail = f"--probe sends prompts of {longest} tokens, and the server would take only {context_length}."
            raise usage_error("--probe", detail, "Raise the engine's --max-model-len, or give shorter --prompts.")

    def ask(self, has_ended: Event) -> ProbeReport:
        """Probe the server as soon as it answers. Raises CkptfixError if it does not, in time."""
        deadline, deployment = time.monotonic() + self.wait, self.deployment
        is_known = deployment.has_capability and deployment.origins.get("gpu") != "assumed"
        while True:
            try:
                return probe(
                    self.endpoint.url,
                    expected=self.expected,
                    gpu=deployment.gpu if is_known else None,
                    moe_backend=deployment.moe_backend,
                    kv_cache_dtype="fp8" if self.endpoint.has_fp8_cache else None,
                    api_key=self.endpoint.api_key,
                ).for_invocation(self.invocation)
            except NotReady as error:
                if time.monotonic() > deadline or has_ended.wait(_SECONDS_BETWEEN_TRIES):
                    fix = f"It had {self.wait:g} s to start. Raise --wait, if the engine's log shows it still at work."
                    raise EnvironmentFailure(*(item.with_remedy(fix) for item in error.findings)) from None
