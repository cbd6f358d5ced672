"""Which known fault of the engine would make a server of this checkpoint wrong, and the way round it."""

from typing import NamedTuple

from ckptfix.engines.case import PLUGIN_LAYOUTS
from ckptfix.engines.deployment import Deployment
from ckptfix.probe.expected import Traits

_MARLIN_ALIGNMENT = 128
_TRTLLM_ALIGNMENT = 256
_BLACKWELL = 100


class Suspect(NamedTuple):
    cause: str
    fix: str
    evidence: str | None = None


def dropped_biases(traits: Traits) -> Suspect:
    """For a server whose numbers are those of the model without its expert biases."""
    if traits.expert_format.startswith("int") and traits.hidden_size % _MARLIN_ALIGNMENT:
        cause = (
            f"vLLM's Triton kernel does that, and gets integer experts whose hidden size ({traits.hidden_size}) is not "
            f"a multiple of {_MARLIN_ALIGNMENT}."
        )
        fix = "Serve with --moe-backend humming, or pad the hidden size for Marlin: ckptfix convert SRC DST"
        return Suspect(cause, fix, "measured")
    if traits.expert_format.startswith("int"):
        cause = "vLLM's Triton kernel does that, and so does FlashInfer's under VLLM_USE_FLASHINFER_MOE_INT4=1."
        return Suspect(cause, "Serve with --moe-backend marlin.", "source")
    fix = "Write a layout whose kernel takes them: ckptfix convert SRC DST"
    return Suspect("vLLM's own NVFP4 and FP8 kernels are given no biases.", fix, "source")


def likely_fault(traits: Traits, deployment: Deployment, gpu_is_known: bool) -> Suspect:
    """Where the numbers point to no cause by themselves: the likeliest for this kind of checkpoint."""
    is_gpt_oss, is_nvfp4 = traits.family == "gpt_oss", traits.expert_format == "nvfp4"
    may_be_blackwell = deployment.sm >= _BLACKWELL or not gpu_is_known
    if traits.worst_input_scale and (may_be_blackwell or traits.fp8_inputs or deployment.moe_backend == "emulation"):
        cause = f"Likely cause: {traits.worst_input_scale} is too small, so a kernel that quantizes activations clips."
        return Suspect(cause, "Drop the input scales: ckptfix convert SRC DST --weight-only")
    if is_gpt_oss and is_nvfp4 and traits.dialect not in PLUGIN_LAYOUTS:
        cause = "Likely cause: vLLM's Marlin path scales gpt-oss's NVFP4 down bias wrongly, and pads between its rows."
        return Suspect(cause, "Run: ckptfix convert SRC DST", "measured")
    if traits.dialect == "cutlass" and may_be_blackwell:
        cause = "Likely cause, on Blackwell: the plugin's FlashInfer CUTLASS path, which has not been run on hardware."
        return Suspect(cause, "Write a layout that runs on Marlin: ckptfix convert SRC DST --to marlin")
    may_be_trtllm = may_be_blackwell and deployment.moe_backend in (None, "flashinfer_trtllm")
    is_stock_nemotron = not is_gpt_oss and traits.dialect not in PLUGIN_LAYOUTS
    if is_stock_nemotron and is_nvfp4 and may_be_trtllm and traits.hidden_size % _TRTLLM_ALIGNMENT:
        cause = "Likely cause, on a B200: FlashInfer TRTLLM, which pads Nemotron's hidden size (vLLM issue 52308)."
        return Suspect(cause, "Serve with --moe-backend flashinfer_cutlass.", "reported")
    if is_gpt_oss and traits.expert_format == "dense" and deployment.moe_backend != "triton":
        cause = "If it runs the experts on FlashInfer CUTLASS, that takes gpt-oss's interleaved rows for halves."
        return Suspect(cause, "Check that it serves this checkpoint, and serve with --moe-backend triton.", "source")
    backend = "triton" if traits.expert_format == "dense" else "marlin"
    other = f"--moe-backend {backend} and " if deployment.moe_backend != backend else ""
    fix = f"Check that it serves this checkpoint, and try {other}--enforce-eager. For known faults: ckptfix verify CKPT"
    return Suspect("No fault that ckptfix knows for this kind of checkpoint fits.", fix)
