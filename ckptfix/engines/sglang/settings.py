"""Faults in the flags of `sglang serve`."""

from collections.abc import Iterator, Mapping

from ckptfix.engines.deployment import Workaround, dropping, setting
from ckptfix.engines.rules import Case, Rule, config_key
from ckptfix.engines.sglang.flags import (
    AT_RUNNER,
    CUTLASS,
    MARLIN_RUNNER,
    TRITON,
    attention_backends,
    attention_replicas,
    on_runner,
    refused_flags,
)
from ckptfix.engines.sglang.memory import STATES_OF_A_REQUEST

ALLOWS_LONG_CONTEXT = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"
_AT_CACHE = config_key("--kv-cache-dtype")
_AT_QUANTIZATION = config_key("--quantization")
_JUDGED_CACHES = (None, "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")
_CACHES_OF_VLLM = {"fp8": "fp8_e4m3", "float16": "auto"}
_OTHER_NAMES = {"gptq": ("gptq_marlin",), "awq": ("awq_marlin",)}
_OTHER_READINGS = {
    "gptq": ("moe_wna16",),
    "awq": ("moe_wna16",),
    "fp8": ("modelopt_fp4", "nvfp4_online"),
    "compressed-tensors": ("w8a8_int8", "w8a8_fp8"),
}


def _replaces_method(case: Case) -> bool:
    asked = case.settings.choice("--quantization")
    if case.dialect == "dense":
        return asked not in (None, "unquant")
    return asked in ("humming", *_OTHER_READINGS.get(case.method, ()))


def _contradicts_method(case: Case) -> bool:
    """For ModelOpt, SGLang puts its own name in place of the user's."""
    is_its_name = case.settings.choice("--quantization") in (None, case.method, *_OTHER_NAMES.get(case.method, ()))
    return not (is_its_name or case.dialect in ("dense", "modelopt") or _replaces_method(case))


def _without_quantization(case: Case) -> Workaround | None:
    """No value of that flag overrules one in a config file."""
    is_in_file = any(flag.name == "--quantization" and not flag.words for flag in case.deployment.engine_flags)
    return None if is_in_file else dropping("--quantization")


def _exceeds_model_length(case: Case) -> bool:
    settings = case.settings
    is_allowed = settings.is_on(ALLOWS_LONG_CONTEXT) or any(
        settings.config.get(key) != case.model.config.get(key) for key in ("rope_scaling", "rope_parameters")
    )
    return case.is_whole_model and not is_allowed and settings.context_length > (settings.longest_context or 0) > 0


def _has_too_few_states(case: Case) -> bool:
    is_few = case.settings.count("--max-mamba-cache-size") in range(STATES_OF_A_REQUEST)
    return case.traits.role == "in_proj" and is_few and not case.settings.has("--disable-radix-cache")


def _goes_through_deepep(case: Case) -> bool:
    return case.experts and case.settings.choice("--moe-a2a-backend") == "deepep"


def unjudged_flags(case: Case) -> Iterator[str]:
    """Name the flags that bring in kernels, or a way of loading, for which there is no evidence."""
    if _replaces_method(case):
        yield "--quantization"
    if case.settings.kv_cache_dtype not in (*_JUDGED_CACHES, *_CACHES_OF_VLLM):
        yield "--kv-cache-dtype"
    yield from filter(case.settings.choice, ("--moe-a2a-backend", "--fp4-gemm-backend", "--model-impl"))


def on_triton_attention(case: Case) -> Workaround:
    """Return the workaround that puts Triton in the place of each attention backend that the command names."""
    return Workaround(dict.fromkeys(attention_backends(case.deployment), "triton"))


def parser_rule(name: str, parsers: Mapping[str, str]) -> Rule:
    """Return a family's rule for the parsers that have other names in vLLM, given SGLang's name for each."""

    def corrections(case: Case) -> dict[str, str]:
        given = {flag: case.settings.choice(flag) or "" for flag in ("--reasoning-parser", "--tool-call-parser")}
        return {flag: parsers[parser] for flag, parser in given.items() if case.is_whole_model and parser in parsers}

    return Rule(
        name,
        "flag-conflict",
        lambda case: bool(corrections(case)),
        "That is vLLM's name for the parser, at which {engine} stops.",
        where=lambda case: list(corrections(case)),
        workaround=lambda case: Workaround(corrections(case)),
        fix=f"SGLang calls it {' or '.join(dict.fromkeys(parsers.values()))}.",
    )


