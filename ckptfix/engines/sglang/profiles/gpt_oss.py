"""gpt-oss in SGLang, whose loader knows bf16 and OpenAI's MXFP4, and drops every other key in silence."""

from ckptfix.codes.entry import CONVERT
from ckptfix.engines.deployment import setting
from ckptfix.engines.engine import Profile
from ckptfix.engines.rules import Case, Rule, config_key, stored
from ckptfix.engines.settings import Loader
from ckptfix.engines.sglang.flags import (
    AT_RUNNER,
    CUTLASS,
    FLASHINFER_MXFP4,
    MARLIN_RUNNER,
    TRITON,
    TRTLLM,
    attention_backends,
    config_dtype,
    on_runner,
)
from ckptfix.engines.sglang.settings import on_triton_attention, parser_rule
from ckptfix.models.families.gpt_oss import FAMILY, SWIGLU_ALPHA, has_usual_attention_factor
from ckptfix.models.model import Model
from ckptfix.storage.documents import Document

_ATTENTION_WITH_SINKS = ("triton", "trtllm_mha", "fa3", "fa4", "aiter")


def _unread_settings(case: Case) -> Document:
    """Return each setting under the name that SGLang reads, where that would have another value."""
    settings, config = case.model.architecture.settings, case.settings.config
    wanted = {"hidden_act_alpha": settings["swiglu_alpha"], "num_experts_per_tok": settings["num_experts_per_tok"]}
    wanted["hidden_act"] = "silu"
    read = {"hidden_act_alpha": SWIGLU_ALPHA, "num_experts_per_tok": 4, "hidden_act": "silu"} | config
    return {key: value for key, value in wanted.items() if case.is_whole_model and read[key] != value}


def _harmless_codes(model: Model) -> tuple[str, ...]:
    """SGLang never ties this family, and so uses the lm_head that is stored."""
    return ("embeddings-tied",) if model.matrices["lm_head"].codes.origin.startswith("lm_head.") else ()


_FAULTS = (
    Rule(
        "sglang-runner-unfit",
        "engine-cannot-load",
        lambda c: (
            c.kernel in (MARLIN_RUNNER, FLASHINFER_MXFP4)
            and c.dialect == "mxfp4"
            and c.generation not in (90, 100, 120)
        ),
        "{engine} runs MXFP4 on Marlin and FlashInfer only on Hopper and Blackwell, and stops once it has loaded.",
        where=AT_RUNNER,
        workaround=on_runner(None),
    ),
    Rule(
        "sglang-flashinfer-drops-biases",
        "kernel-drops-bias",
        lambda c: not c.quantized and c.kernel in (CUTLASS, TRTLLM),
        "Only Triton is given the biases of dense experts.",
        where=stored("bias"),
        workaround=on_runner(TRITON),
    ),
    parser_rule("sglang-openai-parsers-refused", {"openai": "gpt-oss", "openai_gptoss": "gpt-oss"}),
    Rule(
        "sglang-settings-renamed",
        "setting-ignored",
        lambda c: bool(_unread_settings(c)),
        "{engine} takes SwiGLU's alpha and the experts of a token from these keys, and needs a hidden_act of silu.",
        where=lambda c: list(_unread_settings(c)),
        config_repair=_unread_settings,
        fix=CONVERT,
    ),
    Rule(
        "sglang-attention-factor-ignored",
        "setting-ignored",
        lambda c: c.is_whole_model and not has_usual_attention_factor(c.model.architecture.settings),
        "{engine} gives YaRN the attention factor that its scaling factor implies.",
        where=config_key("attention_factor"),
    ),
    Rule(
        "sglang-config-dtype",
        "engine-cannot-load",
        lambda c: c.is_whole_model and config_dtype(c.settings.config) not in (None, "bfloat16"),
        "{engine} builds gpt-oss's attention in the config's dtype, whatever --dtype says. Beside bfloat16 that stops "
        "it, and in float16 the model is reported to overflow.",
        where=config_key("dtype"),
    ),
    Rule(
        "sglang-dtype-not-bfloat16",
        "flag-conflict",
        lambda c: c.is_whole_model and c.dialect == "dense" and c.settings.asked_dtype not in (None, "bfloat16"),
        "{engine} builds gpt-oss's attention in the config's dtype, and the rest in that of --dtype.",
        where=config_key("--dtype"),
        workaround=setting("--dtype", "bfloat16"),
    ),
    Rule(
        "sglang-attention-lacks-sinks",
        "flag-conflict",
        lambda c: (
            c.is_attention
            and any(name not in _ATTENTION_WITH_SINKS for name in attention_backends(c.deployment).values())
        ),
        "gpt-oss's attention has sinks, so {engine} stops at any backend but triton, trtllm_mha, fa3 and fa4.",
        where=lambda c: list(attention_backends(c.deployment)),
        workaround=on_triton_attention,
        fix="With none named, SGLang chooses one that suits the GPU.",
    ),
    Rule(
        "sglang-fp8-cache-on-ampere",
        "flag-conflict",
        lambda c: c.is_attention and c.generation == 80 and c.settings.kv_cache_dtype == "fp8_e4m3",
        "Before sm_89, gpt-oss's attention runs on Triton, which has no E4M3 there.",
        where=config_key("--kv-cache-dtype"),
        workaround=setting("--kv-cache-dtype", "bfloat16"),
    ),
)

PROFILE = Profile(
    family=FAMILY.name,
    targets=("mxfp4", "bf16"),
    loader=Loader(repeats_kv_heads=True),
    reasoning_parser="gpt-oss",
    tool_parser="gpt-oss",
    faults=_FAULTS,
    harmless_codes=_harmless_codes,
)
