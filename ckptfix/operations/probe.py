"""`ckptfix.probe`: say whether a running server gives the numbers of the checkpoint's own weights."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckptfix.context import Context, Team, working
from ckptfix.engines.resolution import options_for_server, resolve_deployment
from ckptfix.findings import (
    EnvironmentFailure,
    Finding,
    Refusal,
    environment_failures,
    errors,
    finding,
    fold,
    usage_error,
)
from ckptfix.forward import choose_device
from ckptfix.forward.prompts import prompts_for, read_prompts
from ckptfix.live.clients import Client, connect
from ckptfix.live.connection import Connection, NotReady, ReplyNotFinite, ServerFailed
from ckptfix.live.expected import Expected, LongPrompt, Top, is_replaceable, read_expected, write_expected
from ckptfix.live.judgement import Setup, judge, judge_decoding, judge_long_prompt
from ckptfix.mappers.reading import Reading
from ckptfix.operations.loading import check_report_path, load
from ckptfix.options import ProbeOptions
from ckptfix.remedies import Invocation
from ckptfix.reports import ProbeReport
from ckptfix.reports.page import write_page
from ckptfix.storage.locating import locate, notes_on
from ckptfix.storage.sources import Source

if TYPE_CHECKING:
    from ckptfix.forward.outcome import Losses

_DECODE_PROMPT, _DECODE_STEPS = 16, 32
_SPARE_CONTEXT = 8
_FEWEST_POSITIONS, _MOST_TOKENS = 16, 8192


def _check_save_path(path: Path) -> None:
    """Refuse a bad path before the forward pass, which may take minutes."""
    if path.is_dir() or not path.parent.is_dir():
        raise usage_error("--save", f"{path} is a folder, or is in none.", "Name a file in a folder that exists.")
    if path.exists() and not is_replaceable(path):
        raise usage_error("--save", f"{path} exists, and holds no expected values.", "Name a new file.")


def _setup(connection: Connection, options: ProbeOptions) -> Setup:
    deployment = resolve_deployment({"gpu": options.gpu, "moe_backend": options.moe_backend, "vllm": "none"})
    # This machine's GPU says nothing of a server elsewhere.
    is_known = deployment.was_given("gpu") or (deployment.origins["gpu"] == "detected" and connection.is_local)
    has_fp8_cache = str(options.kv_cache_dtype).startswith("fp8")
    return Setup(deployment, gpu_is_known=is_known, fp8_cache=has_fp8_cache)


def expected_of(
    reading: Reading, sources: list[Source], entries: list[Any] | None, device: str | None, context: Context
) -> tuple[Expected, "Losses"]:
    """Compute what a server of this checkpoint should answer, with the tokenizer of the first source that has one."""
    if reason := reading.model.architecture.why_no_modules:
        detail = f"No tokens can run, so what is right is not known: {reason}."
        raise Refusal(finding("forward-failed", "model_type", detail, fix="Check the server's answers yourself."))
    chosen = choose_device(device)
    from ckptfix.live.computing import compute_expected

    tokens = prompts_for(reading.model.architecture, entries, sources, _MOST_TOKENS)
    if sum(tokens.lengths) - len(tokens.ids) < _FEWEST_POSITIONS:
        detail = f"The prompts have too few tokens to tell noise from a fault; give over {_FEWEST_POSITIONS}."
        raise usage_error("--prompts", detail)
    return compute_expected(reading.model, sources[-1].name, tokens, chosen, context.team, context.progress)


def _compute(source: Source, options: ProbeOptions, context: Context) -> tuple[Expected, float | None, list[Finding]]:
    """Return the expected values, the perplexity, and what that says of the checkpoint itself."""
    entries = read_prompts(options.prompts)
    device = choose_device(options.device)
    from ckptfix.forward import Setting
    from ckptfix.forward.garbage import Judge
    from ckptfix.forward.runner import computing

    folder = source.download()
    reading = load(folder, options.source_gate_up)
    expected, losses = expected_of(reading, [folder], entries, device, context)
    built_in = losses.prompts if entries is None else prompts_for(reading.model.architecture, None, [folder])
    with computing(context.team):
        findings = Judge(reading, built_in, Setting(device, context.team, context.progress)).alone(losses)
    return expected, losses.perplexity(), findings


def _with_expected(
    report: ProbeReport, source: Source | None, options: ProbeOptions, context: Context
) -> tuple[ProbeReport, Expected | None]:
    """Compute or read what is right, and save it if that is asked for. None where the checkpoint is at fault."""
    try:
        if source:
            expected, perplexity, findings = _compute(source, options, context)
            report = replace(report, perplexity=perplexity, findings=fold(findings))
        else:
            expected = read_expected(Path(options.expected or ""))
        if errors(report.findings):  # A server that gave these numbers would be faithful, and of no use.
            raise Refusal(*report.findings)
    except Refusal as refusal:
        return replace(report, findings=refusal.findings, not_checked=("any server: nothing says what is right",)), None
    if options.save is not None:
        with environment_failures(options.save):
            write_expected(expected, Path(options.save))
        report = replace(report, saved=os.fspath(options.save))
    return replace(report, checkpoint=expected.checkpoint, positions=len(expected.predictions)), expected


def _read_far(client: Client, long: LongPrompt, team: Team) -> list[Top]:
    """Ask for one token after each length that the server takes. A whole prompt's logits could fill its GPU."""

    def predict(length: int) -> Top:
        return client.generate(long.ids[:length], 1)[1][0]

    served: list[Top] = []
    for lengths in long.lengths:
        if client.context and lengths[-1] + _SPARE_CONTEXT > client.context:
            break
        try:
            served += team.map(predict, lengths)
        except EnvironmentFailure as error:
            if isinstance(error, NotReady | ServerFailed) or error.findings[0].code != "server-refused":
                raise
            break  # It has not said how long its context is, or a gateway has a limit of its own.
    return served


