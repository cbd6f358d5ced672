"""The roundings of a server's kernels, imitated in float32, and the range of each projection's inputs."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ckptfix.formats.floats import E4M3_MAX, FP4_MAX, is_usable_scale
from ckptfix.formats.schemes import Fp8
from ckptfix.forward import Kernels
from ckptfix.forward.weights import tensor
from ckptfix.models.architecture import Slot
from ckptfix.models.model import Matrix
from ckptfix.storage.arrays import Array, scalar

_FP4_GROUP = 16
_TINY = 1e-30


class Variant(NamedTuple):
    """How one copy of the tokens is computed. The copies share each layer's decoded weights."""

    bf16: bool = False
    fp8_cache: bool = False
    quantized_inputs: tuple[str, ...] = ()
    """The formats to which inputs are rounded, in the projections whose label or input scale asks for that."""
    expert_biases: bool = True
    kernels: Kernels | None = None
    """Unlike the roundings above, which use scales that fit, these do whatever harm the stored scales do."""
    noise: Mapping[str, float] | None = None
    """For each matrix, the relative error of random noise on its inputs, which stands for any format's rounding."""


EXACT = Variant()


def to_bf16(values: torch.Tensor) -> torch.Tensor:
    """Round float32 values as bf16 would hold them."""
    return values.bfloat16().float()


def _to_e4m3(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).float()


def _to_e2m1(values: torch.Tensor) -> torch.Tensor:
    size = values.abs()
    step = 0.5 + 0.5 * (size >= 2) + (size >= 4)
    return ((values / step).round() * step).clamp(-FP4_MAX, FP4_MAX)


def _largest(values: torch.Tensor) -> torch.Tensor:
    return values.abs().amax().clamp_min(_TINY)


def quantized(values: torch.Tensor, scheme: str, largest: torch.Tensor | float | None = None) -> torch.Tensor:
    """Round [rows, width] as `fp8` or `nvfp4` holds it, with a scale for values up to `largest`, or else for these."""
    limit = _largest(values) if largest is None else largest
    if scheme == "fp8":
        return _to_e4m3(values / limit * E4M3_MAX) * limit / E4M3_MAX
    width = values.shape[-1]
    groups = torch.unflatten(torch.nn.functional.pad(values, (0, -width % _FP4_GROUP)), -1, (-1, _FP4_GROUP))
    steps = _to_e4m3(groups.abs().amax(-1, keepdim=True) / limit * E4M3_MAX) * limit / (E4M3_MAX * FP4_MAX)
    return (_to_e2m1(groups / steps.clamp_min(_TINY)) * steps).flatten(-2)[..., :width]


def input_rounding(matrix: Matrix) -> str | None:
    """Return `fp8` or `nvfp4`, whichever stands for the rounding that some kernel would give this matrix's inputs."""
    if isinstance(matrix.format, Fp8) and matrix.format.scaling == "block":  # Kernels do so whatever the label says.
        return "fp8"
    if not matrix.activations:
        return None
    return "nvfp4" if matrix.activations.endswith("4") else "fp8"


@dataclass
class Range:
    """The inputs of one projection (for routed experts, of that one in all of a layer's), or its cached outputs."""

    slot: Slot
    format: str
    is_cache: bool = False
    scales: list[str] = field(default_factory=list)
    """The stored names, the one with the least room first."""
    largest: float = 0.0
    allowed: float = 1.0
    energy: float = 0.0
    clipped_energy: float = 0.0
    lost_energy: float = 0.0
    """By clipping and rounding together."""

    @property
    def clipping_error(self) -> float:
        return math.sqrt(self.clipped_energy / self.energy) if self.energy else 0.0

    @property
    def error(self) -> float:
        return math.sqrt(self.lost_energy / self.energy) if self.energy else 0.0

    def add(self, other: "Range") -> None:
        """Count the other's values too."""
        is_worst = other.largest / other.allowed >= self.largest / self.allowed
        if is_worst:
            self.largest, self.allowed = other.largest, other.allowed
        new = [name for name in other.scales if name not in self.scales]
        self.scales = [*new, *self.scales] if is_worst else [*self.scales, *new]
        self.energy += other.energy
        self.clipped_energy += other.clipped_energy
        self.lost_energy += other.lost_energy


def _by_row(by_variant: Sequence[float], owners: torch.Tensor) -> torch.Tensor:
    """A column that gives each row its variant's value."""
    return torch.tensor(by_variant, device=owners.device)[owners, None]


