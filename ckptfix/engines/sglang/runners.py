"""The MoE runner that each format gets, given the one that the server was told or has chosen for the family."""

from ckptfix.engines.deployment import dropping
from ckptfix.engines.rules import Case, Rule, config_key
from ckptfix.engines.sglang.flags import AT_RUNNER, on_runner
from ckptfix.engines.sglang.methods import MIXED
from ckptfix.remedies import by_converting

TRITON, MARLIN_RUNNER = "triton", "marlin"
CUTLASS, TRTLLM, FLASHINFER_MXFP4 = "flashinfer_cutlass", "flashinfer_trtllm", "flashinfer_mxfp4"
RUNNERS = (TRITON, MARLIN_RUNNER, CUTLASS, TRTLLM, FLASHINFER_MXFP4, "humming")
_MXFP4_GENERATIONS = (90, 100, 120)


def _flashinfer_or_triton(case: Case, wanted: str | None) -> str | None:
    if wanted == CUTLASS:
        return CUTLASS if case.generation >= 89 else None
    if wanted == TRTLLM:
        return TRTLLM if case.generation == 100 else None
    return TRITON


def _for_mxfp4(case: Case, wanted: str | None) -> str | None:
    """Triton gets the weights expanded to bf16."""
    if wanted in (None, TRITON):
        return TRITON
    return wanted if wanted in (MARLIN_RUNNER, FLASHINFER_MXFP4) and case.generation in _MXFP4_GENERATIONS else None


def _for_modelopt_nvfp4(case: Case, wanted: str | None) -> str | None:
    if case.generation < 100:
        offered: tuple[str, ...] = (MARLIN_RUNNER,)
    else:
        offered = (TRTLLM, CUTLASS, MARLIN_RUNNER) if case.generation == 100 else (CUTLASS, MARLIN_RUNNER)
    if case.algorithm == MIXED and not case.traits.has_input_scale:
        offered = (MARLIN_RUNNER,)
    if wanted is None:
        return offered[0]
    return wanted if wanted in offered else None


def choose_runner(case: Case, wanted: str | None) -> str | None:
    """Return the runner of these experts, or None where SGLang stops because the wanted one cannot run them."""
    if wanted not in (None, *RUNNERS):
        return wanted
    if case.dialect == "mxfp4":
        return _for_mxfp4(case, wanted)
    if case.format == "nvfp4" and case.dialect == "modelopt":
        return _for_modelopt_nvfp4(case, wanted)
    if case.format == "nvfp4":
        if case.generation < 100 or not case.traits.has_input_scale:
            return MARLIN_RUNNER
        return TRTLLM if wanted == TRTLLM else CUTLASS
    if case.integer or case.format == "mxfp4":
        return TRITON if wanted == TRITON else MARLIN_RUNNER
    return _flashinfer_or_triton(case, wanted) if case.dialect == "modelopt" or not case.quantized else TRITON


def reads_input_scales(case: Case) -> bool:
    """Whether the experts' runner rounds their inputs."""
    return case.format in ("nvfp4", "fp8") and case.kernel not in (MARLIN_RUNNER, None)


RULES = (
    Rule(
        "sglang-runner-unfit",
        "engine-cannot-load",
        lambda c: c.experts and c.kernel is None and c.deployment.moe_backend is not None,
        "{engine} cannot run these {c.format} experts on {c.deployment.moe_backend}, given the GPU "
        "({c.deployment.gpu}).",
        summary="The MoE runner that was asked for cannot run these experts on this GPU.",
        run_on_cpu=True,
        where=AT_RUNNER,
        workaround=on_runner(None),
        fix=by_converting("Or convert with no backend named:", to=None, moe_backend=None),
    ),
    Rule(
        "sglang-cutlass-partial-ep",
        "flag-conflict",
        lambda c: c.kernel == CUTLASS and c.settings.expert_parallel_size not in (1, c.deployment.tp),
        "FlashInfer CUTLASS needs an --ep-size of 1, or of the whole --tp-size.",
        where=AT_RUNNER,
        workaround=lambda c: on_runner(MARLIN_RUNNER if c.format == "nvfp4" else TRITON),
        fix="Another runner takes that size.",
    ),
    Rule(
        "sglang-runner-lacks-deepep",
        "flag-conflict",
        lambda c: c.kernel in (MARLIN_RUNNER, CUTLASS) and c.settings.choice("--moe-a2a-backend") == "deepep",
        "Neither Marlin nor FlashInfer CUTLASS takes tokens from DeepEP.",
        run_on_cpu=True,
        where=config_key("--moe-a2a-backend"),
        workaround=dropping("--moe-a2a-backend", default="none"),
    ),
    Rule(
        "sglang-inputs-rounded-uncalibrated",
        "engine-fault",
        lambda c: c.experts and c.format == "nvfp4" and reads_input_scales(c) and not c.traits.has_input_scale,
        "These experts are weight-only, and {c.kernel} would round their inputs to FP4 with a scale of 1.",
        summary="On Blackwell, the inputs of weight-only NVFP4 experts are rounded to FP4 with a scale of 1.",
        where=AT_RUNNER,
        severity="warning",
        workaround=on_runner(MARLIN_RUNNER),
    ),
)
