"""The sizes that SGLang's layers and kernels need on each rank."""

from math import lcm

from ckptfix.engines.requirements import MARLIN
from ckptfix.engines.rules import Case, Rule, config_key, size_key
from ckptfix.engines.sglang.flags import EP_SIZE, MARLIN_RUNNER, TRTLLM, attention_replicas
from ckptfix.remedies import by_converting

FORCES_FP8_MARLIN = "SGLANG_FORCE_FP8_MARLIN"
_PAD = by_converting("Run ckptfix convert with the same --tp, which pads:", to=None)


def _uneven_parts_of_tp(case: Case) -> list[str]:
    sizes = {EP_SIZE: case.settings.expert_parallel_size, "--attn-dp-size": attention_replicas(case.deployment)}
    return [flag for flag, size in sizes.items() if case.is_whole_model and case.deployment.tp % size]


def _cuts_group(case: Case) -> bool:
    """MXFP4 is handed out in whole groups. For TRTLLM, each share is rounded up to 128 before the weights are cut."""
    if not case.quantized or case.dialect == "mxfp4" or not (case.experts or case.splits_inputs):
        return False
    multiple = lcm(case.group, case.traits.format.codes_per_word if case.integer else 1)
    return case.split_size % multiple != 0 if case.kernel == TRTLLM else not case.share_is_multiple_of(multiple)


def _marlin_width(case: Case) -> int:
    """Return what the experts' width must be a multiple of. For all but one layout, SGLang pads their shares itself."""
    if case.kernel != MARLIN_RUNNER or case.format not in ("nvfp4", "mxfp4"):
        return 1
    return MARLIN.wide_tile if case.dialect == "compressed-tensors" else MARLIN.tile


def runs_fp8_on_marlin(case: Case) -> bool:
    """Whether these are FP8 linear layers that get Marlin, which rounds no inputs."""
    return (
        case.format == "fp8" and not case.experts and (case.generation == 80 or case.settings.is_on(FORCES_FP8_MARLIN))
    )


def _integer_linear_unfit(case: Case) -> bool:
    if case.experts or not case.integer or case.dialect != "compressed-tensors":
        return False
    return case.local_shape[1] % MARLIN.tile != 0 or not (case.traits.per_channel or case.group in MARLIN.groups)


RULES = (
    Rule(
        "sglang-stages-without-layers",
        "parallel-impossible",
        lambda c: (
            c.is_whole_model
            and c.settings.stages > len({part.name.rpartition(".")[0] for part in c.model.architecture.sublayers})
        ),
        "There are more pipeline stages than layers.",
        where=config_key("--pp-size"),
        fix="Choose fewer.",
    ),
    Rule(
        "sglang-parts-of-tp",
        "parallel-impossible",
        lambda c: bool(_uneven_parts_of_tp(c)),
        "SGLang's --ep-size and --attn-dp-size must each divide its --tp-size.",
        where=_uneven_parts_of_tp,
        fix="Choose sizes that do.",
    ),
    Rule(
        "sglang-experts-uneven",
        "parallel-impossible",
        lambda c: c.experts and c.number(c.family.expert_count_key) % c.settings.expert_parallel_size != 0,
        "The experts do not divide among the ranks of EP.",
        here="There are {c.settings.expert_parallel_size}.",
        where=lambda c: [c.family.expert_count_key],
    ),
    Rule(
        "sglang-group-cut",
        "kernel-size",
        _cuts_group,
        "Splitting a matrix's inputs among the ranks leaves part of a group on each.",
        here="There are {c.split_size} inputs, on {c.ranks} rank(s), in groups of {c.group}.",
        where=size_key,
        fix=_PAD,
        avoided_in_bf16=True,
    ),
    Rule(
        "sglang-marlin-expert-width",
        "kernel-size",
        lambda c: c.traits.columns % _marlin_width(c) != 0,
        "Marlin needs the experts' width to be a multiple of 64, and of 128 in compressed-tensors.",
        where=config_key("hidden_size"),
        fix=_PAD,
    ),
    Rule(
        "sglang-marlin-expert-share",
        "kernel-size",
        lambda c: _marlin_width(c) == MARLIN.wide_tile and not c.share_is_multiple_of(MARLIN.tile),
        "In compressed-tensors, Marlin needs each rank's intermediate size to be a multiple of 64.",
        here="It is {c.local_shape[0]}.",
        where=size_key,
        fix=by_converting("ModelOpt's layout has no such limit:", to=None),
    ),
    Rule(
        "sglang-marlin-fp8-tiles",
        "kernel-size",
        lambda c: runs_fp8_on_marlin(c) and not MARLIN.takes(*c.local_shape),
        f"Before sm_89, and under {FORCES_FP8_MARLIN}, FP8 linear layers run on Marlin, which needs multiples of 64 on "
        "both sides, and of 128 on one.",
        here="{c.traits.role} is {c.local_shape[0]} x {c.local_shape[1]} on each rank.",
        avoided_in_bf16=True,
    ),
    Rule(
        "sglang-integer-linear-unfit",
        "kernel-size",
        _integer_linear_unfit,
        "Integer linear layers run on Marlin, which needs groups of 32, 64 or 128, and inputs in multiples of 64.",
        avoided_in_bf16=True,
    ),
)
