"""Run each kernel once on a small case whose answer is known, before trusting it with a model.

The plugin leans on details that vLLM does not promise: the order of bytes in a tile, and the point at which Marlin
applies the global scale. A release that changes one must end in a slower right answer or a refusal.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from ckptfix.formats.definitions import unpack_nibbles

from .description import ModuleFormat, Swiglu
from .refusal import CannotServe
from .releases import KNOWN, WORKAROUND, installed_release
from .repack import Quantized, divide_down_bias, experts_to_marlin, linear_to_marlin

FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
EXPERTS, HIDDEN, INTERMEDIATE, TOP_K = 4, 256, 256, 2
# Of one token's output. Rounding to bfloat16 gives under 0.01; leaving out a bias or the clamp gives over 0.1.
TOLERANCE = 0.03
# Marlin has other kernels for small batches than for large ones.
TOKEN_COUNTS = (3, 160)


class RoutingWeights(enum.Enum):
    """Where each expert's output is multiplied by its routing weight."""

    INSIDE = "inside"
    OUTSIDE = "outside"


@dataclass(frozen=True)
class Batch:
    """Made-up tokens and their routing."""

    tokens: torch.Tensor
    routing_weights: torch.Tensor
    expert_ids: torch.Tensor
    expert_map: torch.Tensor | None = None
    """Under EP, each expert's place on this rank, or -1."""

    def to(self, device: torch.device) -> Batch:
        return Batch(**{name: value.to(device) for name, value in vars(self).items() if value is not None})


RunExperts = Callable[[RoutingWeights, Quantized, Quantized, Batch], torch.Tensor]


