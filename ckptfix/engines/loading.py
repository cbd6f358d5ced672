"""What stops vLLM's loaders, and what they skip or leave unfilled without a word."""

from fnmatch import fnmatchcase

from ckptfix.engines.case import Case, before, since
from ckptfix.engines.kernels import quantizes_activations
from ckptfix.engines.rule import Rule, config_key, stored
from ckptfix.storage.documents import section, texts

_METHOD, _ALGORITHM = config_key("quant_method"), config_key("quant_algo")
_SCALES = stored("scales", "global_scale", "input_scale")
_UPGRADE = "Upgrade vLLM, or run ckptfix convert with the same --vllm."


def _modelopt_gpt_oss_experts(case: Case) -> bool:
    return case.gpt_oss and case.dialect == "modelopt" and case.experts and case.format in ("nvfp4", "fp8")


def _gpt_oss_experts_apart(case: Case) -> bool:
    return case.gpt_oss and case.experts and case.traits.stored_apart


def _gpt_oss_integer_experts(case: Case) -> bool:
    fused = case.gpt_oss and case.experts and not case.traits.stored_apart
    return fused and case.integer and case.dialect == "compressed-tensors"


def _borrows_shared_label(case: Case) -> bool:
    """Experts that `quantized_layers` omits take the label of any other module of their layer."""
    if not (case.experts and case.algorithm == "MIXED_PRECISION") or case.quantized:
        return False
    config = case.model.quantization_config
    excluded, listed = texts(config.get("ignore", config.get("exclude_modules"))), section(config, "quantized_layers")
    return any(
        any(name.startswith(expert_group.removesuffix("experts")) for name in listed)
        and not any(entry in expert_group or fnmatchcase(expert_group, entry) for entry in excluded)
        for expert_group in case.part.modules
    )


def _lists_experts_singly(case: Case) -> bool:
    """vLLM also asks about a third projection, which ungated experts lack, and needs one answer for all three."""
    if case.gpt_oss or not case.experts or case.dialect != "compressed-tensors":
        return False
    config = case.model.quantization_config
    targets = [
        name for group in section(config, "config_groups").values() for name in texts(section(group).get("targets"))
    ]
    if case.quantized == ("Linear" in targets):
        return False
    listed = targets if case.quantized else texts(config.get("ignore"))
    return any(f"{expert_group}.0.up_proj" in listed for expert_group in case.part.modules)


def _kv_scales(case: Case) -> list[str]:
    return list(case.model.kv_scales) if case.traits.role == "qkv_proj" else []


def _kv_scales_stop_load(case: Case) -> bool:
    if case.dialect == "dense":
        return case.gpt_oss or case.release >= 26
    return case.dialect == "mxfp4" and case.release < 25


PLUGIN = (
    Rule(
        "plugin-missing",
        lambda c: c.by_plugin and c.deployment.no_plugin,
        "The {c.dialect} layout is served by the ckptfix plugin.",
        where=_METHOD,
    ),
    Rule(
        "engine-cannot-load",
        lambda c: c.by_plugin,
        "The ckptfix plugin needs vLLM 0.25 or later.",
        before(25),
        where=_METHOD,
        fix=_UPGRADE,
    ),
)

