"""Which of the less usual formats vLLM loads, in which modules and from which release.

Each release's own loader was run on a CPU to find these. No kernel was.
"""

from ckptfix.engines.requirements import MARLIN
from ckptfix.engines.rules import Case, Rule, config_key, stored
from ckptfix.engines.vllm.releases import FIRST_TO_PAD_SHARES, UPGRADE, before
from ckptfix.formats.schemes import FP8_BY_BLOCK

_PROBE = "Check the server with ckptfix probe."
_FIRST_IN_MIXED_PRECISION = {"mxfp8": 25, "block": 29, "channel": 30}
_FIRST_WITH_PARTIAL_BLOCKS = 29
_FIRST_WITH_NVFP4_EMBEDDING = 35


def _has_no_modelopt_method(case: Case) -> bool:
    if case.dialect != "modelopt" or not case.quantized:
        return False
    is_w4a8 = case.format == "nvfp4" and case.traits.activations == "fp8"
    return is_w4a8 or case.format.startswith("int") or case.traits.has_input_factors or case.algorithm == "NVFP4_AWQ"


def _too_old_to_mix(case: Case) -> bool:
    first = _FIRST_IN_MIXED_PRECISION.get(case.fp8_scaling or case.format, 0)
    is_the_exception = (case.format, case.release) == ("mxfp8", 23)
    return case.algorithm == "MIXED_PRECISION" and case.release < first and not is_the_exception


def _cuts_block(case: Case) -> bool:
    """Only the last of a fused layer's matrices may end in part of a block, and only on a single rank."""
    if case.fp8_scaling != "block" or case.experts:
        return False
    outputs = case.local_outputs
    takes_partial_block = case.ranks == 1 or case.splits_inputs
    if case.dialect == "modelopt" and case.release < _FIRST_WITH_PARTIAL_BLOCKS:
        takes_partial_block = False
    return any(rows % FP8_BY_BLOCK.block_rows for rows in (outputs[:-1] if takes_partial_block else outputs))


def _fp8_experts_lack_a_method(case: Case) -> bool:
    if not (case.experts and case.fp8_scaling):
        return False
    if case.dialect == "modelopt":
        return case.fp8_scaling != "tensor"
    is_static_by_channel = case.fp8_scaling == "channel" and case.traits.has_input_scale
    return case.dialect == "compressed-tensors" and (case.traits.activations is None or is_static_by_channel)


def _fp8_linear_off_marlin_tiles(case: Case) -> bool:
    if case.experts or case.by_plugin or case.format not in ("fp8", "mxfp8") or case.traits.kind == "embedding":
        return False
    return case.generation < (100 if case.format == "mxfp8" else 89) and not MARLIN.takes(*case.local_shape)


def _embedding_is_refused(case: Case) -> bool:
    is_nvfp4 = (case.dialect, case.format, case.algorithm) == ("modelopt", "nvfp4", "MIXED_PRECISION")
    is_loaded = is_nvfp4 and case.loader.takes_quantized_embedding and not case.traits.has_input_scale
    return case.traits.kind == "embedding" and not (is_loaded and case.release >= _FIRST_WITH_NVFP4_EMBEDDING)


def _has_integers_and_quantized_inputs(case: Case) -> bool:
    return case.dialect == "compressed-tensors" and case.format.startswith("int") and not case.integer


def _is_w8a8(case: Case) -> bool:
    return case.traits.activations == case.format == "int8" and case.traits.per_channel


