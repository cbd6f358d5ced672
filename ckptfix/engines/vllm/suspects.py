"""Which known fault of vLLM would make a server of this checkpoint wrong, and its workaround."""

from ckptfix.engines.deployment import Deployment
from ckptfix.engines.interface import CheckpointTraits, Suspect
from ckptfix.engines.kernel_sizes import MARLIN
from ckptfix.engines.vllm.profiles import PROFILES
from ckptfix.remedies import Remedy, by_converting, by_verifying


def why_biases_are_dropped(traits: CheckpointTraits) -> Suspect:
    """Name the kernel that leaves the expert biases out."""
    if traits.expert_format.startswith("int") and traits.hidden_size % MARLIN.wide_tile:
        cause = (
            f"vLLM's Triton kernel does that, and gets integer experts whose hidden size ({traits.hidden_size}) is not "
            f"a multiple of {MARLIN.wide_tile}."
        )
        prose = "Serve with --moe-backend humming, or pad the hidden size for Marlin:"
        return Suspect(cause, by_converting(prose, without=("--moe-backend",)), "measured", "vllm-triton-drops-biases")
    if traits.expert_format.startswith("int"):
        cause = "vLLM's Triton kernel does that, and so does FlashInfer's under VLLM_USE_FLASHINFER_MOE_INT4=1."
        return Suspect(cause, Remedy("Serve with --moe-backend marlin."), "source", "vllm-triton-drops-biases")
    remedy = by_converting("Write a layout whose kernel takes them:")
    return Suspect("vLLM's own NVFP4 and FP8 kernels are given no biases.", remedy, "source")


def likely_fault(traits: CheckpointTraits, deployment: Deployment, gpu_is_known: bool) -> Suspect:
    """Name the likeliest fault for this kind of checkpoint."""
    may_be_blackwell = "nvfp4" in deployment.input_formats or not gpu_is_known
    if traits.worst_input_scale and (may_be_blackwell or traits.fp8_inputs or deployment.moe_backend == "emulation"):
        cause = f"Likely cause: {traits.worst_input_scale} is too small, so a kernel that quantizes activations clips."
        return Suspect(cause, by_converting("Drop the input scales:", "--weight-only"))
    if traits.dialect == "cutlass" and may_be_blackwell:
        cause = "Likely cause, on Blackwell: the plugin's FlashInfer CUTLASS path, which has not been run on hardware."
        return Suspect(cause, by_converting("Write a layout that runs on Marlin:", "--to", "marlin"))
    profile = PROFILES.get(traits.family)
    if profile and (suspect := profile.suspect(traits, deployment, may_be_blackwell)):
        return suspect
    backend = "triton" if traits.expert_format == "dense" else "marlin"
    other = f"--moe-backend {backend} and " if deployment.moe_backend != backend else ""
    remedy = by_verifying(f"Check that it serves this checkpoint, and try {other}--enforce-eager. For known faults:")
    return Suspect("No fault that ckptfix knows for this kind of checkpoint fits.", remedy)
