"""ckptfix verify"""

from typing import Annotated

from ckptfix.cli import options
from ckptfix.cli.comparison_view import show_comparison
from ckptfix.cli.forward_view import show_forward
from ckptfix.cli.options import option, place
from ckptfix.cli.output import Screen, emit
from ckptfix.cli.serving_view import show_commands, show_how_to_serve, show_memory
from ckptfix.operations.verify import verify
from ckptfix.reports import VerifyReport
from ckptfix.reports.words import describe_deployment, describe_mending, describe_verdict

EXAMPLES = """\b
Examples:
  ckptfix verify ./served
  ckptfix verify ./served --reference ./bf16 --report report.html
  ckptfix verify ./served --no-forward
  ckptfix verify org/model --quick --gpu b200 --tp 8
  ckptfix verify ./served --gpu l40s -- -tp 2 --kv-cache-dtype fp8
  ckptfix verify ./export --vllm none"""


def _show(screen: Screen, report: VerifyReport) -> None:
    screen.paragraph(report.checkpoint, "Checkpoint  ")
    screen.paragraph(report.reference or "", "Reference   ")
    screen.paragraph(describe_deployment(report.deployment), "Deployment  ")
    if len(report.fleet) < 2:
        screen.paragraph(report.kernel or "", "MoE kernel  ")
    show_memory(screen, report)
    show_comparison(screen, report.comparison)
    show_forward(screen, report.forward)
    screen.findings(report.findings)
    screen.not_checked(report)
    if report.ok and report.deployment.has_engine and report.serve:
        show_how_to_serve(screen, report, describe_verdict(report))
    elif report.remedy:
        screen.verdict(False, f"{describe_verdict(report)} {describe_mending(report.remedy)}")
        if report.remedy.target is None:
            show_commands(screen, report)
        else:
            screen.command(report.remedy.command)
    else:
        screen.verdict(report.ok, describe_verdict(report))


def command(
    ckpt: Annotated[str, place("CKPT")],
    engine_flags: options.EngineFlags = None,
    reference: Annotated[str | None, option("--reference", "REF", "Compare every weight with this checkpoint.")] = None,
    vllm: options.Vllm = None,
    sglang: options.Sglang = None,
    gpu: options.Gpu = None,
    gpu_memory: options.GpuMemory = None,
    tp: options.Tp = None,
    dp: options.Dp = None,
    ep: options.Ep = None,
    moe_backend: options.MoeBackend = None,
    no_plugin: options.NoPlugin = None,
    source_gate_up: options.SourceGateUp = None,
    quick: Annotated[bool, option("--quick", None, "Read only headers and configs.")] = False,
    forward: options.Forward = None,
    device: options.Device = None,
    prompts: options.Prompts = None,
    min_cosine: options.MinCosine = None,
    max_kl: options.MaxKl = None,
    strict: options.Strict = False,
    ignore: options.Ignore = None,
    workers: options.Workers = None,
    report: options.Page = None,
    as_json: options.Json = False,
) -> None:
    """Say whether a checkpoint will serve, and why not."""
    result = verify(
        ckpt,
        engine_flags=engine_flags or (),
        reference=reference,
        vllm=vllm,
        sglang=sglang,
        gpu=gpu,
        gpu_memory=gpu_memory,
        tp=tp,
        dp=dp,
        ep=ep,
        moe_backend=moe_backend,
        no_plugin=no_plugin,
        source_gate_up=source_gate_up,
        quick=quick,
        forward=forward,
        device=device,
        prompts=prompts,
        min_cosine=min_cosine,
        max_kl=max_kl,
        strict=strict,
        ignore=ignore or (),
        workers=workers,
        report=report,
    )
    emit(result, as_json, _show)
