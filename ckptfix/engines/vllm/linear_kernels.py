"""Which linear layers go to Humming's kernel, and its one known fault."""

from ckptfix.engines.deployment import Workaround
from ckptfix.engines.requirements import MARLIN
from ckptfix.engines.rules import Case, Rule
from ckptfix.remedies import by_converting

DISABLED_KERNELS = "VLLM_DISABLED_KERNELS"
_HUMMING_ROWS = 8


def _fits_machete(case: Case) -> bool:
    """Machete comes first on Hopper. The table's kernels are those of a layer that it does not take."""
    rows, columns = case.local_shape
    return (
        case.integer and case.generation == 90 and rows % 128 == 0 and columns % 64 == 0 and case.group in (1, 64, 128)
    )


def _disabled(case: Case) -> list[str]:
    return [name for name in case.deployment.engine_env.get(DISABLED_KERNELS, "").split(",") if name]


def _humming_class(case: Case) -> str | None:
    """Return the class of vLLM's own choice, if that is one of Humming's."""
    return None if case.outcome.kernel in _disabled(case) else case.outcome.kernel


def runs_on_humming(case: Case) -> bool:
    """Whether vLLM gives this linear layer to Humming."""
    if case.experts or not case.quantized or case.by_plugin or case.traits.kind == "embedding":
        return False
    if case.dialect == "humming":
        return True
    if asked := case.settings.choice("--linear-backend"):
        return asked == "humming"
    return bool(_humming_class(case)) and not _fits_machete(case)


def _without_humming(case: Case) -> Workaround | None:
    if case.dialect == "humming" or (case.integer and case.group not in (1, *MARLIN.groups)):
        return None  # No other kernel takes the layer.
    dropped = {"--linear-backend": None} if case.settings.choice("--linear-backend") else {}
    kernel = _humming_class(case)
    return Workaround(dropped, {DISABLED_KERNELS: ",".join([*_disabled(case), kernel])} if kernel else {})


HUMMING_ROWS = Rule(
    "vllm-humming-linear-rows",
    "kernel-size",
    lambda c: runs_on_humming(c) and c.local_shape[0] % _HUMMING_ROWS != 0,
    "Humming's linear kernel takes only a multiple of 8 rows on each rank.",
    here="{c.traits.role} has {c.local_shape[0]}.",
    workaround=_without_humming,
    fix=by_converting("ckptfix convert disables that kernel in its command, or else writes such layers as bf16."),
    avoided_in_bf16=True,
)
