"""What `serve` works out from tokens before the engine starts: the forward pass, and what the probe should expect.

Both run in a child process, and are kept in the cache, so that a second start repeats neither.
"""

from dataclasses import dataclass, replace
from typing import Any

from ckptfix import __version__
from ckptfix.codes.entry import Severity
from ckptfix.context import Context
from ckptfix.engines import flags
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.fleet import Fleet
from ckptfix.engines.prediction import Verdict
from ckptfix.findings import EnvironmentFailure, Finding, Refusal, errors, failures, finding, usage_error
from ckptfix.live.expected import Expected
from ckptfix.models.model import Model
from ckptfix.operations.cache import digest
from ckptfix.operations.forward import (
    COULD_NOT_RUN,
    NO_FORWARD,
    ForwardCheck,
    ForwardRequest,
    check_forward,
    not_run,
    original_reading,
)
from ckptfix.operations.launching import flagged_tokenizer
from ckptfix.operations.loading import invocation_of, load, load_reference, with_weights
from ckptfix.operations.probe import expected_of
from ckptfix.operations.serve_source import ServeRequest, on_this_machine, served_folder, served_stamp
from ckptfix.operations.startup_probe import StartupProbe
from ckptfix.options import ConversionOptions, ServeOptions
from ckptfix.reports import ServeReport
from ckptfix.serving.child import call_in_child
from ckptfix.serving.endpoint import endpoint_of
from ckptfix.storage.sources import Folder, Source

_NO_PROBE = "whether the running server gives the checkpoint's numbers"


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


def _names(job: TokenJob, served: str, request: ServeRequest) -> tuple[str, str]:
    """Name the forward pass's result and the expected values, by all that decides each."""
    facts = {"prompts": job.prompts, "order": job.options.source_gate_up, "ckptfix": __version__, "served": served}
    facts["tokenizer"] = job.tokenizer.stamp() if job.tokenizer else None
    verdict = job.verdict
    forward = digest(
        **facts,
        compared=request.reference.stamp() if job.reference and request.reference else None,
        source=request.source.stamp(),
        max_kl=job.options.max_kl,
        rounded=[verdict.quantizes_expert_inputs, verdict.quantized_linear_inputs, verdict.quantizes_kv_cache],
    )
    return f"{forward}.forward", f"{digest(**facts)}.expected"


def _token_results(job: TokenJob, served: str, request: ServeRequest, context: Context) -> TokenResults:
    """Return what the job asks for, from the cache where it can."""
    if not (job.forward or job.wants_expected):
        return TokenResults()
    cache = request.cache
    forward_name, expected_name = _names(job, served, request)
    forward = cache.recall_result(forward_name, ForwardCheck) if job.forward else None
    expected = cache.recall_result(expected_name, Expected) if job.wants_expected else None
    left = replace(job, forward=None if forward else job.forward, wants_expected=job.wants_expected and not expected)
    if not (job.passes(forward) and (left.forward or left.wants_expected)):
        return TokenResults(forward, expected)
    try:
        new = call_in_child(left, context)
    except EnvironmentFailure as error:
        if error.findings[0].code not in COULD_NOT_RUN:
            raise
        return TokenResults(forward, expected, error.findings)
    if new.forward and new.forward.summary:
        cache.keep_result(forward_name, new.forward)
    if new.expected:
        cache.keep_result(expected_name, new.expected)
    return TokenResults(forward or new.forward, expected or new.expected, new.failure)


def without_probe(options: ServeOptions, reason: str) -> Finding:
    """Say that the probe cannot run. Raises UsageError if it was asked for."""
    if options.probe or options.expected is not None:
        raise usage_error("--probe", f"--probe cannot run: {reason}.", "Change that, or pass --no-probe.")
    return finding("check-not-run", "--probe", f"The probe will not run: {reason}.")


