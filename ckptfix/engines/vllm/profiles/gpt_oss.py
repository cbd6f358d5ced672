"""gpt-oss in vLLM, whose loader for it maps a fixed list of keys, and whose kernels often lack its biases."""

from ckptfix.engines.deployment import setting
from ckptfix.engines.engine import Profile
from ckptfix.engines.requirements import TRTLLM_WIDTH
from ckptfix.engines.rules import EVERY_RELEASE, Case, Rule, before, config_key, stored
from ckptfix.engines.settings import Loader
from ckptfix.engines.vllm.flags import AT_BACKEND, on_backend
from ckptfix.models.families.gpt_oss import FAMILY, SWIGLU_ALPHA, SWIGLU_LIMIT, has_usual_attention_factor
from ckptfix.models.model import PLUGIN_DIALECTS
from ckptfix.remedies import by_converting
from ckptfix.storage.documents import Document, section

_EPSILON = 1e-5
_YARN_DEFAULTS = {"beta_fast": 32.0, "beta_slow": 1.0}


def _dense_on_cutlass(case: Case) -> bool:
    """Two of the reports are of releases from before the table, where the one exact output is dense."""
    deployment = case.deployment
    first_on_triton = {90: 23, 100: 25, 120: 25}.get(case.generation, 0)
    is_old_default = deployment.release < first_on_triton and not deployment.moe_backend and deployment.dp == 1
    return case.experts and not case.quantized and (is_old_default or case.kernel == "flashinfer_cutlass")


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

_KERNELS = (
    Rule(
        "vllm-triton-drops-biases",
        "kernel-drops-bias",
        lambda c: c.integer and c.kernel == "triton" and c.outcome.loads,
        "Integer experts that Marlin does not take run on Triton, which leaves out their biases.",
        here="Marlin needs groups of 32, 64 or 128, and a hidden size that is a multiple of 128; it is "
        "{c.traits.columns}.",
        where=stored("bias"),
        fix=by_converting("ckptfix convert pads the hidden size, so that Marlin runs them.", to=None, moe_backend=None),
        workaround=on_backend("humming"),
    ),
    Rule(
        "vllm-cutlass-reads-halves",
        "kernel-drops-bias",
        _dense_on_cutlass,
        "FlashInfer CUTLASS takes the interleaved rows of dense experts for halves. Before 0.25, vLLM chooses it on "
        "Blackwell, and before 0.23 on Hopper.",
        where=stored("bias"),
        workaround=on_backend("triton"),
        fix="From 0.25, vLLM chooses Triton for them unless told otherwise.",
    ),
    Rule(
        "vllm-flashinfer-int4-drops-biases",
        "engine-fault",
        lambda c: (
            (c.kernel, c.format, c.group, c.generation) == ("marlin", "int4", 32, 100)
            and c.outcome.loads
            and not (c.asymmetric or c.by_plugin or c.deployment.moe_backend)
        ),
        "If the server has VLLM_USE_FLASHINFER_MOE_INT4=1, groups of 32 go to a kernel that drops the expert biases.",
        range(31, 36),
        where=config_key("group_size"),
        severity="warning",
        fix="Leaving that variable unset does as well.",
        workaround=on_backend("marlin"),
    ),
    Rule(
        "vllm-trtllm-buffer-size",
        "engine-fault",
        lambda c: c.dialect == "mxfp4" and c.deployment.exchanges_tokens and c.is_padded_by_trtllm,
        "With DP and EP, FlashInfer TRTLLM's output has the hidden size and its buffer the padded one, so vLLM stops "
        "at start-up (vLLM issue 52051).",
        before(33),
        here="The hidden size is {c.traits.columns}.",
        reported=(26,),
        where=config_key("hidden_size", "--ep"),
        fix=by_converting(
            f"Leaving out --ep avoids it, as does vLLM 0.33. ckptfix convert --pad-hidden {TRTLLM_WIDTH} removes its "
            "cause.",
            pad_hidden=TRTLLM_WIDTH,
        ),
        workaround=on_backend("marlin"),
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
        divides_intermediate_under_ep=True,
        has_attention_sinks=True,
        slides_every_other_layer=True,
        needs_marlin_for_integers=True,  # Triton leaves out the expert biases.
    ),
    reasoning_parser="openai_gptoss",
    tool_parser="openai",
    faults=(*_SETTINGS, *_KERNELS),
)
