"""What `serve` works out from tokens before the engine starts: the forward pass, and what the probe should expect."""

from dataclasses import dataclass, replace

from ckptfix.codes.entry import Severity
from ckptfix.engines import flags
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.fleet import Fleet
from ckptfix.engines.gpus import GIB
from ckptfix.engines.memory import Memory
from ckptfix.findings import Finding, errors, finding, usage_error
from ckptfix.models.model import Model
from ckptfix.operations.forward import (
    COULD_NOT_RUN,
    NO_FORWARD,
    ForwardRequest,
    not_run,
)
from ckptfix.operations.launching import flagged_tokenizer
from ckptfix.operations.loading import invocation_of, load, with_weights
from ckptfix.operations.serve_source import ServeRequest, on_this_machine, served_folder, served_stamp
from ckptfix.operations.startup_probe import StartupProbe
from ckptfix.operations.token_jobs import TokenJob, TokenResults, TokenRuns
from ckptfix.options import ConversionOptions, ServeOptions
from ckptfix.reports import ServeReport
from ckptfix.serving.endpoint import endpoint_of

_NO_PROBE = "whether the running server gives the checkpoint's numbers"
# Twice what the long prompt takes, at the published sizes.
_TOKENS_BYTES = 16 * GIB


@dataclass(frozen=True)
class TokenPlan:
    """The job for one deployment, if there is any, and what it leaves out."""

    findings: tuple[Finding, ...]
    not_checked: tuple[str, ...]
    job: TokenJob | None = None
    probes: bool = False
    doubt: str | None = None
    """Why a right server may give other numbers than the expected ones."""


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


def plan_tokens(report: ServeReport, request: ServeRequest, started: Deployment) -> TokenPlan:
    """Settle what to run through the checkpoint that the engine will load."""
    options = request.options
    findings: list[Finding] = []
    not_checked = []
    forward = None
    if options.forward is False:
        not_checked.append(NO_FORWARD)
    else:
        is_asked = bool(options.given("forward", "max_kl"))
        forward = ForwardRequest(options.device, request.prompts, options.max_kl, is_asked, is_brief=True)
    probes = options.probe is not False
    if not probes:
        not_checked.append(f"{_NO_PROBE}: --no-probe leaves that out")
    elif obstacle := endpoint_of(started).obstacle:
        findings.append(without_probe(options, obstacle))
        not_checked.append(_NO_PROBE)
        probes = False
    if options.dry_run and forward:
        not_checked.append("whether the model makes sense: a dry run runs no tokens")
    if options.dry_run or not (forward or probes):
        return TokenPlan(tuple(findings), tuple(not_checked))

    served = served_folder(report, request)
    model = load(served, headers_only=True).model
    if reason := model.architecture.why_no_modules:
        if forward:
            unrun = not_run(forward, reason, "warning")
            findings += unrun.findings
            not_checked += unrun.not_checked
            forward = None
        if probes and not request.expected:
            findings.append(without_probe(options, reason))
            not_checked.append(_NO_PROBE)
            probes = False

    reference = with_weights(request.reference) if forward and forward.takes_reference(options.min_cosine) else None
    job = TokenJob(
        served=served,
        served_stamp=served_stamp(report, request),
        source=on_this_machine(request.source) if report.target else None,
        reference=on_this_machine(reference) if reference else None,
        tokenizer=flagged_tokenizer(started),
        options=replace(options, announce=None),  # The job is pickled.
        verdict=Fleet.judge(model, started).verdict,
        forward=forward,
        wants_expected=probes and not request.expected,
        prompts=request.prompts,
    )
    return TokenPlan(tuple(findings), tuple(not_checked), job, probes, _doubt(model, started))


def fits_beside_a_trial(memory: Memory | None) -> bool:
    """A full GPU would fail a right engine. The room for the server's cache is sure to be free until it starts."""
    return memory is not None and (memory.cache_bytes or 0) >= _TOKENS_BYTES


def _with_results(report: ServeReport, job: TokenJob, results: TokenResults) -> ServeReport:
    if results.forward:
        report = results.forward.added_to(report)
    elif job.forward:
        report = report.extended(not_checked=["the forward pass: it could not be run"])
    # A check that could not run is an error only if it was asked for.
    lacks_forward = job.forward and job.forward.is_asked and not results.forward
    lacks_expected = job.options.probe and job.wants_expected and not results.expected
    severity: Severity = "error" if lacks_forward or lacks_expected else "warning"
    failure = [replace(item, severity=severity) if item.code in COULD_NOT_RUN else item for item in results.failure]
    return report.extended(failure).ignoring(job.options.ignore)


def check_tokens(
    report: ServeReport, plan: TokenPlan, runs: TokenRuns, request: ServeRequest, started: Deployment
) -> tuple[ServeReport, StartupProbe | None]:
    """Return the report with the forward pass in it, and the probe, if there is to be one."""
    options = request.options
    report = report.extended(plan.findings, plan.not_checked)
    if plan.job is None:
        return report, None
    results = runs.start(plan.job)()
    report = _with_results(report, plan.job, results)
    if errors(report.findings) or not plan.probes:
        return report, None

    expected = request.expected or results.expected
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
        endpoint=endpoint_of(started),
        deployment=started,
        invocation=invocation_of(plan.job.served, None, ConversionOptions(), started),
        doubt=plan.doubt,
        is_asked=bool(options.probe),
        passed_trial=report.trial is not None and (report.trial.ok or report.trial.chosen is not None),
        ignored=options.ignore,
        wait=options.wait,
    )
