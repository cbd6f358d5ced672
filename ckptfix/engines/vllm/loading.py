"""What stops vLLM's loaders, and what they skip or leave unfilled without a word."""

from fnmatch import fnmatchcase

from ckptfix.engines.requirements import NVFP4_GROUP
from ckptfix.engines.rules import AT_METHOD, Case, Rule, config_key, stored
from ckptfix.engines.vllm.flags import on_backend
from ckptfix.engines.vllm.kernels import quantizes_activations
from ckptfix.engines.vllm.releases import FIRST_WITH_PLUGIN, FIRST_WITH_QUANTIZED_LM_HEAD, UPGRADE, before, since
from ckptfix.remedies import by_converting
from ckptfix.storage.documents import section, texts

_ALGORITHM = config_key("quant_algo")
_FIRST_ON_AMPERE = {"FP8": 27, "FP8_PER_CHANNEL_PER_TOKEN": 27, "FP8_PB_WO": 27, "MIXED_PRECISION": 24}


def _borrows_shared_label(case: Case) -> bool:
    """Experts that `quantized_layers` omits take the label of any other module of their layer."""
    if not (case.experts and case.algorithm == "MIXED_PRECISION") or case.quantized:
        return False
    config = case.model.quantization_config
    excluded = texts(config.get("ignore", config.get("exclude_modules")))
    listed = section(config, "quantized_layers")
    return any(
        any(name.startswith(expert_group.removesuffix("experts")) for name in listed)
        and not any(entry in expert_group or fnmatchcase(expert_group, entry) for entry in excluded)
        for expert_group in case.module_class.modules
    )


def _lists_experts_singly(case: Case) -> bool:
    """vLLM also asks about a third projection, which ungated experts lack, and needs one answer for all three."""
    if case.family.is_gated or not case.experts or case.dialect != "compressed-tensors":
        return False
    config = case.model.quantization_config
    targets = [
        name for group in section(config, "config_groups").values() for name in texts(section(group).get("targets"))
    ]
    if case.quantized == ("Linear" in targets):
        return False
    listed = targets if case.quantized else texts(config.get("ignore"))
    return any(f"{expert_group}.0.up_proj" in listed for expert_group in case.module_class.modules)


def _kv_scales(case: Case) -> list[str]:
    return list(case.model.kv_scales) if case.traits.role == "qkv_proj" else []


def _kv_scales_stop_load(case: Case) -> bool:
    if case.dialect == "dense":
        return not case.loader.skips_unknown_kv_scales or case.release >= 26
    return case.dialect == "mxfp4" and case.release < 25


PLUGIN = (
    Rule(
        "vllm-plugin-absent",
        "plugin-missing",
        lambda c: c.by_plugin and c.deployment.no_plugin,
        "The {c.dialect} layout is served by the ckptfix plugin.",
        measured=(25, 34, 35),
        where=AT_METHOD,
        summary="The layout is one that the ckptfix plugin serves, and the deployment has no plugin.",
    ),
    Rule(
        "vllm-too-old-for-plugin",
        "engine-cannot-load",
        lambda c: c.by_plugin,
        "The ckptfix plugin needs vLLM 0.25 or later.",
        before(FIRST_WITH_PLUGIN),
        where=AT_METHOD,
        fix=UPGRADE,
    ),
)

MODELOPT = (
    Rule(
        "vllm-too-old-for-mixed-precision",
        "engine-cannot-load",
        lambda c: c.algorithm == "MIXED_PRECISION" and c.is_whole_model and c.deployment.release < 17,
        "vLLM reads ModelOpt's MIXED_PRECISION from 0.17.",
        (20,),
        where=_ALGORITHM,
        fix=UPGRADE,
    ),
    Rule(
        "vllm-no-modelopt-mxfp4",
        "engine-cannot-load",
        lambda c: c.dialect == "modelopt" and c.format == "mxfp4",
        "vLLM has no method for ModelOpt's MXFP4.",
        where=_ALGORITHM,
    ),
    Rule(
        "vllm-nvfp4-group-size",
        "engine-cannot-load",
        lambda c: c.format == "nvfp4" and c.group != NVFP4_GROUP,
        "The scales are for groups of {c.group}, and every NVFP4 kernel assumes 16.",
        where=stored("scales"),
        summary="Every NVFP4 kernel assumes groups of 16, and the scales are for another size.",
    ),
    Rule(
        "vllm-too-old-for-weight-only",
        "engine-cannot-load",
        lambda c: c.dialect == "modelopt" and c.format == "nvfp4" and not c.traits.has_input_scale,
        "Weight-only ModelOpt NVFP4 needs vLLM 0.21 or later.",
        (20,),
        where=_ALGORITHM,
        fix=UPGRADE,
    ),
    Rule(
        "vllm-input-scales-unfilled",
        "parameters-unfilled",
        lambda c: c.experts and quantizes_activations(c) and not c.traits.has_input_scale,
        "{engine} would run these experts on {c.kernel}, which reads input scales, and there are none.",
        workaround=on_backend("marlin"),
        summary="The experts' kernel reads input scales, and the checkpoint has none.",
    ),
    Rule(
        "vllm-weight-only-label-unread",
        "engine-cannot-load",
        lambda c: c.algorithm == "W4A16_NVFP4" and not c.model.quantization_config,
        "vLLM reads a weight-only ModelOpt label only from config.json, and there is none.",
        where=config_key("config.json", "quantization_config"),
    ),
    Rule(
        "vllm-modelopt-on-ampere",
        "engine-cannot-load",
        lambda c: c.generation == 80 and c.release < _FIRST_ON_AMPERE.get(c.algorithm, 0),
        "{engine} refuses ModelOpt's {c.algorithm} on GPUs older than sm_89.",
        where=_ALGORITHM,
        fix=UPGRADE,
        summary="vLLM refuses ModelOpt's FP8 before 0.27, and its MIXED_PRECISION before 0.24, on GPUs older than "
        "sm_89.",
    ),
    Rule(
        "vllm-dense-experts-not-excluded",
        "engine-cannot-load",
        _borrows_shared_label,
        "These experts are dense but not excluded, so vLLM gives them the format of their layer's shared experts.",
        since(23),
    ),
)

