"""gpt-oss in vLLM, whose loader for it maps a fixed list of keys, and whose kernels often lack its biases."""

from ckptfix.engines.deployment import setting
from ckptfix.engines.engine import Profile
from ckptfix.engines.rules import AT_METHOD, Case, Rule, config_key, stored
from ckptfix.engines.settings import Loader
from ckptfix.engines.vllm.flags import AT_BACKEND, on_backend
from ckptfix.engines.vllm.kernels import is_padded_by_trtllm
from ckptfix.engines.vllm.releases import EVERY_RELEASE, TRTLLM_WIDTH, UPGRADE, before, since
from ckptfix.models.families.gpt_oss import FAMILY, SWIGLU_ALPHA, SWIGLU_LIMIT, has_usual_attention_factor
from ckptfix.models.model import PLUGIN_DIALECTS
from ckptfix.remedies import by_converting
from ckptfix.storage.documents import Document, section

_SCALES = stored("scales", "global_scale", "input_scale")
_EPSILON = 1e-5
_YARN_DEFAULTS = {"beta_fast": 32.0, "beta_slow": 1.0}
_FIRST_VERSION = (0, 10, 1)


def _modelopt_experts(case: Case) -> bool:
    return case.dialect == "modelopt" and case.experts and case.format in ("nvfp4", "fp8", "mxfp8")


def _experts_apart(case: Case) -> bool:
    return case.experts and case.traits.stored_apart


def _integer_experts(case: Case) -> bool:
    fused = case.experts and not case.traits.stored_apart
    return fused and case.integer and case.dialect == "compressed-tensors"


def _nvfp4_on_trtllm(case: Case) -> bool:
    asked = case.deployment.moe_backend == "flashinfer_trtllm" and case.generation == 100
    return asked and case.experts and case.format == "nvfp4" and not case.by_plugin


def _ignored_settings(case: Case) -> list[str]:
    if not case.experts:
        return []
    # Padding the hidden size lowers the stored epsilon; what ignoring that costs is counted as rounding.
    settings = case.model.architecture.family.settings(case.model.original_config)
    layers = range(case.model.architecture.number("num_hidden_layers"))
    fixed: dict[str, object] = {
        "rms_norm_eps": _EPSILON,
        "layer_types": [("sliding_attention", "full_attention")[layer % 2] for layer in layers],
    }
    if not case.by_plugin:
        fixed |= {"swiglu_limit": SWIGLU_LIMIT, "swiglu_alpha": SWIGLU_ALPHA}
    return [key for key, value in fixed.items() if settings[key] not in (value, None)]


def _rope_key(case: Case) -> str:
    return "rope_scaling" if section(case.model.config, "rope_scaling") else "rope_parameters"


def _absent_betas(case: Case) -> list[str]:
    rope = section(case.model.config, _rope_key(case))
    is_yarn = case.model.architecture.settings["rope_type"] == "yarn"
    return [key for key in _YARN_DEFAULTS if case.is_whole_model and is_yarn and rope.get(key) is None]


def _with_betas(case: Case) -> Document:
    betas = {key: _YARN_DEFAULTS[key] for key in _absent_betas(case)}
    return {_rope_key(case): section(case.model.config, _rope_key(case)) | betas}


def _ignored_rope(case: Case) -> list[str]:
    """With no rope settings at all, transformers supplies the family's YaRN."""
    settings = case.model.architecture.settings
    if not case.is_whole_model or not section(case.model.config, _rope_key(case)):
        return []
    if settings["rope_type"] != "yarn":
        return ["rope_type"]
    return [] if has_usual_attention_factor(settings) else ["attention_factor"]


def _overflows(case: Case) -> bool:
    """Where vLLM refuses float16 outright, another rule says so."""
    is_refused = case.dialect in ("mxfp4", *PLUGIN_DIALECTS)
    return case.is_whole_model and case.settings.asked_dtype == "float16" and not is_refused


