"""`ckptfix.probe`: say whether a running server gives the numbers of the checkpoint's own weights."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckptfix.context import Context, working
from ckptfix.engines.registry import ENGINES, engine_for
from ckptfix.engines.resolution import options_for_server, resolve_deployment
from ckptfix.findings import Finding, Refusal, environment_failures, errors, finding, fold, usage_error
from ckptfix.forward import choose_device
from ckptfix.forward.prompts import choose_prompts, read_prompts
from ckptfix.mappers.reading import Reading
from ckptfix.operations.forward import why_tokens_cannot_run
from ckptfix.operations.loading import load
from ckptfix.operations.options import check_report_path, gate_up_option
from ckptfix.probe.client import Client
from ckptfix.probe.connection import Connection, ReplyNotFinite
from ckptfix.probe.discovery import connect
from ckptfix.probe.expected import Expected, is_replaceable, read_expected, write_expected
from ckptfix.probe.judgement import Setup, blamed, judge, judge_decoding
from ckptfix.remedies import Invocation, flags_of
from ckptfix.reports import ProbeReport
from ckptfix.reports.page import write_page
from ckptfix.storage.locating import locate, notes_on
from ckptfix.storage.sources import PathLike, Source

if TYPE_CHECKING:
    from ckptfix.forward.perplexity import Losses

LONGEST_WAIT = 7 * 86400
_DECODE_PROMPT, _DECODE_STEPS = 16, 32
_FEWEST_POSITIONS, _MOST_TOKENS = 16, 8192
_NOT_CHECKED = "long contexts and large batches, for which the server may choose other kernels"


def _check_roles(url: object, ckpt: object, save: object, expected: object) -> None:
    forms = "Run: ckptfix probe URL CKPT, or ckptfix probe CKPT --save FILE and then ckptfix probe URL --expected FILE"
    if expected is not None and (ckpt is not None or save is not None):
        raise usage_error("--expected", "--expected stands in for CKPT, and goes with neither it nor --save.", forms)
    if ckpt is None and expected is None:
        raise usage_error("CKPT", "The probe needs CKPT or --expected to know what is right.", forms)
    if url is None and save is None:
        raise usage_error("URL", "The probe needs a URL such as http://localhost:8000, or --save.", forms)


def _check_seconds(option: str, value: float, least: float) -> None:
    if not (isinstance(value, int | float) and least <= value <= LONGEST_WAIT):
        raise usage_error(option, f"{option} must be from {least:g} to {LONGEST_WAIT} seconds.")


def _check_save_path(path: Path) -> None:
    """Refuse a bad path before the forward pass, which may take minutes."""
    if path.is_dir() or not path.parent.is_dir():
        raise usage_error("--save", f"{path} is a folder, or is in none.", "Name a file in a folder that exists.")
    if path.exists() and not is_replaceable(path):
        raise usage_error("--save", f"{path} exists, and holds no expected values.", "Name a new file.")


def _setup(connection: Connection, gpu: str | None, moe_backend: str | None, kv_cache_dtype: str | None) -> Setup:
    cache = str(kv_cache_dtype or "auto").lower()
    if cache not in ("auto", "bfloat16", "float16", "fp8", "fp8_e4m3"):
        raise usage_error("--kv-cache-dtype", f"--kv-cache-dtype is {cache[:40]!r}; it must be auto, bfloat16 or fp8.")
    deployment = resolve_deployment({"gpu": gpu, "moe_backend": moe_backend, "vllm": "none"})
    # This machine's GPU says nothing of a server elsewhere.
    is_known = deployment.was_given("gpu") or (deployment.origins["gpu"] == "detected" and connection.is_local)
    return Setup(engine_for(deployment), deployment, gpu_is_known=is_known, fp8_cache=cache.startswith("fp8"))


def expected_of(
    reading: Reading, sources: list[Source], entries: list[Any] | None, device: str | None, context: Context
) -> tuple[Expected, "Losses"]:
    """Compute what a server of this checkpoint should answer, with the tokenizer of the first source that has one."""
    if reason := why_tokens_cannot_run(reading.model):
        detail = f"{reason}, so it cannot compute what is right."
        raise Refusal(finding("forward-failed", "model_type", detail, fix="Check the server's answers yourself."))
    chosen = choose_device(device)
    from ckptfix.probe.computing import compute_expected

    tokens = choose_prompts(entries, sources, reading.model.architecture.number("vocab_size"), _MOST_TOKENS)
    if sum(tokens.lengths) - len(tokens.ids) < _FEWEST_POSITIONS:
        detail = f"The prompts have too few tokens to tell noise from a fault; give over {_FEWEST_POSITIONS}."
        raise usage_error("--prompts", detail)
    return compute_expected(reading.model, sources[-1].name, tokens, chosen, context.team, context.progress)


def _compute(
    source: Source, gate_up: str | None, device: str | None, prompts: PathLike | None, context: Context
) -> tuple[Expected, float | None, list[Finding]]:
    """The expected values, the perplexity, and what that says of the checkpoint itself."""
    order, entries = gate_up_option(gate_up, "--source-gate-up"), read_prompts(prompts)
    chosen = choose_device(device)
    from ckptfix.forward.garbage import Judge
    from ckptfix.forward.outcome import Setting
    from ckptfix.forward.runner import computing

    folder = source.download()
    reading = load(folder, order)
    expected, losses = expected_of(reading, [folder], entries, chosen, context)
    vocabulary = reading.model.architecture.number("vocab_size")
    built_in = losses.prompts if entries is None else choose_prompts(None, [folder], vocabulary)
    with computing(context.team):
        findings = Judge(reading, built_in, Setting(chosen, context.team, context.progress)).alone(losses)
    return expected, losses.perplexity(), findings


def examine_server(report: ProbeReport, client: Client, expected: Expected, setup: Setup) -> ProbeReport:
    """Ask the server, and return the report with its verdict."""
    url = client.connection.url
    report = replace(
        report, model=client.connection.quoted(client.model), engine=client.engine, server_version=client.version()
    )
    setup = replace(setup, engine=ENGINES[client.engine])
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
            report, findings = replace(report, agreement=agreement), findings + more
    except ReplyNotFinite:
        suspect = setup.likely_fault(expected)
        findings = [blamed("server-not-finite", url, "The server computes NaN or infinity.", suspect)]
    return replace(
        report, ok=not errors(findings), findings=fold([*report.findings, *findings]), not_checked=(_NOT_CHECKED,)
    )


def probe(
    url: str | None = None,
    ckpt: PathLike | None = None,
    *,
    save: PathLike | None = None,
    expected: PathLike | None = None,
    wait: float = 0,
    timeout: float = 120,
    model: str | None = None,
    gpu: str | None = None,
    moe_backend: str | None = None,
    kv_cache_dtype: str | None = None,
    source_gate_up: str | None = None,
    device: str | None = None,
    prompts: PathLike | None = None,
    workers: int | None = None,
    api_key: str | None = None,
    report: PathLike | None = None,
) -> ProbeReport:
    """Check the server at `url` against `ckpt` or the file `expected`, with the options of `ckptfix probe`.

    A wrong server is a report whose `ok` is false. Wrong usage, and a server that does not answer as one should,
    raise CkptfixError.
    """
    if ckpt is None and expected is None and url is not None and "://" not in os.fspath(url):
        url, ckpt = None, url  # As on the command line, where CKPT may be the only argument.
    _check_roles(url, ckpt, save, expected)
    _check_seconds("--wait", wait, 0)
    _check_seconds("--timeout", timeout, 0.01)
    for option, value in (("--prompts", prompts), ("--device", device), ("--source-gate-up", source_gate_up)):
        if expected is not None and value is not None:
            raise usage_error(option, f"{option} is for computing the expected values, which --expected already has.")
    connection = None if url is None else Connection(str(url), timeout, api_key)
    setup = connection and _setup(connection, gpu, moe_backend, kv_cache_dtype)
    with working(ckpt or expected, workers) as context:
        source = None if ckpt is None else locate(ckpt)
        address = connection.url if connection else None
        result = ProbeReport(ok=False, checkpoint=source.name if source else "", url=address)
        check_report_path(report, source)
        if save is not None:
            _check_save_path(Path(save))
        if connection and source and not (wait or save):
            connect(connection, model, 0, context.progress)  # A wrong URL or key should not cost a forward pass.
        try:
            if source:
                values, perplexity, findings = _compute(source, source_gate_up, device, prompts, context)
                result = replace(result, perplexity=perplexity, findings=fold(findings))
            else:
                values = read_expected(Path(expected or ""))
            if errors(result.findings):  # A server that gave these numbers would be faithful, and of no use.
                raise Refusal(*result.findings)
        except Refusal as refusal:
            result = replace(result, findings=refusal.findings, not_checked=("any server: nothing says what is right",))
        else:
            result = replace(result, checkpoint=values.checkpoint, positions=len(values.predictions))
            if save is not None:
                with environment_failures(save):
                    write_expected(values, Path(save))
                result = replace(result, saved=os.fspath(save))
            if connection and setup:
                result = examine_server(result, connect(connection, model, wait, context.progress), values, setup)
            else:
                result = replace(result, ok=True, not_checked=("any server: no URL was given",))
        if source:  # Saved values name a checkpoint that may be on another machine.
            engine = options_for_server(result.engine, result.server_version)
            flags = flags_of(**engine, gpu=gpu, moe_backend=moe_backend, source_gate_up=source_gate_up)
            result = result.extended(notes_on(source)).for_invocation(
                Invocation(source=source.name, shared_flags=flags)
            )
        if report is not None:
            write_page(result, Path(report))
    return result