class Arithmetic:
    """Applies each variant to its own rows of [rows, width]; `owners` gives each row's variant."""

    def __init__(self, variants: Sequence[Variant], measures_ranges: bool) -> None:
        self.variants = tuple(variants)
        self.ranges: dict[tuple[str, str, bool], Range] | None = {} if measures_ranges else None

    def fork(self) -> "Arithmetic":
        """Return one for another thread, with no ranges yet."""
        return Arithmetic(self.variants, self.ranges is not None)

    def join(self, forked: "Arithmetic") -> None:
        """Count what a fork has measured."""
        for item in (forked.ranges or {}).values():
            self._count(item)

    def _count(self, item: Range) -> None:
        assert self.ranges is not None
        key = (item.slot.module, item.slot.role, item.is_cache)
        self.ranges.setdefault(key, Range(item.slot, item.format, item.is_cache)).add(item)

    def even_owners(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.arange(len(self.variants), device=rows.device).repeat_interleave(len(rows) // len(self.variants))

    def rows_with(self, setting: str, owners: torch.Tensor) -> torch.Tensor:
        """A column that is true for the rows whose variant has this setting on."""
        return _by_row([getattr(variant, setting) for variant in self.variants], owners)

    def stored(self, values: torch.Tensor, owners: torch.Tensor | None = None) -> torch.Tensor:
        """As a kernel writes its result. Without `owners`, the variants have equal shares of any shape."""
        if not any(variant.bf16 for variant in self.variants):
            return values
        rows = values.reshape(-1, values.shape[-1])
        chosen = self.rows_with("bf16", self.even_owners(rows) if owners is None else owners)
        return torch.where(chosen, to_bf16(rows), rows).view(values.shape)

    def _rounded(
        self, rows: torch.Tensor, owners: torch.Tensor, chosen: list[bool], scheme: str, largest: float | None = None
    ) -> torch.Tensor:
        """The rows, those of the chosen variants rounded to `scheme`."""
        if not any(chosen):
            return rows
        (places,) = _by_row(chosen, owners)[:, 0].nonzero(as_tuple=True)
        own = rows[places]
        rounded = quantized(own.detach(), scheme, _largest(rows.detach()) if largest is None else largest)
        if rows.requires_grad:  # A gradient passes straight through.
            rounded = rounded + (own - own.detach())
        return rows.index_copy(0, places, rounded)

    def _measure(
        self, slot: Slot, scheme: str, scale: str, allowed: float, values: torch.Tensor, is_cache: bool = False
    ) -> None:
        """Count these values against the named scale, which leaves room for values up to `allowed`."""
        if self.ranges is None or not len(values):
            return
        parts = (values, (values.abs() - allowed).clamp_min(0), quantized(values, scheme, allowed) - values)
        sums = [part.double().square().sum() for part in parts]
        largest, *energies = torch.stack([values.abs().amax().double(), *sums]).tolist()
        self._count(Range(slot, scheme, is_cache, [scale], largest, allowed, *energies))

    def _with_noise(self, slot: Slot, rows: torch.Tensor, owners: torch.Tensor) -> torch.Tensor:
        levels = [variant.noise.get(slot.name, 0.0) if variant.noise else 0.0 for variant in self.variants]
        if not any(levels):
            return rows
        seeded = torch.Generator().manual_seed(zlib.crc32(slot.name.encode()))
        noise = torch.randn(rows.shape, generator=seeded).to(rows.device)
        sizes = rows.square().mean(-1, keepdim=True).sqrt()
        return rows + noise * sizes * _by_row(levels, owners)

    def entering(self, slot: Slot, matrix: Matrix, rows: torch.Tensor, owners: torch.Tensor) -> torch.Tensor:
        """The inputs as the projection's kernel sees them."""
        rows = self._with_noise(slot, self.stored(rows, owners), owners)
        if (scheme := input_rounding(matrix)) is None:
            return rows
        if matrix.input_factors is None:
            return self._quantized(slot, matrix, scheme, rows, owners)
        factors = tensor(matrix.input_factors, rows.device)  # The decoded weights have them too.
        return self._quantized(slot, matrix, scheme, rows * factors, owners) / factors

    def _quantized(
        self, slot: Slot, matrix: Matrix, scheme: str, rows: torch.Tensor, owners: torch.Tensor
    ) -> torch.Tensor:
        # The check of the values reports the scales that are not usable.
        if matrix.input_scale and is_usable_scale(allowed := matrix.largest_input()):
            if self.ranges is not None:
                self._measure(slot, scheme, matrix.input_scale.origin, allowed, rows[owners == 0])
            served = [bool(v.kernels and v.kernels.quantizes_inputs(slot, scheme)) for v in self.variants]
            rows = self._rounded(rows, owners, served, scheme, allowed)
        # With a scale that fits, not the stored one: the harm of a wrong scale is no noise to be allowed for.
        return self._rounded(rows, owners, [scheme in variant.quantized_inputs for variant in self.variants], scheme)

    def _with_served_cache(self) -> list[bool]:
        return [bool(variant.kernels and variant.kernels.fp8_cache) for variant in self.variants]

    def attended(self, slot: Slot, values: torch.Tensor) -> torch.Tensor:
        """The outputs of q_proj, k_proj or v_proj, as attention over an FP8 cache sees them."""
        rows = values.reshape(-1, values.shape[-1])
        owners = self.even_owners(rows)
        rows = self._rounded(rows, owners, [variant.fp8_cache for variant in self.variants], "fp8")
        if slot.role == "q_proj":  # vLLM's kernels for an FP8 cache take FP8 queries, with a scale of 1.
            rows = self._rounded(rows, owners, self._with_served_cache(), "fp8", E4M3_MAX)
        return rows.view(values.shape)

    def cached(self, slot: Slot, scale: Array | None, values: torch.Tensor) -> torch.Tensor:
        """Keys, after their rotation, or values, as they come back from an FP8 cache with this scale, or with 1."""
        name, allowed = (scale.origin, scalar(scale) * E4M3_MAX) if scale else (slot.name, E4M3_MAX)
        if not is_usable_scale(allowed):
            return values
        rows = values.reshape(-1, values.shape[-1])
        owners = self.even_owners(rows)
        self._measure(slot, "fp8", name, allowed, rows[owners == 0], is_cache=True)
        return self._rounded(rows, owners, self._with_served_cache(), "fp8", allowed).view(values.shape)
