"""ckptfix probe"""

from typing import Annotated

from ckptfix.cli import options
from ckptfix.cli.options import option, place
from ckptfix.cli.output import Screen, emit
from ckptfix.engines.deployment import ENGINE_TITLES
from ckptfix.reports import ProbeReport
from ckptfix.reports.behaviour import ServerAgreement
from ckptfix.reports.words import counted, tally

EXAMPLES = """\b
Examples:
  ckptfix probe http://localhost:8000 ./served
  ckptfix probe ./served --save expected.json
  ckptfix probe http://localhost:8000 --expected expected.json --wait 600

An API key is read from CKPTFIX_API_KEY or VLLM_API_KEY."""


def show_agreement(screen: Screen, agreement: ServerAgreement, positions: int) -> None:
    """Print the server's distances from the checkpoint's weights, beside their limits."""
    measured = agreement.figures()
    screen.line()
    screen.line(
        ("Against the checkpoint's weights", "bold"),
        f": {counted(positions, 'position')}, top-1 agreement {agreement.top1_agreement:.0%}",
    )
    screen.table(
        ("distance", "nats", f"limit ({agreement.arithmetic})"),
        [(name, f"{found:.3f}", f"{limit:.3f}") for name, found, limit in measured],
        styles=["red" if found > limit else "" for _, found, limit in measured],
    )


def _show(screen: Screen, report: ProbeReport) -> None:
    screen.paragraph(report.checkpoint, "Checkpoint  ")
    facts = (
        report.url,
        report.model and f"model {report.model}",
        report.server_version and f"{ENGINE_TITLES[report.engine or '']} {report.server_version}",
    )
    screen.paragraph(", ".join(filter(None, facts)), "Server      ")
    screen.paragraph(report.saved or "", "Saved       ")
    screen.paragraph("" if report.perplexity is None else f"{report.perplexity:.4g}", "Perplexity  ")
    if report.agreement:
        show_agreement(screen, report.agreement, report.positions)
    screen.findings(report.findings)
    found = tally(report)
    if not report.ok:
        screen.verdict(False, f"FAILED: {found}.")
    elif report.url is None:
        screen.verdict(True, f"Saved the expected values for {counted(report.positions, 'position')}. Use them with:")
        screen.command(["ckptfix", "probe", "URL", "--expected", report.saved or ""])
    else:
        screen.not_checked(report)
        screen.verdict(True, "OK: the server gives the checkpoint's numbers" + (f"; {found}." if found else "."))


def command(
    url: Annotated[str | None, place("[URL]", "The server, such as http://localhost:8000.")] = None,
    ckpt: Annotated[str | None, place("[CKPT]", "The checkpoint that it serves: a folder or a Hub id.")] = None,
    save: Annotated[str | None, option("--save", "FILE", "Write the expected values; needs no server.")] = None,
    expected: Annotated[
        str | None, option("--expected", "FILE", "Use saved values; needs no weights and no torch.")
    ] = None,
    wait: Annotated[float, option("--wait", "SECONDS", "Keep trying a server that is still starting.")] = 0,
    timeout: Annotated[float, option("--timeout", "SECONDS", "For each request. Default: 120.")] = 120,
    model: Annotated[str | None, option("--model", "NAME", "Which model, if the server has several.")] = None,
    gpu: Annotated[
        str | None, option("--gpu", "NAME", "The server's GPU. Default: the one present, for a local server.")
    ] = None,
    moe_backend: options.MoeBackend = None,
    kv_cache_dtype: Annotated[
        str | None, option("--kv-cache-dtype", "TYPE", "The engine's --kv-cache-dtype, if any.", ("auto", "fp8"))
    ] = None,
    source_gate_up: options.SourceGateUp = None,
    device: options.Device = None,
    prompts: options.Prompts = None,
    workers: options.Workers = None,
    report: options.Page = None,
    as_json: options.Json = False,
) -> None:
    """Check that a running server gives the checkpoint's numbers."""
    from ckptfix.operations.probe import probe  # HTTP and TLS would slow the start of every other command.

    result = probe(
        url,
        ckpt,
        save=save,
        expected=expected,
        wait=wait,
        timeout=timeout,
        model=model,
        gpu=gpu,
        moe_backend=moe_backend,
        kv_cache_dtype=kv_cache_dtype,
        source_gate_up=source_gate_up,
        device=device,
        prompts=prompts,
        workers=workers,
        report=report,
    )
    emit(result, as_json, _show)
