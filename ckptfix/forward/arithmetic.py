"""The roundings of a server's kernels, imitated in float32, and the range of each projection's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ckptfix.formats.floats import E4M3_MAX, FP4_MAX, is_usable_scale
from ckptfix.formats.schemes import Fp8, Nvfp4
from ckptfix.models.architecture import Slot
from ckptfix.models.matrix import Matrix
from ckptfix.storage.numeric import scalar

_FP4_GROUP = 16
_TINY = 1e-30


class Variant(NamedTuple):
    """How one copy of the tokens is computed. The copies share each layer's decoded weights."""

    bf16: bool = False
    fp8_cache: bool = False
    quantized_inputs: tuple[str, ...] = ()
    """The formats whose projections round their inputs to that format too, where they have an input scale."""
    expert_biases: bool = True


EXACT = Variant()


def to_bf16(values: torch.Tensor) -> torch.Tensor:
    return values.bfloat16().float()


def _to_e4m3(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).float()


def _to_e2m1(values: torch.Tensor) -> torch.Tensor:
    size = values.abs()
    step = 0.5 + 0.5 * (size >= 2) + (size >= 4)
    return ((values / step).round() * step).clamp(-FP4_MAX, FP4_MAX)


def quantized(values: torch.Tensor, scheme: str, largest: float | None = None) -> torch.Tensor:
    """[rows, width] as `fp8` or `nvfp4` holds it, with a scale for values up to `largest`, or else for these."""
    limit = values.abs().amax().clamp_min(_TINY) if largest is None else largest
    if scheme == "fp8":
        return _to_e4m3(values / limit * E4M3_MAX) * limit / E4M3_MAX
    width = values.shape[-1]
    groups = torch.nn.functional.pad(values, (0, -width % _FP4_GROUP)).unflatten(-1, (-1, _FP4_GROUP))
    steps = _to_e4m3(groups.abs().amax(-1, keepdim=True) / limit * E4M3_MAX) * limit / (E4M3_MAX * FP4_MAX)
    return (_to_e2m1(groups / steps.clamp_min(_TINY)) * steps).flatten(-2)[..., :width]


def has_quantized_inputs(matrix: Matrix) -> bool:
    return matrix.input_scale is not None and isinstance(matrix.format, Fp8 | Nvfp4)


@dataclass
class Range:
    """The inputs of one projection; for routed experts, of that projection in all of a layer's."""

    slot: Slot
    format: str
    scales: list[str] = field(default_factory=list)
    """The stored names, the one with the least room first."""
    largest: float = 0.0
    allowed: float = 1.0
    energy: float = 0.0
    clipped_energy: float = 0.0
    lost_energy: float = 0.0
    """By clipping and rounding together."""

    def add(self, matrix: Matrix, inputs: torch.Tensor) -> None:
        assert matrix.input_scale is not None
        if not is_usable_scale(scale := scalar(matrix.input_scale)):
            return  # The check of the values reports it.
        allowed = scale * E4M3_MAX * (FP4_MAX if self.format == "nvfp4" else 1)
        parts = (inputs, (inputs.abs() - allowed).clamp_min(0), quantized(inputs, self.format, allowed) - inputs)
        sums = [part.double().square().sum() for part in parts]
        largest, energy, clipped, lost = torch.stack([inputs.abs().amax().double(), *sums]).tolist()
        is_worst = largest / allowed >= self.largest / self.allowed
        if is_worst:
            self.largest, self.allowed = largest, allowed
        if (name := matrix.input_scale.origin) not in self.scales:
            self.scales.insert(0 if is_worst else len(self.scales), name)
        self.energy += energy
        self.clipped_energy += clipped
        self.lost_energy += lost


class Arithmetic:
    """Applies each variant to its own rows of [rows, width]; `owners` gives each row's variant."""

    def __init__(self, variants: Sequence[Variant], measures_ranges: bool) -> None:
        self.variants = tuple(variants)
        self.ranges: dict[tuple[str, str], Range] | None = {} if measures_ranges else None

    def even_owners(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.arange(len(self.variants), device=rows.device).repeat_interleave(len(rows) // len(self.variants))

    def rows_with(self, setting: str, owners: torch.Tensor) -> torch.Tensor:
        """A column that is true for the rows whose variant has this setting on."""
        return torch.tensor([getattr(variant, setting) for variant in self.variants], device=owners.device)[
            owners, None
        ]

    def stored(self, values: torch.Tensor, owners: torch.Tensor | None = None) -> torch.Tensor:
        """As a kernel writes its result. Without `owners`, the variants have equal shares of any shape."""
        if not any(variant.bf16 for variant in self.variants):
            return values
        rows = values.reshape(-1, values.shape[-1])
        chosen = self.rows_with("bf16", self.even_owners(rows) if owners is None else owners)
        return torch.where(chosen, to_bf16(rows), rows).view(values.shape)

    def entering(self, slot: Slot, matrix: Matrix, rows: torch.Tensor, owners: torch.Tensor) -> torch.Tensor:
        """The inputs as the projection's kernel sees them."""
        if not has_quantized_inputs(matrix):
            return self.stored(rows, owners)
        scheme = matrix.format.name
        if self.ranges is not None and len(first := rows[owners == 0]):
            self.ranges.setdefault((slot.module, slot.role), Range(slot, scheme)).add(matrix, first)
        rows = self.stored(rows, owners)
        chosen = [scheme in variant.quantized_inputs for variant in self.variants]
        if not any(chosen):
            return rows
        # With a scale that fits, not the stored one: the harm of a wrong scale is no noise to be allowed for.
        return torch.where(torch.tensor(chosen, device=rows.device)[owners, None], quantized(rows, scheme), rows)

    def cached(self, values: torch.Tensor) -> torch.Tensor:
        """Queries, keys or values, as attention over an FP8 cache sees them."""
        if not any(variant.fp8_cache for variant in self.variants):
            return values
        rows = values.reshape(-1, values.shape[-1])
        chosen = self.rows_with("fp8_cache", self.even_owners(rows))
        return torch.where(chosen, quantized(rows, "fp8"), rows).view(values.shape)
