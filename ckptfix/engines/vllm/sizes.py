"""The sizes that vLLM's layers and kernels need on each rank."""

from collections.abc import Callable
from math import lcm

from ckptfix.engines.requirements import HUMMING, MARLIN
from ckptfix.engines.rules import PADDABLE, Case, Rule, config_key, size_key, stored
from ckptfix.engines.vllm.linear_kernels import fits_machete
from ckptfix.engines.vllm.releases import FIRST_TO_PAD_SHARES, before, since
from ckptfix.remedies import by_converting

_PAD_OR_EP = by_converting("Run ckptfix convert with the same --tp and --dp, which pads, or use --ep.")


def _undivided(role: str, key: str) -> Callable[[Case], bool]:
    return lambda case: case.traits.role == role and case.number(key) % case.ranks != 0


def _kv_heads_do_not_split(case: Case) -> bool:
    if case.traits.role != "qkv_proj":
        return False
    heads = case.number("num_key_value_heads", case.number("num_attention_heads"))
    repeatable = case.loader.repeats_kv_heads and case.ranks % heads == 0
    return heads % case.ranks != 0 and not repeatable


def _mamba_groups(case: Case) -> int:
    """Their number if TP does not divide it, else 0."""
    groups = case.number("n_groups", 8) if case.traits.role == "in_proj" else 0
    return groups if groups % case.ranks else 0


def _cannot_share_mamba_group(case: Case) -> bool:
    """The loader that repeats the group knows only `weight`; from 0.32 also ModelOpt's scales, but not scalar ones."""
    if _mamba_groups(case) != 1 or not case.quantized:
        return False
    if case.dialect == "modelopt" and case.fp8_scaling in ("channel", "block"):
        return case.release < 32 or case.fp8_scaling == "block"
    return case.dialect != "modelopt" or (case.traits.has_input_scale if case.release >= 32 else case.format != "fp8")


def _stacked_experts_do_not_split(case: Case) -> bool:
    if not (case.family.stacks_experts and case.experts and case.deployment.ep) or case.by_plugin:
        return False
    is_sliced = case.dialect == "mxfp4" or not case.quantized or case.asymmetric
    return is_sliced and case.number(case.family.expert_count_key) % case.deployment.gpus != 0


def _cuts_group(case: Case) -> bool:
    """vLLM hands out OpenAI's MXFP4 in whole groups, and halves GPTQ's groups for Triton down to 32."""
    if case.dialect == "mxfp4" or not case.quantized:
        return False
    group = min(case.group, 32) if case.dialect == "gptq" and case.kernel == "triton" else case.group
    is_packed = case.integer or case.format != "int8"
    multiple = lcm(group, case.traits.format.codes_per_word if is_packed else 1)
    if case.experts:
        return case.traits.columns % multiple != 0 or not case.share_is_multiple_of(multiple)
    return not case.share_is_multiple_of(multiple) if case.splits_inputs else case.traits.columns % multiple != 0


def _experts_off_tiles(case: Case) -> bool:
    return case.kernel == "marlin" and not MARLIN.takes(*case.local_shape)


def _humming_cannot_unpack(case: Case) -> bool:
    """Linear layers reach Humming only with groups that Marlin does not take."""
    on_humming = case.kernel == "humming" if case.experts else case.group == min(HUMMING.groups)
    lengths = case.local_shape if case.experts else case.local_shape[1:]
    return (
        case.integer and case.dialect == "compressed-tensors" and on_humming and any(n % HUMMING.tile for n in lengths)
    )


def _no_integer_linear_kernel(case: Case) -> bool:
    if case.experts or not case.integer or case.dialect == "humming":
        return False
    rows, columns = case.local_shape
    marlin = rows % MARLIN.tile == 0 and columns % MARLIN.wide_tile == 0
    marlin = marlin and (case.traits.per_channel or case.group in MARLIN.groups)
    return not (marlin or fits_machete(case))


