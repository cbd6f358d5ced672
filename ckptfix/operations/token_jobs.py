"""Run the tokens of `serve` in a child process, and keep the results, so that a second start runs none."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ckptfix import __version__
from ckptfix.context import Context
from ckptfix.engines.prediction import Verdict
from ckptfix.findings import EnvironmentFailure, Finding, Refusal, failures
from ckptfix.live.expected import Expected
from ckptfix.operations.cache import digest
from ckptfix.operations.forward import (
    COULD_NOT_RUN,
    ForwardCheck,
    ForwardRequest,
    check_forward,
    original_reading,
)
from ckptfix.operations.loading import load, load_reference
from ckptfix.operations.probe import expected_of
from ckptfix.operations.serve_source import ServeRequest
from ckptfix.options import ServeOptions
from ckptfix.serving.child import started_in_child
from ckptfix.storage.sources import Folder, Source


@dataclass(frozen=True)
class TokenResults:
    """Each is None where it was not wanted, or could not be had."""

    forward: ForwardCheck | None = None
    expected: Expected | None = None
    failure: tuple[Finding, ...] = ()
    """Why one could not."""


@dataclass(frozen=True, kw_only=True)
class TokenJob:
    """The checkpoint that the engine will load, and what to run through it."""

    served: Folder
    served_stamp: str
    source: Folder | None
    """What it was converted from."""
    reference: Folder | None
    tokenizer: Folder | None
    """The one that the engine's flags bring."""
    options: ServeOptions
    verdict: Verdict
    forward: ForwardRequest | None
    wants_expected: bool
    prompts: list[Any] | None

    def passes(self, forward: ForwardCheck | None) -> bool:
        return forward is None or not failures(forward.findings, self.options.ignore)

    def __call__(self, context: Context) -> TokenResults:
        reading = load(self.served, None if self.source else self.options.source_gate_up)
        sources: list[Source] = [folder for folder in (self.tokenizer, self.served) if folder]
        forward = None
        if self.forward:
            reference = load_reference(self.reference) if self.reference else None
            original = original_reading(self.source, self.options) if self.source else None
            forward = check_forward(reading, reference, sources, self.forward, self.verdict, context, original)
        if not (self.wants_expected and self.passes(forward)):
            return TokenResults(forward)
        context.progress.note("Computing what the server should answer.")
        try:
            return TokenResults(forward, expected_of(reading, sources, self.prompts, self.options.device, context)[0])
        except (Refusal, EnvironmentFailure) as error:
            return TokenResults(forward, failure=error.findings)


class TokenRuns(ExitStack):
    """Gives each job's results. A job can be started ahead, and is stopped if its results are never asked for."""

    def __init__(self, request: ServeRequest, context: Context) -> None:
        super().__init__()
        self._request, self._context = request, context
        self._running: dict[tuple[str, str], Callable[[], TokenResults]] = {}

    def _names(self, job: TokenJob) -> tuple[str, str]:
        """Name the forward pass's result and the expected values, by all that decides each."""
        request, verdict = self._request, job.verdict
        facts = {
            "prompts": job.prompts,
            "order": job.options.source_gate_up,
            "ckptfix": __version__,
            "served": job.served_stamp,
            "tokenizer": job.tokenizer.stamp() if job.tokenizer else None,
        }
        forward = digest(
            **facts,
            compared=request.reference.stamp() if job.reference and request.reference else None,
            source=request.source.stamp(),
            max_kl=job.options.max_kl,
            rounded=[verdict.quantizes_expert_inputs, verdict.quantized_linear_inputs, verdict.quantizes_kv_cache],
        )
        return f"{forward}.forward", f"{digest(**facts)}.expected"

    def _completed(self, kept: TokenResults, rest: Callable[[], TokenResults], names: tuple[str, str]) -> TokenResults:
        try:
            new = rest()
        except EnvironmentFailure as error:
            if error.findings[0].code not in COULD_NOT_RUN:
                raise
            return replace(kept, failure=error.findings)
        if new.forward and new.forward.summary:
            self._request.cache.keep_result(names[0], new.forward)
        if new.expected:
            self._request.cache.keep_result(names[1], new.expected)
        return TokenResults(kept.forward or new.forward, kept.expected or new.expected, new.failure)

    def start(self, job: TokenJob) -> Callable[[], TokenResults]:
        """Start what the cache lacks of the job, in place of any other job, and return what waits for the results."""
        forward_name, expected_name = names = self._names(job)
        if names in self._running:
            return self._running[names]
        self.close()
        cache = self._request.cache
        kept = TokenResults(
            cache.recall_result(forward_name, ForwardCheck) if job.forward else None,
            cache.recall_result(expected_name, Expected) if job.wants_expected else None,
        )
        left = replace(
            job, forward=None if kept.forward else job.forward, wants_expected=job.wants_expected and not kept.expected
        )
        if job.passes(kept.forward) and (left.forward or left.wants_expected):
            rest = self.enter_context(started_in_child(left, self._context))
            self._running = {names: partial(self._completed, kept, rest, names)}
        else:
            self._running = {names: lambda: kept}
        return self._running[names]
