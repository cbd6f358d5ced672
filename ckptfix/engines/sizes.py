"""The sizes that vLLM's layers and kernels need on each rank."""

from collections.abc import Callable, Sequence
from math import lcm

from ckptfix.engines.case import Case, before, since
from ckptfix.engines.kernels import MARLIN_GROUPS
from ckptfix.engines.rule import Rule, config_key, stored

_PADDABLE = {"experts": "intermediate", "shared experts": "shared", "mlp": "mlp"}
_PAD_OR_EP = "Run ckptfix convert with the same --tp and --dp, which pads, or use --ep."


def _size_key(case: Case) -> Sequence[str]:
    keys = {str(axis): key for axis, key in case.model.architecture.family.size_keys.items()}
    key = keys.get(_PADDABLE.get(case.traits.kind, ""))
    return [*filter(None, [key]), *case.part.keys("codes")]


def _number(case: Case, key: str, default: int | None = None) -> int:
    return case.model.architecture.number(key, default)


def _undivided(role: str, key: str) -> Callable[[Case], bool]:
    return lambda case: case.traits.role == role and _number(case, key) % case.ranks != 0


def _kv_heads_do_not_split(case: Case) -> bool:
    if case.traits.role != "qkv_proj":
        return False
    heads = _number(case, "num_key_value_heads", _number(case, "num_attention_heads"))
    repeatable = not case.gpt_oss and case.ranks % heads == 0
    return heads % case.ranks != 0 and not repeatable


def _mamba_groups(case: Case) -> int:
    """Their number if TP does not divide it, else 0."""
    groups = _number(case, "n_groups", 8) if case.traits.role == "in_proj" else 0
    return groups if groups % case.ranks else 0


def _cannot_share_mamba_group(case: Case) -> bool:
    """The loader that repeats the group knows only `weight`; from 0.32 also ModelOpt's scales, but not scalar ones."""
    if _mamba_groups(case) != 1 or not case.quantized:
        return False
    return case.dialect != "modelopt" or (case.traits.has_input_scale if case.release >= 32 else case.format != "fp8")


def _stacked_experts_do_not_split(case: Case) -> bool:
    stacked = case.gpt_oss and case.experts and (case.dialect == "mxfp4" or not case.quantized or case.asymmetric)
    return stacked and case.deployment.ep and not case.by_plugin and _number(case, "num_local_experts") % case.gpus != 0


def _cuts_group(case: Case) -> bool:
    """vLLM hands out OpenAI's MXFP4 in whole groups, and halves GPTQ's groups for Triton down to 32."""
    if case.dialect == "mxfp4" or not case.quantized:
        return False
    group = min(case.group, 32) if case.dialect == "gptq" and case.kernel == "triton" else case.group
    multiple = lcm(group, case.traits.format.codes_per_word)
    if case.experts:
        return case.traits.columns % multiple != 0 or not case.share_is_multiple_of(multiple)
    return not case.share_is_multiple_of(multiple) if case.splits_inputs else case.traits.columns % multiple != 0


def _fits_marlin_tiles(rows: int, columns: int) -> bool:
    return rows % 64 == 0 and columns % 64 == 0 and (rows % 128 == 0 or columns % 128 == 0)


def _experts_off_tiles(case: Case) -> bool:
    return case.kernel == "marlin" and not _fits_marlin_tiles(*case.local_shape)


def _humming_cannot_unpack(case: Case) -> bool:
    """Linear layers reach Humming only with groups that Marlin does not take."""
    on_humming = case.kernel == "humming" if case.experts else case.group == 16
    lengths = case.local_shape if case.experts else case.local_shape[1:]
    return case.integer and case.dialect == "compressed-tensors" and on_humming and any(n % 32 for n in lengths)


def _no_integer_linear_kernel(case: Case) -> bool:
    if case.experts or not case.integer or case.dialect == "humming":
        return False
    rows, columns = case.local_shape
    marlin = rows % 64 == 0 and columns % 128 == 0 and (case.traits.per_channel or case.group in MARLIN_GROUPS)
    machete = case.generation == 90 and rows % 128 == 0 and columns % 64 == 0 and case.group in (1, 64, 128)
    return not (marlin or machete)


PARALLEL = (
    Rule(
        "parallel-impossible",
        _undivided("qkv_proj", "num_attention_heads"),
        "The attention heads do not divide among {c.ranks} ranks.",
        where=config_key("num_attention_heads"),
    ),
    Rule(
        "parallel-impossible",
        _kv_heads_do_not_split,
        "The key and value heads do not divide among {c.ranks} ranks.",
        where=config_key("num_key_value_heads"),
    ),
    Rule(
        "parallel-impossible",
        _undivided("in_proj", "mamba_num_heads"),
        "The Mamba heads do not divide among {c.ranks} ranks.",
        where=config_key("mamba_num_heads"),
    ),
    Rule(
        "parallel-impossible",
        lambda c: _mamba_groups(c) > 1,
        "The Mamba groups do not divide among {c.ranks} ranks.",
        where=config_key("n_groups"),
    ),
    Rule(
        "parallel-impossible",
        _cannot_share_mamba_group,
        "{vllm} cannot share one Mamba group among ranks where in_proj is {c.format}.",
        where=config_key("n_groups"),
    ),
    Rule(
        "parallel-impossible",
        lambda c: c.dialect == "humming" and c.deployment.ep and c.model.architecture.expert_groups[0].count < c.gpus,
        "There are fewer experts than the {c.gpus} ranks, and the humming method cannot hold none.",
        where=config_key("--ep"),
    ),
    Rule(
        "parallel-impossible",
        _stacked_experts_do_not_split,
        "The experts do not divide among {c.gpus} ranks, as the loader of stacked experts assumes.",
        where=config_key("num_local_experts"),
    ),
)

