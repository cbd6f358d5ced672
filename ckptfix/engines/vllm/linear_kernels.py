"""Which kernel runs a quantized linear layer, where that decides whether it serves, and the faults of those kernels."""

from ckptfix.engines.deployment import Workaround
from ckptfix.engines.requirements import MARLIN
from ckptfix.engines.rules import Case, Rule
from ckptfix.remedies import by_converting

DISABLED_KERNELS = "VLLM_DISABLED_KERNELS"
_HUMMING_CLASSES = {
    "nvfp4": "HummingNvFp4LinearKernel",
    "mxfp4": "HummingMxFp4LinearKernel",
    "mxfp8": "HummingMxfp8LinearKernel",
    "fp8": "HummingFP8ScaledMMLinearKernel",
    "int4": "HummingLinearKernel",
    "int8": "HummingLinearKernel",
}
_FIRST_WITH_HUMMING, _FIRST_TO_PREFER_HUMMING = 25, 32
_HUMMING_ROWS = 8


def fits_machete(case: Case) -> bool:
    """Whether Machete, which comes first on Hopper, takes this integer layer."""
    rows, columns = case.local_shape
    return case.generation == 90 and rows % 128 == 0 and columns % 64 == 0 and case.group in (1, 64, 128)


def _disabled(case: Case) -> list[str]:
    return [name for name in case.deployment.engine_env.get(DISABLED_KERNELS, "").split(",") if name]


def _needs_humming(case: Case) -> bool:
    """Whether no other kernel takes the layer."""
    return case.dialect == "humming" or (
        case.integer and not case.traits.per_channel and case.group not in MARLIN.groups
    )


def runs_on_humming(case: Case) -> bool:
    """Whether vLLM gives this linear layer to Humming."""
    is_linear = case.quantized and not case.experts and case.traits.kind != "embedding"
    if not is_linear or case.by_plugin or case.release < _FIRST_WITH_HUMMING or case.format not in _HUMMING_CLASSES:
        return False
    if case.dialect == "humming":
        return True
    if _HUMMING_CLASSES[case.format] in _disabled(case):
        return False
    if (asked := case.settings.choice("--linear-backend")) in ("humming", "marlin"):
        return asked == "humming"
    if case.format == "fp8":  # Humming comes first for weights alone on any GPU, and after the FP8 kernels otherwise.
        return case.dialect == "compressed-tensors" and case.traits.activations is None
    if case.format.startswith("int") and (not case.integer or fits_machete(case)):
        return False
    return case.generation == 90 and case.release >= _FIRST_TO_PREFER_HUMMING


def _without_humming(case: Case) -> Workaround | None:
    if _needs_humming(case):
        return None
    dropped = {"--linear-backend": None} if case.settings.choice("--linear-backend") == "humming" else {}
    return Workaround(dropped, {DISABLED_KERNELS: ",".join([*_disabled(case), _HUMMING_CLASSES[case.format]])})


RULES = (
    Rule(
        "vllm-humming-linear-rows",
        "kernel-size",
        lambda c: runs_on_humming(c) and c.local_shape[0] % _HUMMING_ROWS != 0,
        "{c.traits.role} has {c.local_shape[0]} rows on each rank, and Humming's linear kernel takes only multiples "
        "of 8.",
        measured=(34, 35),
        workaround=_without_humming,
        fix=by_converting("ckptfix convert disables that kernel in its command, or else writes such layers as bf16."),
        summary="Humming's linear kernel takes only a multiple of 8 rows on each rank, which Mamba's in_proj can miss.",
        avoided_in_bf16=True,
    ),
)