def _doubt(model: Model, started: Deployment) -> str | None:
    is_dense = all(matrix.is_dense for matrix in model.matrices.values())
    if is_dense and flags.choice(started.engine_flags, "--quantization"):
        return "--quantization has the engine quantize the weights as it loads them"
    return endpoint_of(started).doubt


def _run_tokens(
    report: ServeReport, request: ServeRequest, job: TokenJob, context: Context
) -> tuple[ServeReport, Expected | None]:
    results = _token_results(job, served_stamp(report, request), request, context)
    expected = request.expected or results.expected
    if results.forward:
        report = results.forward.added_to(report)
    elif job.forward:
        report = report.extended(not_checked=["the forward pass: it could not be run"])
    # A check that could not run is an error only if it was asked for.
    lacks_forward = job.forward and job.forward.is_asked and not results.forward
    severity: Severity = "error" if lacks_forward or (request.options.probe and not expected) else "warning"
    failure = [replace(item, severity=severity) if item.code in COULD_NOT_RUN else item for item in results.failure]
    return report.extended(failure).ignoring(request.options.ignore), expected


def check_tokens(
    report: ServeReport, request: ServeRequest, started: Deployment, context: Context
) -> tuple[ServeReport, StartupProbe | None]:
    """Run the forward pass on what the engine will load, and return the probe, if there is to be one."""
    options = request.options
    endpoint = endpoint_of(started)
    forward = None
    if options.forward is False:
        report = report.extended(not_checked=[NO_FORWARD])
    else:
        is_asked = bool(options.given("forward", "max_kl"))
        forward = ForwardRequest(options.device, request.prompts, options.max_kl, is_asked, is_brief=True)
    probes = options.probe is not False
    if not probes:
        report = report.extended(not_checked=[f"{_NO_PROBE}: --no-probe leaves that out"])
    elif endpoint.obstacle:
        report = report.extended([without_probe(options, endpoint.obstacle)], [_NO_PROBE])
        probes = False
    if options.dry_run and forward:
        report = report.extended(not_checked=["whether the model makes sense: a dry run runs no tokens"])
    if options.dry_run or not (forward or probes):
        return report, None

    served = served_folder(report, request)
    model = load(served, headers_only=True).model
    if reason := model.architecture.why_no_modules:
        if forward:
            report = not_run(forward, reason, "warning").added_to(report)
            forward = None
        if probes and not request.expected:
            report = report.extended([without_probe(options, reason)], [_NO_PROBE])
            probes = False

    reference = with_weights(request.reference) if forward and forward.takes_reference(options.min_cosine) else None
    job = TokenJob(
        served=served,
        source=on_this_machine(request.source) if report.target else None,
        reference=on_this_machine(reference) if reference else None,
        tokenizer=flagged_tokenizer(started),
        options=replace(options, announce=None),  # The job is pickled.
        verdict=Fleet.judge(model, started).verdict,
        forward=forward,
        wants_expected=probes and not request.expected,
        prompts=request.prompts,
    )
    report, expected = _run_tokens(report, request, job, context)
    if errors(report.findings) or not probes:
        return report, None

    if expected is None:
        reason = "what the server should answer could not be computed"
        return report.extended([without_probe(options, reason)], [_NO_PROBE]), None
    longest = max(map(len, expected.prompts))
    allowed = report.memory.context_length if report.memory else None
    if allowed and allowed <= longest:
        reason = f"it sends prompts of {longest} tokens, and the server will take only {allowed}"
        return report.extended([without_probe(options, reason)], [_NO_PROBE]), None
    return report, StartupProbe(
        expected=expected,
        endpoint=endpoint,
        deployment=started,
        invocation=invocation_of(served, None, ConversionOptions(), started),
        doubt=_doubt(model, started),
        is_asked=bool(options.probe),
        passed_trial=report.trial is not None and (report.trial.ok or report.trial.chosen is not None),
        ignored=options.ignore,
        wait=options.wait,
    )
