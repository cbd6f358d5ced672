"""One rank's share of a quantized linear layer.

vLLM's own loaders slice the codes and block scales. They take any tensor that is large enough and cast any dtype,
so both are checked here first. Scalars, which they would leave half filled in a fused layer, are placed here.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from .description import ModuleFormat
from .refusal import CannotServe, some_names
from .repack import Quantized, check_global_scale, check_scales, linear_to_marlin

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@dataclass
class LinearShare:
    """One rank's part of a linear layer, filled in as the checkpoint's tensors arrive."""

    format: ModuleFormat
    modules: Mapping[str | None, tuple[str, int]]
    """The name and unsplit output size of each module stored for this layer, by vLLM's shard id (q, k, v or None)."""
    inputs: int
    local_outputs: tuple[int, ...]
    """For each of `modules`."""
    local_inputs: int
    _filled: set[tuple[str, str | None]] = field(default_factory=set)

    def __post_init__(self) -> None:
        multiple = self.format.group_size or 1
        if self.local_inputs % multiple:
            raise CannotServe(
                f"{self.name}: this --tensor-parallel-size leaves a rank {self.local_inputs} of its {self.inputs} "
                f"inputs, which splits a group of {multiple}. Convert the checkpoint again with that --tp."
            )

    @property
    def name(self) -> str:
        return " + ".join(module for module, _ in self.modules.values())

    def is_matrix(self, key: str) -> bool:
        return key in ("weight", "weight_packed") or (key == "weight_scale" and self.format.name != "fp8")

    def allocate(self) -> dict[str, torch.Tensor]:
        """Room for what the checkpoint holds, on the default device."""
        tensors = {}
        for key in self.format.linear_keys:
            rows = sum(self.local_outputs) if self.is_matrix(key) else len(self.modules)
            shape = (rows, self._columns(key, self.local_inputs)) if self.is_matrix(key) else (rows,)
            tensors[key] = torch.zeros((rows, 2) if key == "weight_shape" else shape, dtype=self._dtype(key))
        return tensors

    def accept(self, key: str, stored: torch.Tensor, shard: str | None) -> None:
        """Check a tensor that is about to be loaded, and count its parameter as filled."""
        module, outputs = self.modules[shard]
        dtype = self._dtype(key)
        if key == "weight_shape":
            if stored.tolist() != [outputs, self.inputs]:
                raise CannotServe(
                    f"{module}.{key} is {stored.tolist()}, and config.json implies {[outputs, self.inputs]}."
                )
        else:
            shapes = [(outputs, self._columns(key, self.inputs))] if self.is_matrix(key) else [(), (1,)]
            if stored.shape not in shapes or stored.dtype not in (_FLOATS if dtype in _FLOATS else (dtype,)):
                raise CannotServe(
                    f"{module}.{key} is {stored.dtype} {list(stored.shape)}, where config.json implies {dtype} "
                    f"{list(shapes[0])}. Run `ckptfix verify` on the checkpoint."
                )
        self._filled.add((key, shard))

    def place_scalar(self, destination: torch.Tensor, stored: torch.Tensor, shard: str | None) -> None:
        destination[list(self.modules).index(shard)].copy_(stored.squeeze())

    def check_filled(self) -> None:
        wanted = {(key, shard) for key in self.format.linear_keys for shard in self.modules}
        if unfilled := {f"{self.modules[shard][0]}.{key}" for key, shard in wanted - self._filled}:
            raise CannotServe(f"Nothing was loaded for {some_names(unfilled)}. Run `ckptfix verify` on the checkpoint.")

    def for_marlin(self, tensors: Mapping[str, torch.Tensor]) -> Quantized:
        weight = tensors[self.format.linear_keys[0]].view(torch.uint8)
        scale = tensors["weight_scale"]
        if self.format.name == "fp8":
            scale = torch.cat([value.expand(rows, 1) for value, rows in zip(scale, self.local_outputs, strict=True)])
        global_scales = tensors.get("weight_scale_2")
        plain = Quantized(weight, scale, None if global_scales is None else global_scales[0])
        check_scales(plain, self.name)
        marlin = linear_to_marlin(plain, self.format)
        check_global_scale(marlin, self.name)
        if global_scales is not None and (global_scales != global_scales[0]).any():
            raise CannotServe(
                f"{self.name} are fused, and differ in weight_scale_2. Run `ckptfix convert` on them again."
            )
        return marlin

    def _columns(self, key: str, inputs: int) -> int:
        if key == "weight_scale":
            return self.format.groups(inputs)
        return inputs * self.format.bits // (32 if self.format.is_integer else 8)

    def _dtype(self, key: str) -> torch.dtype:
        if key == "weight":
            return torch.uint8 if self.format.name == "nvfp4" else torch.float8_e4m3fn
        if key == "weight_scale" and self.format.name == "nvfp4":
            return torch.float8_e4m3fn
        return {"weight_packed": torch.int32, "weight_shape": torch.int64}.get(key, torch.float32)