RULES = (
    Rule(
        "sglang-flag-refused",
        "flag-conflict",
        lambda c: c.is_whole_model and any(refused_flags(c.deployment)),
        "{engine} stops at these flags, which are misspelled, are vLLM's, or were removed.",
        where=lambda c: list(refused_flags(c.deployment)),
        fix="Give SGLang's own flags in their place.",
    ),
    Rule(
        "sglang-architectures-absent",
        "engine-cannot-load",
        lambda c: c.is_whole_model and not c.settings.config.get("architectures"),
        "{engine} finds the model's class by the config's architectures, and there are none.",
        where=config_key("architectures"),
        config_repair=lambda c: {"architectures": [c.family.model_class]},
    ),
    Rule(
        "sglang-cutlass-partial-ep",
        "flag-conflict",
        lambda c: c.kernel == CUTLASS and c.settings.expert_parallel_size not in (1, c.deployment.tp),
        "FlashInfer CUTLASS needs an --ep-size of 1, or of the whole --tp-size.",
        where=AT_RUNNER,
        workaround=lambda c: on_runner(MARLIN_RUNNER if c.format == "nvfp4" else TRITON),
        fix="Another runner takes that size.",
    ),
    Rule(
        "sglang-no-deepep",
        "flag-conflict",
        lambda c: _goes_through_deepep(c) and (c.family.stacks_experts or c.kernel in (MARLIN_RUNNER, CUTLASS)),
        "Neither stacked experts, nor Marlin, nor FlashInfer CUTLASS takes tokens from DeepEP.",
        where=config_key("--moe-a2a-backend"),
        workaround=dropping("--moe-a2a-backend", default="none"),
    ),
    Rule(
        "sglang-dtype-refused",
        "flag-conflict",
        lambda c: c.quantized and c.dialect != "mxfp4" and c.settings.asked_dtype == "float32",
        "{engine} does not serve this quantized layout in float32, and stops at start-up.",
        where=config_key("--dtype"),
        workaround=setting("--dtype", "bfloat16"),
    ),
    Rule(
        "sglang-quantization-mismatch",
        "flag-conflict",
        lambda c: c.is_whole_model and _contradicts_method(c),
        "--quantization does not name this checkpoint's method, so {engine} stops at start-up.",
        where=_AT_QUANTIZATION,
        workaround=_without_quantization,
        fix="It needs no such flag.",
    ),
    Rule(
        "sglang-cache-name-refused",
        "flag-conflict",
        lambda c: c.is_whole_model and c.settings.kv_cache_dtype in _CACHES_OF_VLLM,
        "That --kv-cache-dtype is vLLM's spelling, at which {engine} stops.",
        where=_AT_CACHE,
        workaround=lambda c: setting("--kv-cache-dtype", _CACHES_OF_VLLM[c.settings.kv_cache_dtype or ""]),
        fix="SGLang has auto, bfloat16, fp8_e4m3 and fp8_e5m2.",
    ),
    Rule(
        "sglang-longer-than-model",
        "flag-conflict",
        _exceeds_model_length,
        "{engine} stops at start-up where --context-length is over the model's max_position_embeddings.",
        here="That is {c.settings.longest_context:,}.",
        where=config_key("--context-length"),
        workaround=lambda c: setting("--context-length", c.settings.longest_context),
        fix=f"{ALLOWS_LONG_CONTEXT}=1 lifts the limit, for a model that was trained for more.",
    ),
    Rule(
        "sglang-replicas-with-attention-dp",
        "flag-conflict",
        lambda c: c.is_whole_model and c.deployment.dp > 1 and attention_replicas(c.deployment) > 1,
        "{engine} takes --dp-size or --attn-dp-size, and not both.",
        where=config_key("--dp-size", "--attn-dp-size"),
        fix="Leave one out.",
    ),
    Rule(
        "sglang-attention-needs-hopper",
        "flag-conflict",
        lambda c: c.is_attention and c.generation < 90 and "trtllm_mha" in attention_backends(c.deployment).values(),
        "{engine} has trtllm_mha only from sm_90.",
        where=lambda c: list(attention_backends(c.deployment)),
        workaround=on_triton_attention,
        fix="With none named, SGLang chooses one that suits the GPU.",
    ),
    Rule(
        "sglang-too-few-mamba-states",
        "flag-conflict",
        _has_too_few_states,
        f"With prefix caching, one request takes {STATES_OF_A_REQUEST} Mamba states, and the cache has fewer.",
        where=config_key("--max-mamba-cache-size"),
        fix="Raise it, or leave it out.",
    ),
)
