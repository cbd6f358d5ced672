"""Faults in the flags of `vllm serve`, and in the settings that it takes from the config."""

from collections.abc import Iterator

from ckptfix.engines.deployment import Deployment, dropping, setting
from ckptfix.engines.rules import Case, Rule, config_key
from ckptfix.engines.settings import Loader
from ckptfix.models.model import PLUGIN_DIALECTS, Model

ALLOWS_LONG_CONTEXT = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"
_LOADS_KV_SCALES = ("modelopt", "compressed-tensors", "fp8", *PLUGIN_DIALECTS)
_FIRST_SM_WITH_FP8 = 89
_IN_BFLOAT16 = setting("--dtype", "bfloat16")
_AT_DTYPE, _AT_CACHE = config_key("--dtype"), config_key("--kv-cache-dtype")
_OTHER_NAMES = {
    "gptq": ("gptq_marlin", "auto_gptq", "marlin"),
    "awq": ("awq_marlin", "auto_awq", "marlin"),
    "auto-round": ("inc",),
}
_QUANTIZES_ON_LOAD = ("fp8", "mxfp", "int8_", "nvfp4_", "online", "bitsandbytes", "experts_int8", "torchao", "humming")
_FP8_CACHES = ("fp8", "fp8_e4m3", "fp8_e5m2")
_LINEAR = (None, "marlin", "humming")


def takes_fp8_cache(loader: Loader, deployment: Deployment) -> bool:
    """Whether any attention kernel that runs this family on the GPU reads an FP8 cache."""
    return not loader.has_attention_sinks or deployment.sm >= _FIRST_SM_WITH_FP8


def declared_cache_flag(loader: Loader, model: Model, deployment: Deployment) -> str | None:
    """Return the --kv-cache-dtype for the cache that the checkpoint declares. vLLM would obey one that fails here."""
    if model.kv_cache is None or model.dialect not in _LOADS_KV_SCALES:
        return None
    return "fp8" if model.kv_cache == "fp8" and takes_fp8_cache(loader, deployment) else "bfloat16"


def _replaces_method(case: Case) -> bool:
    """Whether --quantization makes vLLM quantize or read the weights in a way of its own."""
    asked = case.settings.choice("--quantization")
    if asked is None or asked == case.method:
        return False
    if case.dialect == "dense":
        return asked.startswith(_QUANTIZES_ON_LOAD)
    if asked == "humming":
        return case.dialect not in ("mxfp4", *PLUGIN_DIALECTS)
    return (asked, case.dialect) in (("moe_wna16", "gptq"), ("moe_wna16", "awq"), ("mxfp4", "modelopt"))


def _contradicts_method(case: Case) -> bool:
    """For ModelOpt and OpenAI's MXFP4, vLLM puts its own name in place of the user's."""
    asked = case.settings.choice("--quantization")
    if asked in (None, case.method, *_OTHER_NAMES.get(case.method, ())) or _replaces_method(case):
        return False
    return asked == "humming" or case.dialect not in ("modelopt", "mxfp4")


def _cannot_have_declared_cache(case: Case) -> bool:
    is_left_open = case.settings.choice("--kv-cache-dtype") is None
    return is_left_open and case.model.kv_cache == "fp8" and case.settings.kv_cache_dtype == "bfloat16"


def _gets_fp8_cache(case: Case) -> bool:
    """Under a command that does not say, vLLM obeys its own layouts' label. ckptfix's command always says."""
    obeys_label = case.deployment.has_users_command and case.dialect not in PLUGIN_DIALECTS
    return case.settings.has_fp8_cache or (obeys_label and _cannot_have_declared_cache(case))


def _refuses_e5m2_cache(case: Case) -> bool:
    declares_cache = case.dialect == "compressed-tensors" and case.model.kv_cache is not None
    has_cache_method = declares_cache or case.dialect in ("modelopt", "fp8", *PLUGIN_DIALECTS)
    return case.is_attention and case.settings.kv_cache_dtype == "fp8_e5m2" and has_cache_method