RULES = (
    Rule(
        "vllm-no-modelopt-method",
        "engine-cannot-load",
        _has_no_modelopt_method,
        "vLLM has no method for ModelOpt's integers, its W4A8, or its AWQ with a pre_quant_scale.",
        where=config_key("quant_algo"),
    ),
    Rule(
        "vllm-too-old-to-mix",
        "engine-cannot-load",
        _too_old_to_mix,
        "Under MIXED_PRECISION, vLLM takes MXFP8 from 0.25, FP8 by block from 0.29, and FP8 by channel from 0.30.",
        before(max(_FIRST_IN_MIXED_PRECISION.values())),
        fix=UPGRADE,
        avoided_in_bf16=True,
    ),
    Rule(
        "vllm-no-fp8-experts-method",
        "engine-cannot-load",
        _fp8_experts_lack_a_method,
        "vLLM takes FP8 experts with more than one scale only from compressed-tensors or the fp8 method, and none "
        "from compressed-tensors unless their inputs are FP8 too: dynamic ones, for experts by channel.",
        where=stored("scales", "global_scale"),
    ),
    Rule(
        "vllm-no-modelopt-mxfp8-experts",
        "engine-cannot-load",
        lambda c: (c.dialect, c.format) == ("modelopt", "mxfp8") and c.experts,
        "{engine} cannot build ModelOpt's MXFP8 experts.",
        (20, 21, 22, 24),
        fix=UPGRADE,
    ),
    Rule(
        "vllm-fp8-block-cut",
        "kernel-size",
        _cuts_block,
        "On each rank, vLLM takes {c.traits.role} as matrices of {c.local_outputs} rows, which cuts a block of 128.",
        measured=(34, 35),
        summary="vLLM splits a linear layer among the ranks, or into the matrices fused in it, within a block of FP8.",
        avoided_in_bf16=True,
    ),
    Rule(
        "vllm-fp8-marlin-linear-tiles",
        "kernel-size",
        _fp8_linear_off_marlin_tiles,
        "{c.traits.role} is {c.local_shape[0]} x {c.local_shape[1]} on each rank. Before 0.24, Marlin needs "
        "multiples of 64, one of them of 128.",
        before(FIRST_TO_PAD_SHARES),
        fix=UPGRADE,
        summary="Marlin needs each rank's FP8 linear layers to be multiples of 64 on both sides, and of 128 on one.",
        avoided_in_bf16=True,
    ),
    Rule(
        "vllm-too-old-for-weight-only-fp8",
        "engine-cannot-load",
        lambda c: (
            (c.dialect, c.format, c.traits.activations) == ("compressed-tensors", "fp8", None) and c.generation >= 89
        ),
        "Before 0.25, vLLM finds no kernel for weight-only FP8 on a GPU that has FP8 arithmetic.",
        before(25),
        fix=UPGRADE,
        avoided_in_bf16=True,
    ),
    Rule(
        "vllm-fp8-head-unfilled",
        "parameters-unfilled",
        lambda c: (
            (c.dialect, c.traits.kind, c.fp8_scaling) == ("modelopt", "lm_head", "tensor")
            and not c.traits.has_input_scale
            and c.generation >= 89
        ),
        "vLLM takes ModelOpt's FP8 to have input scales, and this lm_head is weight-only.",
        avoided_in_bf16=True,
    ),
    Rule(
        "vllm-quantized-embedding",
        "engine-cannot-load",
        _embedding_is_refused,
        "vLLM takes a quantized embedding from 0.35, as ModelOpt's weight-only NVFP4, and not in every family.",
        avoided_in_bf16=True,
    ),
    Rule(
        "vllm-quantized-tower",
        "engine-cannot-load",
        lambda c: c.traits.kind == "tower",
        "vLLM builds the vision and sound towers dense.",
        avoided_in_bf16=True,
    ),
    Rule(
        "vllm-lm-head-dense-in-method",
        "engine-cannot-load",
        lambda c: c.dialect in ("fp8", "awq") and c.traits.kind == "lm_head" and c.quantized,
        "Under the fp8 and awq methods, vLLM builds lm_head dense.",
    ),
    Rule(
        "vllm-awq-skips-mamba",
        "engine-cannot-load",
        lambda c: (
            c.dialect == "awq"
            and c.traits.kind == "mamba"
            and c.quantized
            and not c.model.quantization_config.get("modules_to_not_convert")
        ),
        "With no modules_to_not_convert, vLLM sees a Mamba mixer's dense parameters and builds all of it dense.",
        where=config_key("modules_to_not_convert"),
    ),
    Rule(
        "vllm-no-w4a8-experts",
        "engine-cannot-load",
        lambda c: c.experts and _has_integers_and_quantized_inputs(c) and c.format == "int4" and not c.family.is_gated,
        "vLLM has no GPU kernel for 4-bit experts with 8-bit inputs and no gate.",
    ),
    Rule(
        "vllm-format-not-judged",
        "engine-fault",
        lambda c: (
            (_has_integers_and_quantized_inputs(c) and not (_is_w8a8(c) and c.generation < 100))
            or (c.fp8_scaling == "block" and c.traits.format != FP8_BY_BLOCK)
        ),
        "ckptfix has not judged vLLM's kernels for these {c.format} weights and their inputs on this GPU.",
        severity="warning",
        fix=_PROBE,
        summary="ckptfix has not judged vLLM's kernels for integers with quantized inputs, other than W8A8 before "
        "Blackwell, nor for FP8 blocks other than 128 x 128.",
    ),
)