PARALLEL = (
    Rule(
        "vllm-attention-heads",
        "parallel-impossible",
        _undivided("qkv_proj", "num_attention_heads"),
        "The attention heads do not divide among {c.ranks} ranks.",
        where=config_key("num_attention_heads"),
        summary="The attention heads do not divide among the ranks.",
    ),
    Rule(
        "vllm-kv-heads",
        "parallel-impossible",
        _kv_heads_do_not_split,
        "The key and value heads do not divide among {c.ranks} ranks.",
        where=config_key("num_key_value_heads"),
        summary="The key and value heads do not divide among the ranks.",
    ),
    Rule(
        "vllm-mamba-heads",
        "parallel-impossible",
        _undivided("in_proj", "mamba_num_heads"),
        "The Mamba heads do not divide among {c.ranks} ranks.",
        where=config_key("mamba_num_heads"),
        summary="The Mamba heads do not divide among the ranks.",
    ),
    Rule(
        "vllm-mamba-groups",
        "parallel-impossible",
        lambda c: _mamba_groups(c) > 1,
        "The Mamba groups do not divide among {c.ranks} ranks.",
        where=config_key("n_groups"),
        summary="The Mamba groups do not divide among the ranks.",
    ),
    Rule(
        "vllm-shared-mamba-group",
        "parallel-impossible",
        _cannot_share_mamba_group,
        "{engine} cannot share one Mamba group among ranks where in_proj is {c.format}.",
        where=config_key("n_groups"),
        summary="vLLM cannot share one Mamba group among ranks where in_proj is quantized in this format.",
    ),
    Rule(
        "vllm-rank-without-experts",
        "parallel-impossible",
        lambda c: (
            c.dialect == "humming"
            and c.deployment.ep
            and c.model.architecture.expert_groups[0].count < c.deployment.gpus
        ),
        "There are fewer experts than the {c.deployment.gpus} ranks, and the humming method cannot hold none.",
        where=config_key("--ep"),
        summary="There are fewer experts than ranks, and the humming method cannot hold none.",
    ),
    Rule(
        "vllm-stacked-experts-uneven",
        "parallel-impossible",
        _stacked_experts_do_not_split,
        "The experts do not divide among {c.deployment.gpus} ranks, as the loader of stacked experts assumes.",
        where=lambda c: [c.family.expert_count_key],
        summary="The experts do not divide among the ranks, as the loader of stacked experts assumes.",
    ),
)

SPLITS = (
    Rule(
        "vllm-intermediate-uneven",
        "kernel-size",
        lambda c: c.traits.kind in PADDABLE and not c.quantized and not c.share_is_multiple_of(1),
        "An intermediate size of {c.split_size} does not divide among {c.ranks} ranks.",
        where=size_key,
        summary="A dense intermediate size does not divide among the ranks.",
    ),
    Rule(
        "vllm-intermediate-uneven-under-ep",
        "kernel-size",
        lambda c: c.loader.divides_intermediate_under_ep and c.experts and c.traits.rows % c.deployment.gpus != 0,
        "vLLM needs {c.family.title}'s intermediate size, {c.split_size}, to divide among all {c.deployment.gpus} "
        "GPUs, even under EP.",
        where=size_key,
        summary="This family's intermediate size must divide among all the GPUs, even under EP.",
    ),
    Rule(
        "vllm-expert-group-cut",
        "kernel-size",
        lambda c: c.experts and _cuts_group(c),
        "Experts of {c.traits.rows} x {c.traits.columns} on {c.ranks} rank(s) leave part of a group of {c.group}.",
        measured=(35,),
        where=size_key,
        fix=_PAD_OR_EP,
        summary="Splitting the experts among the ranks leaves part of a group on each.",
    ),
    Rule(
        "vllm-linear-group-cut",
        "kernel-size",
        lambda c: not c.experts and _cuts_group(c),
        "{c.traits.role} has {c.local_shape[1]} inputs on each rank, which leaves part of a group of {c.group}.",
        where=size_key,
        summary="Splitting a linear layer's inputs among the ranks leaves part of a group on each.",
        avoided_in_bf16=True,
    ),
    Rule(
        "vllm-mamba-zero-points",
        "parameters-unfilled",
        lambda c: (
            c.traits.role == "in_proj"
            and c.asymmetric
            and c.number("mamba_num_heads") % (c.ranks * c.traits.format.codes_per_word) != 0
        ),
        "Each rank's Mamba heads fill only part of a word of in_proj's zero points, which vLLM then skips.",
        where=stored("zeros"),
        fix=by_converting("Use a smaller --tp, or run:", to="int8"),
    ),
)

