"""The sizes that vLLM's layers and kernels need on each rank. The table's samples all have them."""

from math import lcm

from ckptfix.engines.requirements import HUMMING, MARLIN
from ckptfix.engines.rules import Case, Rule, before, size_key, stored
from ckptfix.engines.vllm.linear_kernels import HUMMING_ROWS
from ckptfix.formats.schemes import FP8_BY_BLOCK
from ckptfix.remedies import by_converting

PAD_OR_EP = by_converting("Run ckptfix convert with the same --tp and --dp, which pads, or use --ep.")
_FIRST_WITH_PARTIAL_BLOCKS = 29


def _stacked_experts_do_not_split(case: Case) -> bool:
    if not (case.family.stacks_experts and case.experts and case.deployment.ep) or case.by_plugin:
        return False
    count = case.number(case.family.expert_count_key)
    is_sliced = case.dialect == "mxfp4" or not case.quantized or case.asymmetric
    return (
        count % case.deployment.gpus != 0 if is_sliced else case.dialect == "humming" and count < case.deployment.gpus
    )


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


def _cuts_block(case: Case) -> bool:
    """Only the last of a fused layer's matrices may end in part of a block, and only on a single rank."""
    if case.fp8_scaling != "block" or case.experts:
        return False
    outputs = case.local_outputs
    takes_partial_block = case.ranks == 1 or case.splits_inputs
    if case.dialect == "modelopt" and case.release < _FIRST_WITH_PARTIAL_BLOCKS:
        takes_partial_block = False
    return any(rows % FP8_BY_BLOCK.block_rows for rows in (outputs[:-1] if takes_partial_block else outputs))


def _humming_cannot_unpack(case: Case) -> bool:
    """Linear layers reach Humming only with groups that Marlin does not take."""
    on_humming = case.kernel == "humming" if case.experts else case.group == min(HUMMING.groups)
    lengths = case.local_shape if case.experts else case.local_shape[1:]
    is_concerned = case.integer and case.dialect == "compressed-tensors" and on_humming
    return is_concerned and any(length % HUMMING.tile for length in lengths)


RULES = (
    Rule(
        "vllm-stacked-experts-uneven",
        "parallel-impossible",
        _stacked_experts_do_not_split,
        "The experts do not divide among the ranks, as the loader of stacked experts assumes.",
        here="There are {c.deployment.gpus} ranks.",
        where=lambda c: [c.family.expert_count_key],
    ),
    Rule(
        "vllm-intermediate-uneven-under-ep",
        "kernel-size",
        lambda c: c.loader.divides_intermediate_under_ep and c.experts and c.traits.rows % c.deployment.gpus != 0,
        "This family's intermediate size must divide among all the GPUs, even under EP.",
        here="It is {c.split_size}, and there are {c.deployment.gpus}.",
        where=size_key,
    ),
    Rule(
        "vllm-expert-group-cut",
        "kernel-size",
        lambda c: c.experts and _cuts_group(c),
        "Splitting the experts among the ranks leaves part of a group on each.",
        here="They are {c.traits.rows} x {c.traits.columns}, on {c.ranks} rank(s), in groups of {c.group}.",
        where=size_key,
        fix=PAD_OR_EP,
    ),
    Rule(
        "vllm-linear-group-cut",
        "kernel-size",
        lambda c: not c.experts and _cuts_group(c),
        "Splitting a linear layer's inputs among the ranks leaves part of a group on each.",
        here="{c.traits.role} has {c.local_shape[1]} inputs on each rank, in groups of {c.group}.",
        where=size_key,
        avoided_in_bf16=True,
    ),
    Rule(
        "vllm-fp8-block-cut",
        "kernel-size",
        _cuts_block,
        "vLLM splits a linear layer among the ranks, or into the matrices fused in it, within a block of FP8.",
        here="On each rank, {c.traits.role} is matrices of {c.local_outputs} rows, and a block has 128.",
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
    Rule(
        "vllm-humming-row-length",
        "kernel-size",
        _humming_cannot_unpack,
        "Humming unpacks these integers 32 at a time, and a rank's rows are not a multiple of 32 long.",
        before(35),
        where=size_key,
        fix=PAD_OR_EP,
    ),
    Rule(
        "vllm-marlin-pads-halves",
        "kernel-size",
        lambda c: c.kernel == "marlin" and c.integer and not c.by_plugin and not c.share_is_multiple_of(MARLIN.tile),
        "Marlin pads each rank's intermediate size to a multiple of 64 as two halves, gate and up. That shifts "
        "interleaved rows, and fails on experts with no gate.",
        here="The size is {c.local_shape[0]}.",
        where=size_key,
        fix=PAD_OR_EP,
    ),
    Rule(
        "vllm-marlin-nvfp4-width",
        "kernel-size",
        lambda c: (
            c.kernel == "marlin" and c.format == "nvfp4" and not c.by_plugin and c.traits.columns % MARLIN.tile != 0
        ),
        "Marlin needs the width of NVFP4 experts to be a multiple of 64.",
        here="It is {c.traits.columns}.",
        fix=by_converting("Run:", pad_hidden=MARLIN.tile),
    ),
    HUMMING_ROWS,
)
