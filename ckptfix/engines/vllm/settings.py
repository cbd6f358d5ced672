"""Faults in the flags of `vllm serve`, and in the settings that it takes from the config."""

from ckptfix.engines.gpus import AMD
from ckptfix.engines.rule import AT_METHOD, config_key
from ckptfix.engines.vllm.case import VllmCase
from ckptfix.engines.vllm.requirements import TRTLLM_WIDTH
from ckptfix.engines.vllm.rule import VllmRule
from ckptfix.engines.vllm.server import takes_fp8_cache
from ckptfix.engines.workaround import Workaround, dropping, setting
from ckptfix.models.model import PLUGIN_DIALECTS
from ckptfix.remedies import by_converting

PLUGINS, ALLOWS_LONG_CONTEXT = "VLLM_PLUGINS", "VLLM_ALLOW_LONG_MAX_MODEL_LEN"
_PLUGIN_NAME = "ckptfix"
_PROBE = "Check the server with ckptfix probe."
_IN_BFLOAT16 = setting("--dtype", "bfloat16")
_WITHOUT_EXCHANGE = dropping("--all2all-backend", default="allgather_reducescatter")
_AT_DTYPE, _AT_CACHE = config_key("--dtype"), config_key("--kv-cache-dtype")
_OTHER_NAMES = {
    "gptq": ("gptq_marlin", "auto_gptq", "marlin"),
    "awq": ("awq_marlin", "auto_awq", "marlin"),
    "auto-round": ("inc",),
}
_QUANTIZES_ON_LOAD = ("fp8", "mxfp", "int8_", "nvfp4_", "online", "bitsandbytes", "experts_int8", "torchao", "humming")
_FP8_CACHES = ("fp8", "fp8_e4m3", "fp8_e5m2")
_PADDING_EXCHANGES = ("deepep_high_throughput", "deepep_v2")
_GROUPING_EXCHANGES = ("deepep_low_latency", "nixl_ep")


def _replaces_method(case: VllmCase) -> bool:
    """Whether --quantization makes vLLM quantize or read the weights in a way of its own."""
    asked = case.server.choice("--quantization")
    if asked is None or asked == case.method:
        return False
    if case.dialect == "dense":
        return asked.startswith(_QUANTIZES_ON_LOAD)
    if asked == "humming":
        return case.dialect not in ("mxfp4", *PLUGIN_DIALECTS)
    return (asked, case.dialect) in (("moe_wna16", "gptq"), ("moe_wna16", "awq"), ("mxfp4", "modelopt"))


def _contradicts_method(case: VllmCase) -> bool:
    """For ModelOpt and OpenAI's MXFP4, vLLM puts its own name in place of the user's."""
    asked = case.server.choice("--quantization")
    if asked in (None, case.method, *_OTHER_NAMES.get(case.method, ())) or _replaces_method(case):
        return False
    return asked == "humming" or case.dialect not in ("modelopt", "mxfp4")


def _cannot_have_declared_cache(case: VllmCase) -> bool:
    is_left_open = case.server.choice("--kv-cache-dtype") is None
    return is_left_open and case.model.kv_cache == "fp8" and case.server.kv_cache_dtype == "bfloat16"


def _gets_fp8_cache(case: VllmCase) -> bool:
    """Under a command that does not say, vLLM obeys its own layouts' label. ckptfix's command always says."""
    obeys_label = case.deployment.has_users_command and case.dialect not in PLUGIN_DIALECTS
    return case.server.has_fp8_cache or (obeys_label and _cannot_have_declared_cache(case))


def _refuses_e5m2_cache(case: VllmCase) -> bool:
    declares_cache = case.dialect == "compressed-tensors" and case.model.kv_cache is not None
    has_cache_method = declares_cache or case.dialect in ("modelopt", "fp8", *PLUGIN_DIALECTS)
    return case.is_attention and case.server.kv_cache_dtype == "fp8_e5m2" and has_cache_method


def _exceeds_model_length(case: VllmCase) -> bool:
    server = case.server
    is_allowed = server.is_on(ALLOWS_LONG_CONTEXT)
    if not case.is_once or is_allowed or server.has("--hf-overrides") or server.longest_context is None:
        return False
    return server.context_length > server.longest_context > 0


def _plugin_exchanges_by(case: VllmCase, backends: tuple[str, ...]) -> bool:
    is_concerned = case.by_plugin and case.experts and case.exchanges_tokens
    return is_concerned and case.server.choice("--all2all-backend") in backends


def _allowed_plugins(case: VllmCase) -> list[str]:
    return [name for name in case.deployment.engine_env.get(PLUGINS, _PLUGIN_NAME).split(",") if name]