TILES = (
    Rule(
        "vllm-humming-row-length",
        "kernel-size",
        _humming_cannot_unpack,
        "Humming unpacks these integers 32 at a time, and a rank's rows are not a multiple of 32 long.",
        where=size_key,
        fix=_PAD_OR_EP,
    ),
    Rule(
        "vllm-plugin-marlin-tiles",
        "kernel-size",
        lambda c: c.by_plugin and _experts_off_tiles(c),
        "Each rank's experts are {c.local_shape[0]} x {c.local_shape[1]}, and the plugin's Marlin needs multiples of "
        "64, one of them of 128.",
        measured=(25, 34, 35),
        where=size_key,
        fix=_PAD_OR_EP,
        summary="The plugin's Marlin needs each rank's experts to be multiples of 64 on both sides, and of 128 on one.",
    ),
    Rule(
        "vllm-marlin-pads-halves",
        "kernel-size",
        lambda c: c.kernel == "marlin" and c.integer and not c.by_plugin and not c.share_is_multiple_of(MARLIN.tile),
        "Marlin pads each rank's intermediate size, {c.local_shape[0]}, to a multiple of 64 as two halves, gate and "
        "up. That shifts interleaved rows, and fails on experts with no gate.",
        since(25),
        where=size_key,
        fix=_PAD_OR_EP,
        summary="Marlin pads each rank's intermediate size to a multiple of 64 as two halves, which shifts "
        "interleaved rows and fails on experts with no gate.",
    ),
    Rule(
        "vllm-marlin-nvfp4-width",
        "kernel-size",
        lambda c: (
            c.kernel == "marlin" and c.format == "nvfp4" and not c.by_plugin and c.traits.columns % MARLIN.tile != 0
        ),
        "Marlin needs the experts' width, {c.traits.columns}, to be a multiple of 64.",
        since(FIRST_TO_PAD_SHARES),
        fix=by_converting("Run:", pad_hidden=MARLIN.tile),
        summary="Marlin needs the width of NVFP4 experts to be a multiple of 64.",
    ),
    Rule(
        "vllm-marlin-expert-tiles",
        "kernel-size",
        lambda c: c.format in ("nvfp4", "fp8", "mxfp8") and not c.by_plugin and _experts_off_tiles(c),
        "Each rank's experts are {c.local_shape[0]} x {c.local_shape[1]}. Before 0.24, Marlin needs multiples of 64, "
        "one of them of 128.",
        before(FIRST_TO_PAD_SHARES),
        where=size_key,
        fix=by_converting("Upgrade vLLM, or run ckptfix convert with the same --vllm, --tp and --dp."),
        summary="Marlin needs each rank's experts to be multiples of 64 on both sides, and of 128 on one.",
    ),
    Rule(
        "vllm-marlin-linear-tiles",
        "kernel-size",
        lambda c: c.format == "nvfp4" and not c.experts and c.generation < 100 and not MARLIN.takes(*c.local_shape),
        "{c.traits.role} is {c.local_shape[0]} x {c.local_shape[1]} on each rank. Before 0.24, Marlin needs "
        "multiples of 64, one of them of 128.",
        before(FIRST_TO_PAD_SHARES),
        fix=by_converting("Upgrade vLLM, or run:", to="bf16"),
        summary="Marlin needs each rank's NVFP4 linear layers to be multiples of 64 on both sides, and of 128 on one.",
    ),
    Rule(
        "vllm-no-integer-linear-kernel",
        "kernel-size",
        _no_integer_linear_kernel,
        "{engine} has no kernel for a {c.traits.role} of {c.local_shape[0]} x {c.local_shape[1]} in groups of "
        "{c.group}.",
        before(23),
        fix=by_converting("Upgrade vLLM, or run:", to="bf16"),
        summary="Neither Marlin nor Machete takes an integer linear layer of this size and group.",
    ),
)

RULES = (*PARALLEL, *SPLITS, *TILES)
