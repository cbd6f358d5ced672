"""Which MoE kernel vLLM chooses, and the faults in that choice which any family can meet.

The tables record what each release's own selection code answers for each GPU.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass

from ckptfix.engines.gpus import GENERATIONS
from ckptfix.engines.requirements import MARLIN
from ckptfix.engines.rules import Case, Rule, stored
from ckptfix.engines.vllm.flags import AT_BACKEND, on_backend
from ckptfix.engines.vllm.releases import EVERY_RELEASE, TRTLLM_WIDTH, before, since
from ckptfix.remedies import by_converting

BACKENDS = (
    *("marlin", "humming", "triton", "cutlass", "emulation"),
    *("flashinfer_trtllm", "flashinfer_cutlass", "flashinfer_cutedsl"),
)
_BLACKWELL, _FROM_HOPPER, _FROM_ADA = (100, 120), (90, 100, 120), (89, 90, 100, 110, 120)


@dataclass(frozen=True)
class Kernel:
    """A kernel, by its --moe-backend name, and where it can run."""

    backend: str
    generations: Container[int] = GENERATIONS
    releases: Container[int] = EVERY_RELEASE
    takes: Callable[[Case], bool] = lambda case: True
    automatic: bool = True
    """False where it runs only when asked for."""

    def fits(self, case: Case) -> bool:
        """Whether the kernel can run these experts."""
        return case.generation in self.generations and case.release in self.releases and self.takes(case)


def _ungated(case: Case) -> bool:
    return not case.family.is_gated


def _without_dp(case: Case) -> bool:
    return case.deployment.dp == 1


def _cutlass_takes_nvfp4(case: Case) -> bool:
    return case.release >= 32 or not case.deployment.exchanges_tokens


def _trtllm_takes_fp8(case: Case) -> bool:
    splits_sequences = case.deployment.exchanges_tokens and case.deployment.tp > 1
    return _ungated(case) and not (splits_sequences and case.release >= 26)


def _marlin_takes_integers(case: Case) -> bool:
    multiple = case.group if case.release >= 25 else max(MARLIN.tile, case.group)
    sizes = case.traits.columns % MARLIN.wide_tile == 0 and case.share_is_multiple_of(multiple)
    zeros = not case.asymmetric or (case.format == "int4" and case.release >= 23)
    return sizes and zeros and (case.traits.per_channel or case.group in MARLIN.groups)


def _humming_takes_integers(case: Case) -> bool:
    return not case.asymmetric and (case.release >= 29 or (case.format, case.group) != ("int4", 32))


def _triton_takes_integers(case: Case) -> bool:
    only_a_fallback = case.release < 27 or case.dialect == "gptq"
    if only_a_fallback and _marlin_takes_integers(case):
        return False
    return not case.asymmetric or (case.format == "int4" and case.release >= 29)


def _emulation_takes_integers(case: Case) -> bool:
    """GPTQ experts that Marlin cannot take are held in Triton's own layout, which emulation refuses."""
    is_in_tritons_layout = case.dialect == "gptq" and not _marlin_takes_integers(case)
    return case.format == "int4" and not (is_in_tritons_layout and case.release >= 35)


_HUMMING_ON_HOPPER = Kernel("humming", (90,), since(32))
_WEIGHT_ONLY = (_HUMMING_ON_HOPPER, Kernel("marlin"), Kernel("humming", releases=since(25)))

# For each scheme, in the order in which vLLM tries them.
KERNELS: dict[str, tuple[Kernel, ...]] = {
    "dense": (
        Kernel("flashinfer_trtllm", (100,), since(24), _ungated),
        Kernel("flashinfer_cutedsl", (90,), since(35), _ungated),
        Kernel("flashinfer_cutlass", (90,), before(23), _without_dp),
        Kernel("flashinfer_cutlass", _BLACKWELL, before(25), _without_dp),
        Kernel("flashinfer_cutlass", _BLACKWELL, takes=lambda case: _ungated(case) and _without_dp(case)),
        Kernel("triton"),
        Kernel("flashinfer_cutlass", _FROM_HOPPER, automatic=False),
    ),
    "mxfp4": (
        Kernel("flashinfer_trtllm", (100,)),
        Kernel("triton", (90, 100)),
        Kernel("flashinfer_cutlass", (90,)),
        Kernel("marlin"),
        Kernel("triton", (120,), since(32)),
        Kernel("humming", releases=since(22)),
        Kernel("emulation", releases=before(28)),
    ),
    "nvfp4": (
        Kernel("flashinfer_trtllm", (100,), takes=_ungated),
        Kernel("flashinfer_cutedsl", (100,), since(28)),
        Kernel("flashinfer_cutedsl", (100,), since(27), _ungated),
        Kernel("flashinfer_cutlass", _BLACKWELL),
        Kernel("cutlass", _BLACKWELL, takes=_cutlass_takes_nvfp4),
        Kernel("cutlass", (110,), before(34), _cutlass_takes_nvfp4),
        *_WEIGHT_ONLY,
        Kernel("emulation", takes=lambda case: _ungated(case) or case.release < 25),
    ),
    "weight-only nvfp4": _WEIGHT_ONLY,
    "fp8": (
        Kernel("flashinfer_trtllm", (100,), takes=_trtllm_takes_fp8),
        Kernel("flashinfer_cutlass", _FROM_HOPPER),
        Kernel("triton", _FROM_ADA),
        *_WEIGHT_ONLY,
    ),
    "dynamic fp8": (Kernel("triton", _FROM_ADA), *_WEIGHT_ONLY[1:]),
    "block fp8": (
        Kernel("flashinfer_trtllm", (100,), takes=_trtllm_takes_fp8),
        Kernel("triton", _FROM_ADA),
        *_WEIGHT_ONLY[1:],
        Kernel("flashinfer_cutlass", (90,), automatic=False),
    ),
    "mxfp8": (Kernel("flashinfer_trtllm", (100,), takes=_trtllm_takes_fp8), *_WEIGHT_ONLY),
    "w8a8": (Kernel("triton"), Kernel("humming", releases=since(25))),
    "awq": _WEIGHT_ONLY,
    "integer": (
        Kernel("humming", (90,), since(32), _humming_takes_integers),
        Kernel("marlin", takes=_marlin_takes_integers),
        Kernel("triton", takes=_triton_takes_integers),
        Kernel("humming", releases=since(25), takes=_humming_takes_integers),
        Kernel(
            "emulation", releases=since(26), takes=lambda case: _emulation_takes_integers(case) and not case.asymmetric
        ),
        Kernel("emulation", releases=since(29), takes=_emulation_takes_integers),
    ),
    "plugin": (Kernel("marlin"),),
    "humming method": (Kernel("humming"),),
    "compressed-tensors mxfp4": (Kernel("cutlass", (100,), before(24)), Kernel("marlin")),
}