GPT_OSS = (
    Rule(
        "keys-skipped",
        _modelopt_gpt_oss_experts,
        "vLLM's ModelOpt path has no parameters for gpt-oss's expert biases, nor a name for these scales.",
        measured=(25, 34, 35),
        where=stored("bias", "scales", "global_scale", "input_scale"),
    ),
    Rule(
        "parameters-unfilled",
        _modelopt_gpt_oss_experts,
        "These keys do not reach the experts' w13 and w2 weight scales and input scales.",
        where=_SCALES,
    ),
    Rule(
        "keys-skipped",
        _gpt_oss_experts_apart,
        "vLLM's gpt-oss loader does not know experts stored as gate_proj, up_proj and down_proj.",
    ),
    Rule("parameters-unfilled", _gpt_oss_experts_apart, "These keys do not reach the experts' w13 and w2 weights."),
    Rule(
        "engine-cannot-load",
        _gpt_oss_integer_experts,
        "Integer gpt-oss experts need vLLM 0.31 or later.",
        before(31),
        measured=(25,),
        where=_METHOD,
        fix=_UPGRADE,
    ),
    Rule(
        "engine-cannot-load",
        lambda c: _gpt_oss_integer_experts(c) and c.asymmetric and c.ranks > 1,
        "vLLM cannot split gpt-oss's expert zero points among ranks.",
        since(31),
        where=stored("zeros"),
        fix="Use --ep, or run ckptfix convert with the same --tp and --dp, which writes the same values as int8.",
    ),
    Rule(
        "parameters-unfilled",
        lambda c: _gpt_oss_integer_experts(c) and c.traits.per_channel and c.ranks > 1,
        "Only the first rank gets w2's per-channel scales.",
        range(31, 35),
        where=stored("scales"),
    ),
    Rule(
        "engine-cannot-load",
        lambda c: c.dialect == "humming" and c.quantized and c.release < (31 if c.integer else 32),
        "This layout of the humming method needs vLLM 0.32 or later (0.31 for integers).",
        measured=(25,),
        where=_METHOD,
        fix=_UPGRADE,
    ),
    Rule(
        "engine-cannot-load",
        lambda c: c.gpt_oss and c.experts and not c.quantized,
        "vLLM 0.24 looks for dense gpt-oss experts under names that it no longer has.",
        (24,),
        fix="Use another release of vLLM, or run: ckptfix convert SRC DST --to mxfp4",
    ),
    Rule(
        "engine-cannot-load",
        lambda c: c.dialect == "mxfp4" and c.experts and not c.quantized,
        "The mxfp4 method takes every layer's experts to be MXFP4.",
    ),
    Rule(
        "engine-cannot-load",
        lambda c: c.gpt_oss and c.traits.kind == "lm_head" and c.quantized,
        "vLLM builds gpt-oss's lm_head dense.",
    ),
)

MODELOPT = (
    Rule(
        "engine-cannot-load",
        lambda c: c.dialect == "modelopt" and c.format == "mxfp4",
        "vLLM has no method for ModelOpt's MXFP4.",
        where=_ALGORITHM,
    ),
    Rule(
        "engine-cannot-load",
        lambda c: c.format == "nvfp4" and c.group != 16,
        "The scales are for groups of {c.group}, and every NVFP4 kernel assumes 16.",
        where=stored("scales"),
    ),
    Rule(
        "engine-cannot-load",
        lambda c: c.dialect == "modelopt" and c.format == "nvfp4" and not c.traits.has_input_scale,
        "Weight-only ModelOpt NVFP4 needs vLLM 0.21 or later.",
        (20,),
        where=_ALGORITHM,
        fix=_UPGRADE,
    ),
    Rule(
        "parameters-unfilled",
        lambda c: c.experts and quantizes_activations(c) and not c.traits.has_input_scale,
        "{vllm} would run these experts on {c.kernel}, which reads input scales, and there are none.",
        workaround="marlin",
    ),
    Rule(
        "engine-cannot-load",
        lambda c: c.algorithm == "W4A16_NVFP4" and not c.model.quantization_config,
        "vLLM reads a weight-only ModelOpt label only from config.json, and there is none.",
        where=config_key("config.json", "quantization_config"),
    ),
    Rule(
        "engine-cannot-load",
        lambda c: c.generation == 80 and c.release < {"FP8": 27, "MIXED_PRECISION": 24}.get(c.algorithm, 0),
        "{vllm} refuses ModelOpt's {c.algorithm} on GPUs older than sm_89.",
        where=_ALGORITHM,
        fix=_UPGRADE,
    ),
    Rule(
        "engine-cannot-load",
        _borrows_shared_label,
        "These experts are dense but not excluded, so vLLM gives them the format of their layer's shared experts.",
        since(23),
    ),
)

