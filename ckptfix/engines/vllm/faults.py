"""Faults in the choice of the MoE kernel that any family can meet. Each profile adds its family's own."""

from ckptfix.engines.rule import stored
from ckptfix.engines.vllm.flags import on_backend
from ckptfix.engines.vllm.kernels import BACKENDS
from ckptfix.engines.vllm.rule import AT_BACKEND, VllmRule
from ckptfix.remedies import by_converting

KERNEL_CHOICE = (
    VllmRule(
        "vllm-backend-unfit",
        "engine-cannot-load",
        lambda c: c.experts and c.kernel is None and c.deployment.moe_backend is not None,
        "{engine} cannot run these {c.format} experts on --moe-backend {c.deployment.moe_backend}, given the GPU "
        "({c.deployment.gpu}) and their size on a rank ({c.local_shape[0]} x {c.local_shape[1]}).",
        where=AT_BACKEND,
        fix=by_converting(
            "ckptfix convert, with the same deployment and no --moe-backend, chooses a kernel that runs them.",
            without=("--to", "--moe-backend"),
        ),
        workaround=on_backend(None),
        summary="The MoE backend that was asked for cannot run these experts on this GPU.",
    ),
    VllmRule(
        "vllm-no-asymmetric-kernel",
        "engine-cannot-load",
        lambda c: c.experts and c.kernel is None and c.deployment.moe_backend is None,
        "{engine} has no kernel for these asymmetric {c.format} experts.",
        summary="No kernel takes these asymmetric experts.",
    ),
    VllmRule(
        "vllm-backend-not-judged",
        "engine-fault",
        lambda c: c.experts and c.kernel is not None and c.kernel not in BACKENDS,
        "ckptfix knows nothing of --moe-backend {c.kernel}, and has not judged the experts' kernel.",
        where=AT_BACKEND,
        severity="warning",
        fix="Check the server with ckptfix probe.",
        summary="ckptfix knows nothing of this MoE backend, and has not judged the experts' kernel.",
    ),
)

KERNEL_FAULTS = (
    VllmRule(
        "vllm-channel-scales-need-marlin",
        "engine-fault",
        lambda c: (
            c.dialect == "compressed-tensors"
            and c.integer
            and c.traits.per_channel
            and c.kernel in ("humming", "triton")
        ),
        "Only Marlin takes experts with one scale for each row; on {c.kernel}, vLLM stops at start-up.",
        where=stored("scales"),
        fix=by_converting("ckptfix convert regroups them exactly."),
        workaround=on_backend("marlin"),
        summary="Only Marlin takes experts with one scale for each row.",
    ),
)
