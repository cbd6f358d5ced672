"""Nemotron-H in vLLM, which loads it through its general paths."""

from ckptfix.engines.deployment import Deployment
from ckptfix.engines.interface import CheckpointTraits, Suspect
from ckptfix.engines.vllm.case import Case
from ckptfix.engines.vllm.profile import Profile
from ckptfix.engines.vllm.releases import EVERY_RELEASE, before
from ckptfix.engines.vllm.requirements import TRTLLM_WIDTH, Loader
from ckptfix.engines.vllm.rule import AT_BACKEND, Rule, config_key
from ckptfix.models.architecture import Architecture
from ckptfix.models.families.nemotron_h import FAMILY
from ckptfix.models.model import PLUGIN_DIALECTS
from ckptfix.remedies import Remedy

_REPORTED = (26, 27)
_OTHERS = set(EVERY_RELEASE) - set(_REPORTED)


_NEWEST_WRAPPER = "NemotronH_Omni_Reasoning_V3"
_WRAPPERS = (
    *("NemotronH_Nano_VL_V2", "NemotronH_Nano_Omni_Reasoning_V3", "NemotronH_Super_Omni_Reasoning_V3"),
    _NEWEST_WRAPPER,
)
_MAMBA_SIZES = ("mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups", "conv_kernel")


def _needs_remote_code(architecture: Architecture) -> bool:
    """transformers' own config for the family has one size for all layers, and vLLM has none of its own."""
    wrapper = architecture.wrapper
    return bool(architecture.layer_settings or (wrapper and wrapper.config.get("model_type") != "nemotron_h_omni"))


def _lacks_remote_code(case: Case) -> bool:
    architecture = case.model.architecture
    config = architecture.wrapper.config if architecture.wrapper else architecture.config
    return case.traits.kind == "lm_head" and _needs_remote_code(architecture) and not config.get("auto_map")


def _own_mamba_sizes(case: Case) -> list[str]:
    config, layers = case.model.config, case.model.architecture.layer_settings.values()
    return [key for key in _MAMBA_SIZES if any(own.get(key, config.get(key)) != config.get(key) for own in layers)]


def _has_newest_wrapper(case: Case) -> bool:
    wrapper = case.model.architecture.wrapper
    return wrapper is not None and wrapper.model_class == _NEWEST_WRAPPER


def _nvfp4_padded_by_trtllm(case: Case) -> bool:
    return case.format == "nvfp4" and case.is_padded_by_trtllm


def _suspect(traits: CheckpointTraits, deployment: Deployment, may_be_blackwell: bool) -> Suspect | None:
    may_be_trtllm = may_be_blackwell and deployment.moe_backend in (None, "flashinfer_trtllm")
    is_stock_nvfp4 = traits.expert_format == "nvfp4" and traits.dialect not in PLUGIN_DIALECTS
    if is_stock_nvfp4 and may_be_trtllm and traits.hidden_size % TRTLLM_WIDTH:
        cause = "Likely cause, on a B200: FlashInfer TRTLLM, which pads Nemotron's hidden size (vLLM issue 52308)."
        remedy = Remedy("Serve with --moe-backend flashinfer_cutlass.")
        return Suspect(cause, remedy, "reported", "vllm-trtllm-wrong-text")
    return None


_LOADING = (
    Rule(
        "vllm-too-old-for-omni",
        "engine-cannot-load",
        _has_newest_wrapper,
        f"vLLM has the class {_NEWEST_WRAPPER} from 0.29.",
        before(29),
        where=config_key("architectures"),
        fix="Upgrade vLLM.",
    ),
    Rule(
        "vllm-one-mamba-size",
        "engine-cannot-load",
        lambda c: c.traits.kind == "mamba" and bool(_own_mamba_sizes(c)),
        "vLLM builds every Mamba layer at the sizes of the whole model, and block_configs gives some their own.",
        where=_own_mamba_sizes,
        fix="Serve it with an engine that reads those sizes.",
    ),
    Rule(
        "vllm-config-needs-code",
        "engine-fault",
        _lacks_remote_code,
        "vLLM reads such a config through the checkpoint's own code, as transformers 5.23 has no class for it, and "
        "auto_map names none.",
        where=config_key("auto_map"),
        severity="warning",
        fix="Copy auto_map and the Python files that it names from the original model.",
    ),
)

_KERNELS = (
    Rule(
        "vllm-trtllm-wrong-text",
        "engine-fault",
        _nvfp4_padded_by_trtllm,
        "On FlashInfer TRTLLM, which pads the experts' width of {c.traits.columns} at run time, Nemotron is reported "
        "to give fluent but wrong text (vLLM issue 52308).",
        _REPORTED,
        reported=_REPORTED,
        where=AT_BACKEND,
        fix="The report found FlashInfer CUTLASS right on the same GPU.",
        workaround="flashinfer_cutlass",
        summary="On FlashInfer TRTLLM, which pads the experts' width at run time, Nemotron is reported to give "
        "fluent but wrong text (vLLM issue 52308).",
    ),
    Rule(
        "vllm-trtllm-may-write-wrong-text",
        "engine-fault",
        _nvfp4_padded_by_trtllm,
        "On FlashInfer TRTLLM, Nemotron is reported to give fluent but wrong text on vLLM 0.26 and 0.27 (vLLM issue "
        "52308). {vllm} pads the experts' width in the same way, and no fix is known.",
        _OTHERS,
        reported=_OTHERS,
        where=AT_BACKEND,
        severity="warning",
        fix="The report found FlashInfer CUTLASS right on the same GPU.",
        workaround="flashinfer_cutlass",
    ),
)

PROFILE = Profile(
    family=FAMILY.name,
    loader=Loader(
        takes_quantized_lm_head=True,
        takes_quantized_embedding=True,
        takes_modelopt_experts=True,
        splits_zero_points=True,
        skips_unknown_kv_scales=True,
        repeats_kv_heads=True,
        divides_intermediate_under_ep=False,
        needs_marlin_for_integers=False,
    ),
    wrappers=_WRAPPERS,
    needs_remote_code=_needs_remote_code,
    loading_rules=_LOADING,
    kernel_rules=_KERNELS,
    suspect=_suspect,
)
