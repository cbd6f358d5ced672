"""The checkpoint's `quantization_config`, checked and typed."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckptfix.engines.requirements import MARLIN

from .refusal import CannotServe

QUANT_METHOD = "ckptfix"
LAYOUT_VERSION = 1
GROUP_SIZES: dict[str, tuple[int | None, ...]] = {
    "nvfp4": (16,),
    "fp8": (None,),
    "int4": MARLIN.groups[::-1],
    "int8": MARLIN.groups[::-1],
}
GATE_UP_ORDERS = {
    "nvfp4": ("interleaved", "gate-first", "up-first"),
    "marlin": ("interleaved",),
    "cutlass": ("up-first",),
}


@dataclass(frozen=True)
class ModuleFormat:
    """How one module is quantized."""

    name: str
    group_size: int | None = None
    input_scale: bool = False

    @property
    def is_integer(self) -> bool:
        return self.name in ("int4", "int8")

    @property
    def bits(self) -> int:
        return 4 if self.name in ("nvfp4", "int4") else 8

    def groups(self, inputs: int) -> int:
        """How many scales a row of this length has."""
        return inputs // self.group_size if self.group_size else 1

    @property
    def linear_keys(self) -> tuple[str, ...]:
        """The tensors of a linear layer in this format, its bias apart."""
        if self.is_integer:
            return ("weight_packed", "weight_scale", "weight_shape")
        global_scale = ("weight_scale_2",) if self.name == "nvfp4" else ()
        return ("weight", "weight_scale", *global_scale, *(("input_scale",) if self.input_scale else ()))

    def expert_keys(self, layout: str) -> tuple[str, ...]:
        """The tensors of one projection of the experts, its bias apart."""
        if self.is_integer:
            return ("weight", "weight_scale")
        return (*self.linear_keys, *(("alpha",) if self.input_scale and layout == "cutlass" else ()))


@dataclass(frozen=True)
class Swiglu:
    """gpt-oss's activation: (clamp(up, -limit, limit) + beta) * g * sigmoid(alpha * g), with g = min(gate, limit)."""

    alpha: float
    beta: float
    limit: float


@dataclass(frozen=True)
class Description:
    """The checkpoint's quantization config, once it has been checked."""

    layout: str
    gate_up: str
    tp: int
    fp8_kv_cache: bool
    swiglu: Swiglu | None
    """Present for gpt-oss, whose experts are gated, have biases and are stored as stacks."""
    modules: Mapping[str, ModuleFormat]
    """By name in the checkpoint."""

    def formats_by_layer(self) -> dict[str, ModuleFormat]:
        """The same formats by `layer_name`, under which q, k and v are one layer."""
        formats: dict[str, ModuleFormat] = {}
        for module, module_format in self.modules.items():
            formats[layer_name(module)] = module_format
            if re.search(r"\.[qkv]_proj$", module):
                siblings = [f"{module.rpartition('.')[0]}.{part}_proj" for part in "qkv"]
                if any(self.modules.get(sibling) != module_format for sibling in siblings):
                    raise CannotServe(
                        f"vLLM fuses {', '.join(siblings)}, so they must be quantized alike, and are not."
                    )
        return formats


def layer_name(name: str) -> str:
    """Give one spelling to a module's name in the checkpoint and to its prefix in vLLM."""
    name = re.sub(r"^backbone\.", "model.", name).replace(".self_attn.", ".attn.")
    return re.sub(r"\.[qkv]_proj$", ".qkv_proj", name)


def read_description(config: Mapping[str, Any]) -> Description:
    """Check the quantization config, and raise CannotServe for anything that the plugin does not know."""
    if config.get("layout_version") != LAYOUT_VERSION:
        raise CannotServe(
            f"quantization_config.layout_version is {config.get('layout_version')!r}, and this ckptfix serves "
            f"version {LAYOUT_VERSION}. Install the ckptfix that wrote the checkpoint, or convert it again."
        )
    try:
        return _read(config)
    except (KeyError, TypeError, AttributeError) as error:
        raise CannotServe(f"quantization_config is incomplete ({error!r}). Run `ckptfix verify` on it.") from error


def _read(config: Mapping[str, Any]) -> Description:
    layout = _one_of("layout", config["layout"], tuple(GATE_UP_ORDERS))
    _one_of("activation_dtype", config["activation_dtype"], ("bfloat16",))
    kv_cache = _one_of("kv_cache", config.get("kv_cache"), ("fp8", None))
    swiglu, gate_up = None, "interleaved"
    if config.get("swiglu") is not None:
        swiglu = Swiglu(*(float(config["swiglu"][key]) for key in ("alpha", "beta", "limit")))
        _one_of("swiglu.beta", swiglu.beta, (1.0,))
        gate_up = _one_of("gate_up", config["gate_up"], GATE_UP_ORDERS[layout])
    modules = {name: _read_module(name, entry, layout) for name, entry in config["modules"].items()}
    if not modules:
        raise CannotServe("quantization_config.modules is empty. A dense checkpoint needs no quantization_config.")
    return Description(layout, gate_up, int(config["tp"]), kv_cache == "fp8", swiglu, modules)


def _read_module(name: str, entry: Mapping[str, Any], layout: str) -> ModuleFormat:
    allowed = tuple(GROUP_SIZES)
    if name.endswith(".experts"):
        allowed = ("nvfp4", "int4") if layout == "marlin" else ("nvfp4",)
    format_name = _one_of(f"modules[{name}].format", entry["format"], allowed)
    group_size = _one_of(f"modules[{name}].group_size", entry.get("group_size"), GROUP_SIZES[format_name])
    return ModuleFormat(format_name, group_size, bool(entry.get("input_scale")))


def _one_of(key: str, value: Any, allowed: tuple[Any, ...]) -> Any:
    if value not in allowed:
        choices = " or ".join(map(repr, allowed))
        raise CannotServe(f"quantization_config.{key} is {value!r}, where the ckptfix plugin serves {choices}.")
    return value
