"""Kernels that fail or serve wrong numbers for a sound checkpoint, and the settings that vLLM ignores."""

from ckptfix.engines.case import EVERY_RELEASE, Case, before, since
from ckptfix.engines.kernels import BACKENDS
from ckptfix.engines.rule import Rule, config_key, stored
from ckptfix.models.gpt_oss import SWIGLU_ALPHA, SWIGLU_LIMIT

_BACKEND = config_key("--moe-backend")
_GPT_OSS_EPSILON = 1e-5
_TRTLLM_ALIGNMENT = 256
_NEMOTRON_REPORT = (26, 27)


def _trtllm_pads_width(case: Case) -> bool:
    return case.kernel == "flashinfer_trtllm" and case.traits.columns % _TRTLLM_ALIGNMENT != 0


def _nemotron_on_trtllm(case: Case) -> bool:
    return not case.gpt_oss and case.format == "nvfp4" and _trtllm_pads_width(case)


def _gpt_oss_nvfp4_on_trtllm(case: Case) -> bool:
    asked = case.deployment.moe_backend == "flashinfer_trtllm" and case.generation == 100
    return asked and case.gpt_oss and case.experts and case.format == "nvfp4" and not case.by_plugin


def _ignored_settings(case: Case) -> list[str]:
    if not (case.gpt_oss and case.experts):
        return []
    # Padding the hidden size lowers the stored epsilon; what ignoring that costs is counted as rounding.
    settings = case.model.architecture.family.behaviour(case.model.original_config)
    layers = range(case.model.architecture.number("num_hidden_layers"))
    fixed: dict[str, object] = {
        "rms_norm_eps": _GPT_OSS_EPSILON,
        "layer_types": [("sliding_attention", "full_attention")[layer % 2] for layer in layers],
    }
    if not case.by_plugin:
        fixed |= {"swiglu_limit": SWIGLU_LIMIT, "swiglu_alpha": SWIGLU_ALPHA}
    return [key for key, value in fixed.items() if settings[key] not in (value, None)]


RULES = (
    Rule(
        "engine-cannot-load",
        lambda c: c.experts and c.kernel is None and c.deployment.moe_backend is not None,
        "{vllm} cannot run these {c.format} experts on --moe-backend {c.deployment.moe_backend}, given the GPU "
        "({c.deployment.gpu}) and their size on a rank ({c.local_shape[0]} x {c.local_shape[1]}).",
        where=_BACKEND,
        fix="Leave out --moe-backend, or run ckptfix convert with the same deployment options.",
    ),
    Rule(
        "engine-cannot-load",
        lambda c: c.experts and c.kernel is None and c.deployment.moe_backend is None,
        "{vllm} has no kernel for these asymmetric {c.format} experts.",
    ),
    Rule(
        "engine-fault",
        lambda c: c.experts and c.kernel is not None and c.kernel not in BACKENDS,
        "ckptfix knows nothing of --moe-backend {c.kernel}, and has not judged the experts' kernel.",
        where=_BACKEND,
        severity="warning",
        fix="Check the server with ckptfix probe.",
    ),
    Rule(
        "kernel-drops-bias",
        lambda c: c.gpt_oss and c.integer and c.kernel == "triton" and not c.traits.stored_apart,
        "These integer experts would run on Triton. Marlin takes them only in groups of 32, 64 or 128, with a hidden "
        "size that is a multiple of 128; it is {c.traits.columns}.",
        since(31),
        measured=(34, 35),
        where=stored("bias"),
        fix="ckptfix convert pads the hidden size, so that Marlin runs them.",
        workaround="humming",
    ),
    Rule(
        "kernel-drops-bias",
        lambda c: c.gpt_oss and not c.quantized and c.kernel == "flashinfer_cutlass",
        "{vllm} would run these dense experts on FlashInfer CUTLASS, which takes their interleaved rows for halves.",
        where=stored("bias"),
        workaround="triton",
        fix="From 0.25, vLLM chooses Triton for them unless told otherwise.",
    ),
    Rule(
        "engine-fault",
        lambda c: (
            c.gpt_oss
            and (c.kernel, c.format, c.group, c.generation) == ("marlin", "int4", 32, 100)
            and not (c.asymmetric or c.by_plugin or c.deployment.moe_backend)
        ),
        "If the server has VLLM_USE_FLASHINFER_MOE_INT4=1, groups of 32 go to a kernel that drops the expert biases.",
        since(31),
        where=config_key("group_size"),
        severity="warning",
        fix="Leaving that variable unset does as well.",
        workaround="marlin",
    ),
    Rule(
        "engine-fault",
        lambda c: c.dialect == "compressed-tensors" and c.traits.per_channel and c.kernel in ("humming", "triton"),
        "Only Marlin takes experts with one scale for each row; on {c.kernel}, vLLM stops at start-up.",
        where=stored("scales"),
        fix="ckptfix convert regroups them exactly.",
        workaround="marlin",
    ),
    Rule(
        "engine-fault",
        _nemotron_on_trtllm,
        "On FlashInfer TRTLLM, which pads the experts' width of {c.traits.columns} at run time, Nemotron is reported "
        "to give fluent but wrong text (vLLM issue 52308).",
        _NEMOTRON_REPORT,
        reported=_NEMOTRON_REPORT,
        where=_BACKEND,
        fix="The report found FlashInfer CUTLASS right on the same GPU.",
        workaround="flashinfer_cutlass",
    ),
    Rule(
        "engine-fault",
        _nemotron_on_trtllm,
        "On FlashInfer TRTLLM, Nemotron is reported to give fluent but wrong text on vLLM 0.26 and 0.27 (vLLM issue "
        "52308). {vllm} pads the experts' width in the same way, and no fix is known.",
        set(EVERY_RELEASE) - set(_NEMOTRON_REPORT),
        reported=EVERY_RELEASE,
        where=_BACKEND,
        severity="warning",
        fix="The report found FlashInfer CUTLASS right on the same GPU.",
        workaround="flashinfer_cutlass",
    ),
    Rule(
        "engine-fault",
        lambda c: c.dialect == "mxfp4" and c.exchanges_tokens and _trtllm_pads_width(c),
        "With DP and EP, FlashInfer TRTLLM's output has the hidden size, {c.traits.columns}, and its buffer the padded "
        "one, so vLLM stops at start-up (vLLM issue 52051).",
        before(33),
        reported=(26,),
        where=config_key("hidden_size", "--ep"),
        fix="Leaving out --ep avoids it, as does vLLM 0.33. ckptfix convert --pad-hidden 256 removes its cause.",
        workaround="marlin",
    ),
    Rule(
        "engine-fault",
        _gpt_oss_nvfp4_on_trtllm,
        "gpt-oss NVFP4 is reported to crash in FlashInfer TRTLLM's second GEMM (vLLM issue 46641).",
        reported=EVERY_RELEASE,
        where=_BACKEND,
        fix="Leave out --moe-backend, and run: ckptfix convert SRC DST",
    ),
    Rule(
        "setting-ignored",
        lambda c: bool(_ignored_settings(c)),
        "vLLM fixes gpt-oss's epsilon at 1e-5, its SwiGLU limit at 7 and alpha at 1.702, and slides every other layer.",
        where=_ignored_settings,
    ),
)
