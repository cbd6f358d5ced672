"""One rank's share of a layer's experts: which stored bytes it takes, and where it puts them.

Under TP every rank has every expert and a slice of the intermediate size; under EP it has whole experts. The marlin
layout is sliced as it lies. The other two are brought to plain form, with gate and up interleaved.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from ckptfix.engines.requirements import MARLIN
from ckptfix.formats import definitions as layouts

from .description import Description, ModuleFormat
from .refusal import CannotServe, some_names
from .repack import Quantized, check_global_scale, check_scales, experts_to_marlin

PROJECTIONS = ("w13", "w2")
_SCALARS = ("weight_scale_2", "input_scale", "alpha")
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@dataclass
class ExpertShare:
    """One rank's part of a layer's experts, filled in as the checkpoint's tensors arrive."""

    module: str
    """The module's name in the checkpoint."""
    description: Description
    experts: int
    hidden: int
    intermediate: int
    """Before any split."""
    local_experts: tuple[int, ...]
    rank: int = 0
    ranks: int = 1
    """Among how many the intermediate size is split: TP x DP, or 1 under EP."""
    _filled: set[tuple[str, int]] = field(default_factory=set)

    def __post_init__(self) -> None:
        if self.hidden % MARLIN.tile or self.hidden % (self.format.group_size or 1):
            raise CannotServe(
                f"{self.module}: the hidden size, {self.hidden}, is not a multiple of {MARLIN.tile} and of the group."
            )
        multiple = math.lcm(MARLIN.multiple_beside(self.hidden), self.format.group_size or 1)
        if self.intermediate % (self.ranks * multiple):
            raise CannotServe(
                f"{self.module}: an intermediate size of {self.intermediate} over {self.ranks} ranks does not give "
                "each "
                f"the multiple of {multiple} that Marlin needs. The checkpoint was padded for --tp "
                f"{self.description.tp}. Convert it again with --tp {self.ranks}, or pass --enable-expert-parallel."
            )
        self._slots = {expert: slot for slot, expert in enumerate(self.local_experts)}

    @property
    def format(self) -> ModuleFormat:
        return self.description.modules[self.module]

    @property
    def is_gpt_oss(self) -> bool:
        return self.description.swiglu is not None

    @property
    def names(self) -> list[str]:
        keys = self.format.expert_keys(self.description.layout) + (("bias",) if self.is_gpt_oss else ())
        return [f"{projection}_{key}" for projection in PROJECTIONS for key in keys]

    def allocate(self) -> dict[str, torch.Tensor]:
        """Room for everything that `load` writes, on the default device."""
        tensors = {}
        for name in self.names:
            shape = self._plain_or_marlin_shape(name, self.intermediate // self.ranks)
            # A kernel that quantizes its input uses the largest scale of all experts, other ranks' too.
            count = self.experts if name.endswith("input_scale") else len(self.local_experts)
            tensors[name] = torch.zeros((count, *shape), dtype=self._dtype(name))
        return tensors

    def load_stack(self, name: str, destination: torch.Tensor, stored: torch.Tensor) -> None:
        """Take this rank's part of a gpt-oss tensor, which holds all experts."""
        doubled = name == "w13_input_scale" or (name == "w13_weight_scale_2" and self.description.layout != "marlin")
        self._check(f"{self.module}.{name}", name, stored, (self.experts, *((2,) if doubled else self._stored(name))))
        if doubled and name == "w13_weight_scale_2" and not torch.equal(stored[:, 0], stored[:, 1]):
            raise CannotServe(
                f"{self.module}.{name} differs between gate and up, and the kernel takes one scale for both."
            )
        for expert, matrix in enumerate(stored.amax(dim=1) if doubled else stored):
            self.load(name, destination, matrix, expert)

    def load(self, name: str, destination: torch.Tensor, stored: torch.Tensor, expert: int) -> bool:
        """Take this rank's part of one expert's tensor. Say whether it has one."""
        self._check(self._key(name, expert), name, stored, self._stored(name))
        slot = expert if name.endswith("input_scale") else self._slots.get(expert)
        if slot is None:
            return False
        destination[slot].copy_(self._take(name, stored, destination.device))
        self._filled.add((name, expert))
        return True

    def check_filled(self) -> None:
        wanted = {(name, expert) for name in self.names for expert in self.local_experts}
        if unfilled := {self._key(name, expert) for name, expert in wanted - self._filled}:
            raise CannotServe(f"Nothing was loaded for {some_names(unfilled)}. Run `ckptfix verify` on the checkpoint.")

    def as_loaded(self, tensors: Mapping[str, torch.Tensor], projection: str) -> Quantized:
        keys = ("weight_scale_2", "bias")
        optional = (tensors.get(f"{projection}_{key}") for key in keys)
        loaded = Quantized(tensors[f"{projection}_weight"], tensors[f"{projection}_weight_scale"], *optional)
        if self.description.layout != "marlin" or self.format.is_integer:
            check_scales(loaded, f"{self.module} ({projection})")
        return loaded

    def for_marlin(self, tensors: Mapping[str, torch.Tensor], projection: str) -> Quantized:
        stack = self.as_loaded(tensors, projection)
        if self.description.layout != "marlin":
            stack = experts_to_marlin(stack, self.format)
        check_global_scale(stack, f"{self.module} ({projection})")
        return stack

    def _key(self, name: str, expert: int) -> str:
        if self.is_gpt_oss:
            return f"{self.module}.{name}"
        projection, key = name.split("_", 1)
        return f"{self.module}.{expert}.{'up_proj' if projection == 'w13' else 'down_proj'}.{key}"

    def _dtype(self, name: str) -> torch.dtype:
        if name.endswith("_weight"):
            return torch.int32 if self.description.layout == "marlin" else torch.uint8
        if name.endswith("_weight_scale") and not self.format.is_integer:
            return torch.float8_e4m3fn
        return torch.float32 if name.endswith(_SCALARS) else torch.bfloat16

    def _plain_or_marlin_shape(self, name: str, intermediate: int) -> tuple[int, ...]:
        outputs, inputs = self.hidden, intermediate
        if name.startswith("w13"):
            outputs = intermediate * (2 if self.is_gpt_oss else 1)
            inputs = self.hidden
        tiled = self.description.layout == "marlin"
        if name.endswith("_weight"):
            return (inputs // 16, 2 * outputs) if tiled else (outputs, inputs // 2)
        if name.endswith("_weight_scale"):
            return (self.format.groups(inputs), outputs) if tiled else (outputs, self.format.groups(inputs))
        return (outputs,) if name.endswith("_bias") else ()

    def _stored(self, name: str) -> tuple[int, ...]:
        """The shape of one expert's tensor in the checkpoint."""
        shape = self._plain_or_marlin_shape(name, self.intermediate)
        if self.description.layout == "nvfp4" and self.is_gpt_oss:
            return shape[::-1]
        if self.description.layout == "cutlass" and name.endswith("_weight_scale"):
            return (shape[0] + -shape[0] % 128, shape[1] + -shape[1] % 4)
        return shape

    def _check(self, key: str, name: str, stored: torch.Tensor, shape: tuple[int, ...]) -> None:
        dtype = self._dtype(name)
        if stored.shape != shape or stored.dtype not in (_FLOATS if dtype in _FLOATS else (dtype,)):
            raise CannotServe(
                f"{key} is {stored.dtype} {list(stored.shape)}, where config.json and the {self.description.layout} "
                f"layout imply {dtype} {list(shape)}. Run `ckptfix verify` on the checkpoint."
            )

    def _take(self, name: str, stored: torch.Tensor, device: torch.device) -> torch.Tensor:
        if name.endswith(_SCALARS):
            return stored
        if name == "w2_bias":  # The ranks' outputs are summed, so only one may add it.
            return stored if self.rank == 0 else torch.zeros_like(stored)
        if self.description.layout == "marlin":
            return self._take_tiled(name, stored)
        if self.description.layout == "cutlass" and name.endswith("_weight_scale"):
            stored = layouts.cutlass_unswizzle(stored.to(device), *self._plain_or_marlin_shape(name, self.intermediate))
        elif self.description.layout == "nvfp4" and self.is_gpt_oss:
            stored = stored.t()
        # Slices are views. Moving them before they are made contiguous leaves transposes to the GPU.
        if name.startswith("w2"):
            return self._slice(stored, 1).to(device)
        if not self.is_gpt_oss or self.description.gate_up == "interleaved":
            return self._slice(stored, 0).to(device)
        first, second = (self._slice(half, 0).to(device) for half in stored.chunk(2))
        gate_and_up = (first, second) if self.description.gate_up == "gate-first" else (second, first)
        return torch.stack(gate_and_up, dim=1).flatten(0, 1)

    def _take_tiled(self, name: str, stored: torch.Tensor) -> torch.Tensor:
        """Marlin reorders only within 16 inputs by 64 outputs, and a rank's share is made of whole tiles."""
        if name.startswith("w13"):
            return self._slice(stored, -1)
        if name == "w2_weight_scale" and len(stored) == self.ranks:
            # This rank is left with a single group, whose scales the kernel reads in another order.
            return layouts.marlin_permute_scales(self._slice(layouts.marlin_unpermute_scales(stored), 1))
        return self._slice(stored, 0)

    def _slice(self, tensor: torch.Tensor, axis: int) -> torch.Tensor:
        return tensor.chunk(self.ranks, dim=axis)[self.rank]