_SETTINGS = (
    Rule(
        "vllm-too-old-for-gpt-oss",
        "engine-cannot-load",
        lambda c: c.is_whole_model and c.deployment.version < _FIRST_VERSION,
        "vLLM has gpt-oss from 0.10.1.",
        (20,),
        where=config_key("--vllm"),
        fix="Upgrade vLLM.",
    ),
    Rule(
        "vllm-yarn-betas-absent",
        "engine-cannot-load",
        lambda c: bool(_absent_betas(c)),
        "vLLM reads YaRN's beta_fast and beta_slow with no default, and stops with a KeyError.",
        where=_absent_betas,
        config_repair=_with_betas,
    ),
    Rule(
        "vllm-always-yarn",
        "setting-ignored",
        lambda c: bool(_ignored_rope(c)),
        "vLLM always builds gpt-oss's rope as YaRN, with the attention factor that its scaling factor implies.",
        where=_ignored_rope,
    ),
    Rule(
        "vllm-attention-biases-unfilled",
        "parameters-unfilled",
        lambda c: c.is_whole_model and not c.model.architecture.flag("attention_bias", True),
        "vLLM always builds gpt-oss's attention with biases, and this model has none.",
        where=config_key("attention_bias"),
        config_repair=lambda c: {"attention_bias": True},
    ),
    Rule(
        "vllm-dense-float16-overflows",
        "flag-conflict",
        lambda c: _overflows(c) and c.dialect == "dense",
        "Dense gpt-oss is reported to overflow in float16.",
        reported=EVERY_RELEASE,
        where=config_key("--dtype"),
        workaround=setting("--dtype", "bfloat16"),
    ),
    Rule(
        "vllm-float16-may-overflow",
        "flag-conflict",
        lambda c: _overflows(c) and c.dialect != "dense",
        "Dense gpt-oss is reported to overflow in float16, and a quantized one has the same activations.",
        reported=EVERY_RELEASE,
        where=config_key("--dtype"),
        severity="warning",
        workaround=setting("--dtype", "bfloat16"),
    ),
)

_LOADING = (
    Rule(
        "vllm-modelopt-experts-skipped",
        "keys-skipped",
        _modelopt_experts,
        "vLLM's ModelOpt path has no parameters for gpt-oss's expert biases, nor a name for these scales.",
        measured=(25, 34, 35),
        where=stored("bias", "scales", "global_scale", "input_scale"),
    ),
    Rule(
        "vllm-modelopt-experts-unfilled",
        "parameters-unfilled",
        _modelopt_experts,
        "These keys do not reach the experts' w13 and w2 weight scales and input scales.",
        where=_SCALES,
    ),
    Rule(
        "vllm-separate-experts-skipped",
        "keys-skipped",
        _experts_apart,
        "vLLM's gpt-oss loader does not know experts stored as separate linear layers.",
        measured=(34, 35),
    ),
    Rule(
        "vllm-separate-experts-unfilled",
        "parameters-unfilled",
        _experts_apart,
        "These keys do not reach the experts' w13 and w2 weights.",
    ),
    Rule(
        "vllm-too-old-for-integer-experts",
        "engine-cannot-load",
        _integer_experts,
        "Integer gpt-oss experts need vLLM 0.31 or later.",
        before(31),
        measured=(25,),
        where=AT_METHOD,
        fix=UPGRADE,
    ),
    Rule(
        "vllm-zero-points-not-split",
        "engine-cannot-load",
        lambda c: _integer_experts(c) and c.asymmetric and c.ranks > 1,
        "vLLM cannot split gpt-oss's expert zero points among ranks.",
        since(31),
        measured=(34, 35),
        where=stored("zeros"),
        fix=by_converting(
            "Use --ep, or run ckptfix convert with the same --tp and --dp, which writes the same values as int8."
        ),
    ),
    Rule(
        "vllm-channel-scales-first-rank",
        "parameters-unfilled",
        lambda c: _integer_experts(c) and c.traits.per_channel and c.ranks > 1,
        "Only the first rank gets w2's per-channel scales.",
        range(31, 35),
        where=stored("scales"),
    ),
    Rule(
        "vllm-too-old-for-humming",
        "engine-cannot-load",
        lambda c: c.dialect == "humming" and c.quantized and c.release < (31 if c.integer else 32),
        "This layout of the humming method needs vLLM 0.32 or later (0.31 for integers).",
        measured=(25,),
        where=AT_METHOD,
        fix=UPGRADE,
    ),
    Rule(
        "vllm-dense-experts-renamed",
        "engine-cannot-load",
        lambda c: c.experts and not c.quantized,
        "vLLM 0.24 looks for dense gpt-oss experts under names that it no longer has.",
        (24,),
        fix=by_converting("Use another release of vLLM, or run:", to="mxfp4"),
    ),
    Rule(
        "vllm-dense-experts-under-mxfp4",
        "engine-cannot-load",
        lambda c: c.dialect == "mxfp4" and c.experts and not c.quantized,
        "The mxfp4 method takes every layer's experts to be MXFP4.",
    ),
    Rule(
        "vllm-lm-head-always-dense",
        "engine-cannot-load",
        lambda c: c.traits.kind == "lm_head" and c.quantized,
        "vLLM builds gpt-oss's lm_head dense.",
    ),
)