def examine_server(
    report: ProbeReport, client: Client, expected: Expected, setup: Setup, at_once: int = 1
) -> ProbeReport:
    """Ask the server, and return the report with its verdict. It gets so many of the long prompts at once."""
    url = client.connection.url
    report = replace(
        report, model=client.connection.quoted(client.model), engine=client.engine, server_version=client.version()
    )
    try:
        served = [top for prompt in expected.prompts for top in client.read(prompt)]
        agreement, findings = judge(expected, served, setup, url)
        report = replace(report, agreement=agreement)
        if not errors(findings):
            # Generating takes other kernels than reading a prompt, which has just been found right.
            start = expected.prompts[0][:_DECODE_PROMPT]
            tokens, generated = client.generate(start, _DECODE_STEPS)
            read = client.read(start + tokens)[len(start) - 1 :]
            agreement, more = judge_decoding(expected, agreement, generated, read, url)
            report = replace(report, agreement=agreement)
            findings = findings + more
        if not errors(findings) and expected.long_prompt:
            far = _read_far(client, expected.long_prompt, Team(at_once))
            agreement, more = judge_long_prompt(expected, agreement, far, url)
            report = replace(report, agreement=agreement)
            findings = findings + more
    except ReplyNotFinite:
        findings = [finding("server-not-finite", url, "The server computes NaN or infinity.")]
    longest = (report.agreement and report.agreement.longest_prompt) or max(map(len, expected.prompts))
    not_checked = (
        f"contexts past {longest:,} tokens and large batches, for which the server may choose other kernels",
    )
    return replace(
        report, ok=not errors(findings), findings=fold([*report.findings, *findings]), not_checked=not_checked
    )


def run_probe(options: ProbeOptions) -> ProbeReport:
    """Check the server at `url` against `ckpt` or the file `expected`, with the options of `ckptfix probe`.

    A wrong server is a report whose `ok` is false. Wrong usage, and a server that does not answer as one should,
    raise CkptfixError.
    """
    connection = None if options.url is None else Connection(str(options.url), options.timeout, options.api_key)
    setup = _setup(connection, options) if connection else None
    with working(options.ckpt or options.expected, options.workers) as context:
        source = None if options.ckpt is None else locate(options.ckpt)
        check_report_path(options.report, source)
        if options.save is not None:
            _check_save_path(Path(options.save))
        if connection and source and not (options.wait or options.save):
            connect(
                connection, options.model, 0, context.progress
            )  # A wrong URL or key should not cost a forward pass.

        report = ProbeReport(
            ok=False, checkpoint=source.name if source else "", url=connection.url if connection else None
        )
        report, expected = _with_expected(report, source, options, context)
        if expected and connection and setup:
            client = connect(connection, options.model, options.wait, context.progress)
            report = examine_server(report, client, expected, setup)
        elif expected:
            report = replace(report, ok=True, not_checked=("any server: no URL was given",))

        if source:  # Saved values name a checkpoint that may be on another machine.
            repeated = options_for_server(report.engine, report.server_version)
            repeated |= options.given("gpu", "moe_backend", "source_gate_up")
            report = report.extended(notes_on(source)).for_invocation(Invocation(source=source.name, options=repeated))
        if options.report is not None:
            write_page(report, Path(options.report), options.command("probe"))
    return report