RULES = (
    VllmRule(
        "vllm-needs-cuda",
        "engine-cannot-load",
        lambda c: c.deployment.card.gpu == AMD and (c.by_plugin or (c.quantized and c.dialect == "humming")),
        "The {c.dialect} layout runs on Marlin or Humming, and those are for NVIDIA's GPUs.",
        where=AT_METHOD,
        summary="The plugin's layouts and the humming method need an NVIDIA GPU.",
    ),
    VllmRule(
        "vllm-plugin-not-allowed",
        "plugin-missing",
        lambda c: c.by_plugin and _PLUGIN_NAME not in _allowed_plugins(c),
        f"{PLUGINS} lists the plugins that vLLM may load, and ckptfix is not among them.",
        where=config_key(PLUGINS),
        workaround=lambda c: Workaround(env={PLUGINS: ",".join([*_allowed_plugins(c), _PLUGIN_NAME])}),
        fix=f"ckptfix must be in {PLUGINS}, unless that is unset.",
    ),
    VllmRule(
        "vllm-dtype-refused",
        "flag-conflict",
        lambda c: (
            c.quantized
            and (
                c.server.asked_dtype == "float32"
                or (c.server.asked_dtype == "float16" and (c.by_plugin or c.dialect == "mxfp4"))
            )
        ),
        "vLLM does not serve the {c.dialect} layout in {c.server.asked_dtype}, and stops at start-up.",
        measured=(25, 34, 35),
        where=_AT_DTYPE,
        workaround=_IN_BFLOAT16,
        summary="MXFP4 and the plugin's layouts take only bfloat16, and no quantized layout takes float32.",
    ),
    VllmRule(
        "vllm-quantization-mismatch",
        "flag-conflict",
        lambda c: c.is_once and _contradicts_method(c),
        "--quantization does not name this checkpoint's method, so vLLM stops at start-up. It needs no such flag.",
        measured=(25, 34, 35),
        where=config_key("--quantization"),
        workaround=dropping("--quantization", default="None"),
    ),
    VllmRule(
        "vllm-quantization-not-judged",
        "engine-fault",
        lambda c: c.is_once and _replaces_method(c),
        "--quantization makes vLLM quantize or read the weights in a way that ckptfix has not judged.",
        where=config_key("--quantization"),
        severity="warning",
        fix="Leave it out, or check the server with ckptfix probe.",
    ),
    VllmRule(
        "vllm-fp8-cache-on-ampere",
        "flag-conflict",
        lambda c: c.is_attention and _gets_fp8_cache(c) and not takes_fp8_cache(c.loader, c.deployment),
        "Before sm_89, only Triton runs attention with sinks, and it refuses an FP8 KV cache there.",
        where=_AT_CACHE,
        workaround=setting("--kv-cache-dtype", "bfloat16"),
    ),
    VllmRule(
        "vllm-declared-cache-unused",
        "flag-corrected",
        lambda c: c.is_attention and _cannot_have_declared_cache(c) and not _gets_fp8_cache(c),
        "The checkpoint declares an FP8 KV cache, which Triton's attention refuses before sm_89. Sinks leave no other.",
        where=_AT_CACHE,
        fix="The serve command has --kv-cache-dtype bfloat16, which takes twice the memory.",
    ),
    VllmRule(
        "vllm-e5m2-cache-refused",
        "flag-conflict",
        _refuses_e5m2_cache,
        "vLLM refuses an fp8_e5m2 KV cache for layouts that can hold KV scales.",
        where=_AT_CACHE,
        workaround=lambda c: setting(
            "--kv-cache-dtype", "fp8" if takes_fp8_cache(c.loader, c.deployment) else "bfloat16"
        ),
        fix="A cache in fp8 or bfloat16 is taken.",
    ),
    VllmRule(
        "vllm-cache-not-judged",
        "kv-cache-unsupported",
        lambda c: c.is_attention and not c.server.has_plain_cache and c.server.kv_cache_dtype not in _FP8_CACHES,
        "ckptfix has not judged this --kv-cache-dtype.",
        where=_AT_CACHE,
        fix=_PROBE,
    ),
    VllmRule(
        "vllm-attention-lacks-sinks",
        "flag-conflict",
        lambda c: (
            c.is_attention
            and c.loader.has_attention_sinks
            and c.generation == 80
            and c.server.choice("--attention-backend") not in (None, "triton_attn")
        ),
        "Before sm_89, only Triton runs attention with sinks, and vLLM stops at any other --attention-backend.",
        where=config_key("--attention-backend"),
        workaround=dropping("--attention-backend"),
    ),
    VllmRule(
        "vllm-longer-than-model",
        "flag-conflict",
        _exceeds_model_length,
        "--max-model-len is over the model's max_position_embeddings, {c.server.longest_context:,}, so vLLM stops at "
        "start-up.",
        where=config_key("--max-model-len"),
        workaround=lambda c: setting("--max-model-len", c.server.longest_context),
        fix=f"{ALLOWS_LONG_CONTEXT}=1 lifts the limit, for a model that was trained for more.",
        summary="vLLM refuses a --max-model-len over the model's max_position_embeddings.",
    ),
    VllmRule(
        "vllm-exchange-pads-width",
        "flag-conflict",
        lambda c: _plugin_exchanges_by(c, _PADDING_EXCHANGES) and c.traits.columns % TRTLLM_WIDTH != 0,
        "This --all2all-backend pads the experts' width of {c.traits.columns}, which the plugin does not allow.",
        where=config_key("--all2all-backend"),
        workaround=_WITHOUT_EXCHANGE,
        fix=by_converting("To keep that backend, pad the hidden size:", "--pad-hidden", str(TRTLLM_WIDTH)),
        summary="DeepEP pads the experts' width at run time, and the plugin loads only the stored one.",
    ),
    VllmRule(
        "vllm-exchange-groups-tokens",
        "flag-conflict",
        lambda c: _plugin_exchanges_by(c, _GROUPING_EXCHANGES),
        "This --all2all-backend groups tokens by expert, and the plugin's kernel does not take them so.",
        where=config_key("--all2all-backend"),
        workaround=_WITHOUT_EXCHANGE,
        summary="The plugin refuses the token exchanges that group tokens by expert.",
    ),
)