def decode(plain: Quantized, module_format: ModuleFormat) -> torch.Tensor:
    """Plain form to float32 [..., N, K]."""
    codes = unpack_nibbles(plain.weight) if module_format.bits == 4 else plain.weight
    if module_format.is_integer:
        values = codes.float() - 2 ** (module_format.bits - 1)
    elif module_format.name == "fp8":
        values = codes.view(torch.float8_e4m3fn).float()
    else:
        values = torch.tensor(FP4_VALUES, dtype=torch.float32, device=codes.device)[codes.long()]
    values = values * plain.scale.float().repeat_interleave(values.shape[-1] // plain.scale.shape[-1], dim=-1)
    weights: torch.Tensor = values if plain.global_scale is None else values * plain.global_scale[..., None, None]
    return weights


def expert_outputs(
    w13: Quantized, w2: Quantized, module_format: ModuleFormat, swiglu: Swiglu | None, batch: Batch
) -> torch.Tensor:
    """Compute in float32 what plain experts give. Without `swiglu`, the activation is a squared ReLU."""
    hidden = batch.tokens.float() @ decode(w13, module_format).mT
    if w13.bias is not None:
        hidden += w13.bias[:, None]
    if swiglu is None:
        hidden = hidden.relu().square()
    else:
        gate = hidden[..., 0::2].clamp(max=swiglu.limit)
        up = hidden[..., 1::2].clamp(-swiglu.limit, swiglu.limit)
        hidden = (up + swiglu.beta) * gate * torch.sigmoid(swiglu.alpha * gate)
    outputs = hidden @ decode(w2, module_format).mT
    if w2.bias is not None:
        outputs += w2.bias[:, None]
    slots = batch.expert_ids if batch.expert_map is None else batch.expert_map[batch.expert_ids]
    chosen = outputs[slots, torch.arange(len(slots), device=slots.device)[:, None]]
    return (chosen * (batch.routing_weights * (slots >= 0))[..., None]).sum(dim=1)


class KnownCase:
    """Seeded weights and inputs on the CPU. It draws nothing from torch's global generator."""

    def __init__(self, module_format: ModuleFormat, seed: int = 0) -> None:
        self.format = module_format
        self._generator = torch.Generator().manual_seed(seed)

    def _uniform(self, low: float, high: float, *shape: int) -> torch.Tensor:
        return low + (high - low) * torch.rand(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def matrices(self, *shape: int, bias: float = 0.0) -> Quantized:
        """Weights of about 0.3, which carry inputs of about 1 past gpt-oss's clamp."""
        *leading, outputs, inputs = shape
        weight = self._uniform(0, 255.9, *leading, outputs, inputs * self.format.bits // 8).to(torch.uint8)
        scale = self._uniform(0.5, 1.5, *leading, outputs, self.format.groups(inputs))
        biases = self._uniform(-bias, bias, *leading, outputs).bfloat16() if bias else None
        if self.format.name == "nvfp4":
            return Quantized(weight, (scale * 16).to(torch.float8_e4m3fn), self._uniform(0.005, 0.01, *leading), biases)
        if self.format.name == "fp8":
            weight = self._uniform(-128, 128, *shape).to(torch.float8_e4m3fn).view(torch.uint8)
        return Quantized(weight, (scale * 2.0**-self.format.bits).bfloat16(), None, biases)

    def experts(self, *, gated: bool, hidden: int = HIDDEN, intermediate: int = INTERMEDIATE) -> list[Quantized]:
        """w13 and w2, with biases as large as the products they are added to."""
        return [
            self.matrices(EXPERTS, intermediate * (2 if gated else 1), hidden, bias=6.0 if gated else 0.0),
            self.matrices(EXPERTS, hidden, intermediate, bias=120.0 if gated else 0.0),
        ]

    def tokens(self, count: int, width: int = HIDDEN) -> torch.Tensor:
        return self._uniform(-2, 2, count, width).bfloat16()

    def batch(self, count: int, *, remote_experts: int = 0, width: int = HIDDEN) -> Batch:
        expert_ids = self._uniform(0, 1, count, EXPERTS + remote_experts).topk(TOP_K).indices.int()
        slots = torch.tensor([-1] * remote_experts + list(range(EXPERTS)), dtype=torch.int32, device="cpu")
        routing_weights = self._uniform(0.2, 0.8, count, TOP_K)
        return Batch(self.tokens(count, width), routing_weights, expert_ids, slots if remote_experts else None)


def find_fault(trials: Iterator[tuple[torch.Tensor, torch.Tensor]], tolerance: float = TOLERANCE) -> str | None:
    """Say how the first wrong (answer, expected) pair is wrong, or return None. A kernel that raises is wrong too."""
    try:
        for answer, expected in trials:
            error = ((answer.cpu().double() - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
            if not error <= tolerance:
                return f"relative error {error:.3g}"
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as failure:
        return f"{type(failure).__name__}: {failure}"
    return None


def marlin_experts_fault(
    run: RunExperts, mode: RoutingWeights, module_format: ModuleFormat, swiglu: Swiglu | None, device: torch.device
) -> str | None:
    """Run Marlin's expert kernel on a known case, and say how it is wrong, if it is."""
    case = KnownCase(module_format)
    w13, w2 = case.experts(gated=swiglu is not None)
    marlin_w13, marlin_w2 = (experts_to_marlin(stack.to(device), module_format) for stack in (w13, w2))
    if mode is RoutingWeights.INSIDE:
        marlin_w2 = divide_down_bias(marlin_w2) or marlin_w2
    batches = [*map(case.batch, TOKEN_COUNTS), case.batch(TOKEN_COUNTS[-1], remote_experts=1)]
    return find_fault(
        (run(mode, marlin_w13, marlin_w2, batch.to(device)), expert_outputs(w13, w2, module_format, swiglu, batch))
        for batch in batches
    )


def choose_routing(fault_of: Callable[[RoutingWeights], str | None], obstacle: str | None = None) -> RoutingWeights:
    """Choose the fastest mode that gives the known answer. `obstacle` is a reason not to try the first."""
    inside = obstacle or fault_of(RoutingWeights.INSIDE)
    if inside is None:
        return RoutingWeights.INSIDE
    outside = fault_of(RoutingWeights.OUTSIDE)
    if outside is None:
        return RoutingWeights.OUTSIDE
    raise refusal("Marlin's expert kernel", f"routing weights inside: {inside}; outside: {outside}")


def check_marlin_linear(
    run: Callable[[Quantized, torch.Tensor, int], torch.Tensor], module_format: ModuleFormat, device: torch.device
) -> None:
    """Check Marlin on a known case that needs padding. `run` takes its tensors, the tokens and the output size."""
    case = KnownCase(module_format)
    outputs = 200
    inputs = 384
    plain = case.matrices(outputs, inputs)
    marlin = linear_to_marlin(plain.to(device), module_format)
    weights = decode(plain, module_format)
    batches = [case.tokens(count, inputs) for count in TOKEN_COUNTS]
    if fault := find_fault((run(marlin, x.to(device), outputs), x.float() @ weights.T) for x in batches):
        raise refusal(f"Marlin's {module_format.name} linear kernel", fault)


def refusal(kernel: str, fault: str) -> CannotServe:
    """Build the error for a kernel that gave a wrong answer to its known case."""
    return CannotServe(
        f"In vLLM {installed_release()}, {kernel} does not give the right answer on a known case ({fault}), so ckptfix "
        f"will not serve with it. The plugin was written for {KNOWN}. {WORKAROUND}"
    )