def _scheme(case: Case) -> str:
    if case.by_plugin:
        return "plugin"
    if case.quantized and case.dialect == "humming":
        return "humming method"
    if case.format == "nvfp4":
        # 0.21 knows ModelOpt's weight-only label for linears alone.
        known = case.dialect != "modelopt" or case.release >= 22
        weight_only = case.algorithm == "W4A16_NVFP4" or not case.traits.has_input_scale
        return "weight-only nvfp4" if weight_only and known else "nvfp4"
    if case.format == "mxfp4" and case.dialect != "mxfp4":
        return "compressed-tensors mxfp4"
    if case.fp8_scaling == "block":
        return "block fp8"
    if case.fp8_scaling == "channel" or (
        case.fp8_scaling and case.traits.activations and not case.traits.has_input_scale
    ):
        return "dynamic fp8"
    if case.dialect == "awq" and case.integer:
        return "awq"
    if case.format == "int8" and not case.integer:
        return "w8a8"
    return "integer" if case.format.startswith("int") else case.format


def _heeds_request(case: Case, scheme: str) -> bool:
    if scheme == "dense":  # Dense layers of a partly quantized model let a backend for quantized ones pass.
        return case.release < {"humming": 25, "marlin": 33}.get(case.deployment.moe_backend or "", case.release + 1)
    if scheme == "integer":
        return case.release >= 27 or (case.release >= 25 and _marlin_takes_integers(case))
    return scheme not in ("plugin", "humming method", "compressed-tensors mxfp4")


def choose_kernel(case: Case) -> str | None:
    """Return the experts' kernel, or None where vLLM would find none, or not the one asked for."""
    scheme = _scheme(case)
    wanted = case.deployment.moe_backend
    kernels = [kernel for kernel in KERNELS[scheme] if kernel.fits(case)]
    if wanted and _heeds_request(case, scheme):
        return wanted if wanted not in BACKENDS or any(kernel.backend == wanted for kernel in kernels) else None
    return next((kernel.backend for kernel in kernels if kernel.automatic), None)


def is_padded_by_trtllm(case: Case) -> bool:
    """Whether the kernel pads the experts' width at run time."""
    return case.kernel == "flashinfer_trtllm" and case.traits.columns % TRTLLM_WIDTH != 0


def quantizes_activations(case: Case) -> bool:
    """Whether the experts' kernel reads their input scales."""
    return _scheme(case) in ("nvfp4", "fp8") and case.kernel not in ("marlin", "humming", None)


KERNEL_CHOICE = (
    Rule(
        "vllm-backend-unfit",
        "engine-cannot-load",
        lambda c: c.experts and c.kernel is None and c.deployment.moe_backend is not None,
        "{engine} cannot run these {c.format} experts on --moe-backend {c.deployment.moe_backend}, given the GPU "
        "({c.deployment.gpu}) and their size on a rank ({c.local_shape[0]} x {c.local_shape[1]}).",
        where=AT_BACKEND,
        fix=by_converting(
            "ckptfix convert, with the same deployment and no --moe-backend, chooses a kernel that runs them.",
            to=None,
            moe_backend=None,
        ),
        workaround=on_backend(None),
        summary="The MoE backend that was asked for cannot run these experts on this GPU.",
    ),
    Rule(
        "vllm-no-asymmetric-kernel",
        "engine-cannot-load",
        lambda c: c.experts and c.kernel is None and c.deployment.moe_backend is None,
        "{engine} has no kernel for these asymmetric {c.format} experts.",
        summary="No kernel takes these asymmetric experts.",
    ),
    Rule(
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
    Rule(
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