GPTQ_AND_COMPRESSED_TENSORS = (
    Rule(
        "vllm-no-mixed-gptq",
        "engine-cannot-load",
        lambda c: c.method == "mixed_gptq",
        "vLLM does not know OneComp's method, mixed_gptq.",
        measured=(25, 34, 35),
        where=AT_METHOD,
    ),
    Rule(
        "vllm-asymmetric-gptq",
        "engine-cannot-load",
        lambda c: c.dialect == "gptq" and c.asymmetric,
        "vLLM does not serve asymmetric GPTQ as bfloat16.",
        where=config_key("sym"),
    ),
    Rule(
        "vllm-dense-experts-under-gptq",
        "engine-cannot-load",
        lambda c: c.method == "gptq" and c.experts and not (c.quantized or c.model.quantization_config.get("dynamic")),
        "Under a GPTQ label, vLLM takes the experts to be quantized, and they are dense.",
    ),
    Rule(
        "vllm-act-order",
        "engine-cannot-load",
        lambda c: c.traits.act_order,
        "From 0.30, vLLM refuses act-order weights or ignores their g_idx, and then serves wrong numbers.",
        since(30),
        where=stored("group_of_column"),
    ),
    Rule(
        "vllm-room-for-gate",
        "parameters-unfilled",
        lambda c: (
            not c.family.is_gated
            and c.experts
            and c.quantized
            and (c.dialect in ("gptq", "awq", "fp8") or c.format == "mxfp4")
        ),
        "{engine} makes room for a gate projection, which these experts do not have.",
        before(28),
    ),
    Rule(
        "vllm-grouped-int8-experts",
        "engine-cannot-load",
        lambda c: c.experts and c.integer and c.format == "int8" and c.dialect == "compressed-tensors" and c.group > 1,
        "{engine} takes int8 experts only with one scale for each row.",
        (23, 24, 27, 28),
        fix=by_converting("Use vLLM 0.29 or later, or run ckptfix convert with the same --vllm.", to=None),
    ),
    Rule(
        "vllm-experts-listed-singly",
        "engine-cannot-load",
        _lists_experts_singly,
        "The config names experts one by one, and vLLM needs a name or pattern that covers their whole block.",
        where=config_key("config_groups", "ignore"),
    ),
    Rule(
        "vllm-dense-not-ignored",
        "engine-cannot-load",
        lambda c: (
            c.dialect == "compressed-tensors"
            and not (c.quantized or c.traits.kind in ("router", "lm_head") or c.model.quantization_config.get("ignore"))
        ),
        "vLLM 0.20 needs each dense module to be listed under ignore.",
        (20,),
        fix=UPGRADE,
    ),
)

ANY_LAYOUT = (
    Rule(
        "vllm-no-bfloat16",
        "engine-cannot-load",
        lambda c: c.deployment.sm < 80,
        "GPUs older than sm_80 have no bfloat16, which these models are served in.",
        where=config_key("--gpu"),
        fix="Serve on an A100 or later.",
    ),
    Rule(
        "vllm-fused-formats-differ",
        "engine-cannot-load",
        lambda c: not c.traits.uniform,
        "Matrices that vLLM joins into one differ in group size or symmetry.",
    ),
    Rule(
        "vllm-partly-dense-experts",
        "engine-cannot-load",
        lambda c: c.experts and c.traits.partly_dense,
        "vLLM gives all the experts of a layer one format, and some of these are dense.",
    ),
    Rule(
        "vllm-quantized-router",
        "engine-cannot-load",
        lambda c: c.traits.kind == "router" and c.quantized,
        "vLLM builds routers dense.",
    ),
    Rule(
        "vllm-too-old-for-lm-head",
        "engine-cannot-load",
        lambda c: c.loader.takes_quantized_lm_head and c.traits.kind == "lm_head" and c.quantized,
        "A quantized lm_head needs vLLM 0.23 or later.",
        before(FIRST_WITH_QUANTIZED_LM_HEAD),
        fix=UPGRADE,
    ),
    Rule(
        "vllm-kv-scales-refused",
        "keys-skipped",
        lambda c: bool(_kv_scales(c)) and _kv_scales_stop_load(c),
        "This layout has no parameters for KV scales.",
        where=_kv_scales,
    ),
    Rule(
        "vllm-kv-scales-skipped",
        "keys-skipped",
        lambda c: bool(_kv_scales(c)) and c.dialect in ("dense", "mxfp4", "humming") and not _kv_scales_stop_load(c),
        "This layout has no parameters for KV scales, which matters only with an FP8 KV cache.",
        where=_kv_scales,
        severity="warning",
    ),
)