def _exceeds_model_length(case: Case) -> bool:
    settings = case.settings
    is_allowed = settings.is_on(ALLOWS_LONG_CONTEXT)
    if not case.is_whole_model or is_allowed or settings.has("--hf-overrides") or settings.longest_context is None:
        return False
    return settings.context_length > settings.longest_context > 0


def unjudged_flags(case: Case) -> Iterator[str]:
    """Name the flags that bring in kernels, or a way of loading, for which there is no evidence."""
    settings = case.settings
    if _replaces_method(case):
        yield "--quantization"
    if not settings.has_plain_cache and settings.kv_cache_dtype not in _FP8_CACHES:
        yield "--kv-cache-dtype"
    if settings.sublayers("mamba") and settings.has_quantized_state:
        yield "--mamba-ssm-cache-dtype"
    if case.dialect not in ("dense", "mxfp4", *PLUGIN_DIALECTS) and settings.choice("--linear-backend") not in _LINEAR:
        yield "--linear-backend"
    if settings.choice("--model-impl") not in (None, "vllm"):
        yield "--model-impl"
    yield from filter(settings.has, ("--quantization-config", "--hf-config-path", "--model-weights"))


RULES = (
    Rule(
        "vllm-dtype-refused",
        "flag-conflict",
        lambda c: (
            c.quantized
            and (
                c.settings.asked_dtype == "float32"
                or (c.settings.asked_dtype == "float16" and (c.by_plugin or c.dialect == "mxfp4"))
            )
        ),
        "MXFP4 and the plugin's layouts take only bfloat16, and no quantized layout takes float32.",
        here="In {c.settings.asked_dtype}, vLLM stops at start-up.",
        where=_AT_DTYPE,
        workaround=_IN_BFLOAT16,
    ),
    Rule(
        "vllm-quantization-mismatch",
        "flag-conflict",
        lambda c: c.is_whole_model and _contradicts_method(c),
        "--quantization does not name this checkpoint's method, so vLLM stops at start-up. It needs no such flag.",
        where=config_key("--quantization"),
        workaround=dropping("--quantization", default="None"),
    ),
    Rule(
        "vllm-fp8-cache-on-ampere",
        "flag-conflict",
        lambda c: c.is_attention and _gets_fp8_cache(c) and not takes_fp8_cache(c.loader, c.deployment),
        "Before sm_89, only Triton runs attention with sinks, and it refuses an FP8 KV cache there.",
        where=_AT_CACHE,
        workaround=setting("--kv-cache-dtype", "bfloat16"),
    ),
    Rule(
        "vllm-declared-cache-unused",
        "flag-corrected",
        lambda c: c.is_attention and _cannot_have_declared_cache(c) and not _gets_fp8_cache(c),
        "The checkpoint declares an FP8 KV cache, which Triton's attention refuses before sm_89. Sinks leave no other.",
        where=_AT_CACHE,
        fix="The serve command has --kv-cache-dtype bfloat16, which takes twice the memory.",
    ),
    Rule(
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
    Rule(
        "vllm-attention-lacks-sinks",
        "flag-conflict",
        lambda c: (
            c.is_attention
            and c.loader.has_attention_sinks
            and c.generation == 80
            and c.settings.choice("--attention-backend") not in (None, "triton_attn")
        ),
        "Before sm_89, only Triton runs attention with sinks, and vLLM stops at any other --attention-backend.",
        where=config_key("--attention-backend"),
        workaround=dropping("--attention-backend"),
    ),
    Rule(
        "vllm-longer-than-model",
        "flag-conflict",
        _exceeds_model_length,
        "vLLM stops at start-up where --max-model-len is over the model's max_position_embeddings.",
        here="That is {c.settings.longest_context:,}.",
        where=config_key("--max-model-len"),
        workaround=lambda c: setting("--max-model-len", c.settings.longest_context),
        fix=f"{ALLOWS_LONG_CONTEXT}=1 lifts the limit, for a model that was trained for more.",
    ),
)