SPLITS = (
    Rule(
        "kernel-size",
        lambda c: c.traits.kind in _PADDABLE and not c.quantized and not c.share_is_multiple_of(1),
        "An intermediate size of {c.split_size} does not divide among {c.ranks} ranks.",
        where=_size_key,
    ),
    Rule(
        "kernel-size",
        lambda c: c.gpt_oss and c.experts and c.traits.rows % c.gpus != 0,
        "vLLM needs gpt-oss's intermediate size, {c.split_size}, to divide among all {c.gpus} GPUs, even under EP.",
        where=_size_key,
    ),
    Rule(
        "kernel-size",
        lambda c: c.experts and _cuts_group(c),
        "Experts of {c.traits.rows} x {c.traits.columns} on {c.ranks} rank(s) leave part of a group of {c.group}.",
        where=_size_key,
        fix=_PAD_OR_EP,
    ),
    Rule(
        "kernel-size",
        lambda c: not c.experts and _cuts_group(c),
        "{c.traits.role} has {c.local_shape[1]} inputs on each rank, which leaves part of a group of {c.group}.",
        where=_size_key,
    ),
    Rule(
        "parameters-unfilled",
        lambda c: (
            c.traits.role == "in_proj"
            and c.asymmetric
            and _number(c, "mamba_num_heads") % (c.ranks * c.traits.format.codes_per_word) != 0
        ),
        "Each rank's Mamba heads fill only part of a word of in_proj's zero points, which vLLM then skips.",
        where=stored("zeros"),
        fix="Use a smaller --tp, or run: ckptfix convert SRC DST --to int8",
    ),
)

TILES = (
    Rule(
        "kernel-size",
        _humming_cannot_unpack,
        "Humming unpacks these integers 32 at a time, and a rank's rows are not a multiple of 32 long.",
        where=_size_key,
        fix=_PAD_OR_EP,
    ),
    Rule(
        "kernel-size",
        lambda c: c.by_plugin and _experts_off_tiles(c),
        "Each rank's experts are {c.local_shape[0]} x {c.local_shape[1]}, and the plugin's Marlin needs multiples of "
        "64, one of them of 128.",
        where=_size_key,
        fix=_PAD_OR_EP,
    ),
    Rule(
        "kernel-size",
        lambda c: c.kernel == "marlin" and c.integer and not c.by_plugin and not c.share_is_multiple_of(64),
        "Marlin pads each rank's intermediate size, {c.local_shape[0]}, to a multiple of 64 as two halves, gate and "
        "up. That shifts gpt-oss's interleaved rows, and fails on experts with no gate.",
        since(25),
        where=_size_key,
        fix=_PAD_OR_EP,
    ),
    Rule(
        "kernel-size",
        lambda c: c.kernel == "marlin" and c.format == "nvfp4" and not c.by_plugin and c.traits.columns % 64 != 0,
        "Marlin needs the experts' width, {c.traits.columns}, to be a multiple of 64.",
        since(24),
        fix="Run: ckptfix convert SRC DST --pad-hidden 64",
    ),
    Rule(
        "kernel-size",
        lambda c: c.format in ("nvfp4", "fp8") and not c.by_plugin and _experts_off_tiles(c),
        "Each rank's experts are {c.local_shape[0]} x {c.local_shape[1]}. Before 0.24, Marlin needs multiples of 64, "
        "one of them of 128.",
        before(24),
        where=_size_key,
        fix="Upgrade vLLM, or run ckptfix convert with the same --vllm, --tp and --dp.",
    ),
    Rule(
        "kernel-size",
        lambda c: (
            c.format == "nvfp4" and not c.experts and c.generation < 100 and not _fits_marlin_tiles(*c.local_shape)
        ),
        "{c.traits.role} is {c.local_shape[0]} x {c.local_shape[1]} on each rank. Before 0.24, Marlin needs "
        "multiples of 64, one of them of 128.",
        before(24),
        fix="Upgrade vLLM, or run: ckptfix convert SRC DST --to bf16",
    ),
    Rule(
        "kernel-size",
        _no_integer_linear_kernel,
        "{vllm} has no kernel for a {c.traits.role} of {c.local_shape[0]} x {c.local_shape[1]} in groups of {c.group}.",
        before(23),
        fix="Upgrade vLLM, or run: ckptfix convert SRC DST --to bf16",
    ),
)

RULES = (*PARALLEL, *SPLITS, *TILES)
