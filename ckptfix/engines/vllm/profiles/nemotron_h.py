"""Nemotron-H in vLLM, which loads it through its general paths."""

from ckptfix.engines.deployment import Deployment
from ckptfix.engines.interface import CheckpointTraits, Suspect
from ckptfix.engines.vllm.case import Case
from ckptfix.engines.vllm.profile import Profile
from ckptfix.engines.vllm.releases import EVERY_RELEASE
from ckptfix.engines.vllm.requirements import TRTLLM_WIDTH, Loader
from ckptfix.engines.vllm.rule import AT_BACKEND, Rule
from ckptfix.models.families.nemotron_h import FAMILY
from ckptfix.models.model import PLUGIN_DIALECTS
from ckptfix.remedies import Remedy

_REPORTED = (26, 27)
_OTHERS = set(EVERY_RELEASE) - set(_REPORTED)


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
        takes_modelopt_experts=True,
        splits_zero_points=True,
        skips_unknown_kv_scales=True,
        repeats_kv_heads=True,
        divides_intermediate_under_ep=False,
        needs_marlin_for_integers=False,
    ),
    kernel_rules=_KERNELS,
    suspect=_suspect,
)