_KERNELS = (
    Rule(
        "vllm-triton-drops-biases",
        "kernel-drops-bias",
        lambda c: c.integer and c.kernel == "triton" and not c.traits.stored_apart,
        "These integer experts would run on Triton. Marlin takes them only in groups of 32, 64 or 128, with a hidden "
        "size that is a multiple of 128; it is {c.traits.columns}.",
        since(31),
        measured=(34, 35),
        where=stored("bias"),
        fix=by_converting("ckptfix convert pads the hidden size, so that Marlin runs them.", to=None, moe_backend=None),
        workaround=on_backend("humming"),
        summary="Integer experts that Marlin does not take run on Triton, which leaves out their biases.",
    ),
    Rule(
        "vllm-cutlass-reads-halves",
        "kernel-drops-bias",
        lambda c: not c.quantized and c.kernel == "flashinfer_cutlass",
        "{engine} would run these dense experts on FlashInfer CUTLASS, which takes their interleaved rows for halves.",
        where=stored("bias"),
        workaround=on_backend("triton"),
        fix="From 0.25, vLLM chooses Triton for them unless told otherwise.",
    ),
    Rule(
        "vllm-flashinfer-int4-drops-biases",
        "engine-fault",
        lambda c: (
            (c.kernel, c.format, c.group, c.generation) == ("marlin", "int4", 32, 100)
            and not (c.asymmetric or c.by_plugin or c.deployment.moe_backend)
        ),
        "If the server has VLLM_USE_FLASHINFER_MOE_INT4=1, groups of 32 go to a kernel that drops the expert biases.",
        since(31),
        where=config_key("group_size"),
        severity="warning",
        fix="Leaving that variable unset does as well.",
        workaround=on_backend("marlin"),
    ),
    Rule(
        "vllm-trtllm-buffer-size",
        "engine-fault",
        lambda c: c.dialect == "mxfp4" and c.deployment.exchanges_tokens and is_padded_by_trtllm(c),
        "With DP and EP, FlashInfer TRTLLM's output has the hidden size, {c.traits.columns}, and its buffer the padded "
        "one, so vLLM stops at start-up (vLLM issue 52051).",
        before(33),
        reported=(26,),
        where=config_key("hidden_size", "--ep"),
        fix=by_converting(
            f"Leaving out --ep avoids it, as does vLLM 0.33. ckptfix convert --pad-hidden {TRTLLM_WIDTH} removes its "
            "cause.",
            pad_hidden=TRTLLM_WIDTH,
        ),
        workaround=on_backend("marlin"),
        summary="With DP and EP, FlashInfer TRTLLM's output and its padded buffer differ in size, so vLLM stops at "
        "start-up (vLLM issue 52051).",
    ),
    Rule(
        "vllm-trtllm-nvfp4-crash",
        "engine-fault",
        _nvfp4_on_trtllm,
        "gpt-oss NVFP4 is reported to crash in FlashInfer TRTLLM's second GEMM (vLLM issue 46641).",
        reported=EVERY_RELEASE,
        where=AT_BACKEND,
        fix=by_converting("Leave out --moe-backend, and run:", to=None, moe_backend=None),
    ),
    Rule(
        "vllm-fixed-settings",
        "setting-ignored",
        lambda c: bool(_ignored_settings(c)),
        "vLLM fixes gpt-oss's epsilon at 1e-5, its SwiGLU limit at 7 and alpha at 1.702, and slides every other layer.",
        where=_ignored_settings,
    ),
)

PROFILE = Profile(
    family=FAMILY.name,
    loader=Loader(
        takes_quantized_lm_head=False,
        takes_quantized_embedding=False,
        takes_modelopt_experts=False,
        splits_zero_points=False,
        skips_unknown_kv_scales=False,
        repeats_kv_heads=False,
        divides_intermediate_under_ep=True,
        has_attention_sinks=True,
        slides_every_other_layer=True,
        needs_marlin_for_integers=True,  # Triton leaves out the expert biases.
    ),
    reasoning_parser="openai_gptoss",
    tool_parser="openai",
    loading_rules=(*_SETTINGS, *_LOADING),
    kernel_rules=_KERNELS,
)