GPTQ_AND_COMPRESSED_TENSORS = (
    Rule(
        "engine-cannot-load",
        lambda c: c.method == "mixed_gptq",
        "vLLM does not know OneComp's method, mixed_gptq.",
        measured=(25, 34),
        where=_METHOD,
    ),
    Rule(
        "engine-cannot-load",
        lambda c: c.dialect == "gptq" and c.asymmetric,
        "vLLM does not serve asymmetric GPTQ as bfloat16.",
        where=config_key("sym"),
    ),
    Rule(
        "engine-cannot-load",
        lambda c: c.method == "gptq" and c.experts and not (c.quantized or c.model.quantization_config.get("dynamic")),
        "Under a GPTQ label, vLLM takes the experts to be quantized, and they are dense.",
    ),
    Rule(
        "engine-cannot-load",
        lambda c: c.traits.act_order,
        "From 0.30, vLLM refuses act-order weights or ignores their g_idx, and then serves wrong numbers.",
        since(30),
        where=stored("group_of_column"),
    ),
    Rule(
        "parameters-unfilled",
        lambda c: not c.gpt_oss and c.experts and c.quantized and (c.dialect == "gptq" or c.format == "mxfp4"),
        "{vllm} makes room for a gate projection, which these experts do not have.",
        before(28),
    ),
    Rule(
        "engine-cannot-load",
        lambda c: c.experts and c.format == "int8" and c.dialect == "compressed-tensors" and c.group > 1,
        "{vllm} takes int8 experts only with one scale for each row.",
        (23, 24, 27, 28),
        fix="Use vLLM 0.29 or later, or run ckptfix convert with the same --vllm.",
    ),
    Rule(
        "engine-cannot-load",
        _lists_experts_singly,
        "The config names experts one by one, and vLLM needs a name or pattern that covers their whole block.",
        where=config_key("config_groups", "ignore"),
    ),
    Rule(
        "engine-cannot-load",
        lambda c: (
            c.dialect == "compressed-tensors"
            and not (c.quantized or c.traits.kind in ("router", "lm_head") or c.model.quantization_config.get("ignore"))
        ),
        "vLLM 0.20 needs each dense module to be listed under ignore.",
        (20,),
        fix=_UPGRADE,
    ),
)

ANY_LAYOUT = (
    Rule(
        "engine-cannot-load",
        lambda c: c.deployment.sm < 80,
        "GPUs older than sm_80 have no bfloat16, which these models are served in.",
        where=config_key("--gpu"),
        fix="Serve on an A100 or later.",
    ),
    Rule(
        "engine-cannot-load",
        lambda c: not c.traits.uniform,
        "Matrices that vLLM joins into one differ in group size or symmetry.",
    ),
    Rule(
        "engine-cannot-load",
        lambda c: c.experts and c.traits.partly_dense,
        "vLLM gives all the experts of a layer one format, and some of these are dense.",
    ),
    Rule("engine-cannot-load", lambda c: c.traits.kind == "router" and c.quantized, "vLLM builds routers dense."),
    Rule(
        "engine-cannot-load",
        lambda c: not c.gpt_oss and c.traits.kind == "lm_head" and c.quantized,
        "A quantized lm_head needs vLLM 0.23 or later.",
        before(23),
        fix=_UPGRADE,
    ),
    Rule(
        "keys-skipped",
        lambda c: bool(_kv_scales(c)) and _kv_scales_stop_load(c),
        "This layout has no parameters for KV scales.",
        where=_kv_scales,
    ),
    Rule(
        "keys-skipped",
        lambda c: bool(_kv_scales(c)) and c.dialect in ("dense", "mxfp4", "humming") and not _kv_scales_stop_load(c),
        "This layout has no parameters for KV scales, which matters only with an FP8 KV cache.",
        where=_kv_scales,
        severity="warning",
    ),
)

RULES = (*PLUGIN, *GPT_OSS, *MODELOPT, *GPTQ_AND_COMPRESSED_TENSORS, *ANY_LAYOUT)
