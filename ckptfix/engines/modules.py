"""Reduce a model to the few kinds of module that an engine tells apart, so that 6,000 experts are judged once."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ckptfix.formats.schemes import Dense, Format, Fp8, Integer
from ckptfix.models.architecture import QKV_ROLES, Architecture, ExpertGroup
from ckptfix.models.model import Matrix, Model
from ckptfix.storage.documents import section, whole_number

_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")


class ModuleTraits(NamedTuple):
    """All that the rules may know of a module."""

    kind: str
    role: str
    format: Format
    rows: int
    """For experts, the intermediate size."""
    columns: int
    """For experts, the width of their input: the hidden or latent size."""
    per_channel: bool
    has_input_scale: bool
    activations: str | None
    """The format that the producer rounds the inputs to."""
    has_input_factors: bool
    act_order: bool
    uniform: bool
    """Whether the matrices that an engine fuses into this module have one group size and symmetry."""
    partly_dense: bool
    """Whether some of those matrices are dense and others quantized."""
    is_sliced: bool
    expert_keys: str
    """How the codes of the experts' down projections are named, such as `experts.*.down_proj.weight`."""
    label: str
    """The `quant_algo` that a mixture of ModelOpt's gives it, where the format does not tell."""


@dataclass(frozen=True)
class ModuleClass:
    """All the modules of a model that have the same traits."""

    traits: ModuleTraits
    modules: dict[str, list[Matrix]]
    """Each module with these traits, and its matrices; for experts, those of the first expert."""
    algorithm: str
    """The whole checkpoint's `quant_algo` if it is ModelOpt's, else empty."""

    def layer_view(self, architecture: Architecture) -> Architecture:
        """Return the architecture with the settings of the first of these modules' layers."""
        module = next(iter(self.modules))
        layer = next((layer for layer in architecture.layer_settings if module.startswith(f"{layer}.")), "")
        return architecture.for_layer(layer)

    def keys(self, *pieces: str) -> list[str]:
        """The stored names of these pieces of each matrix, such as `scales` or `bias`."""
        matrices = (matrix for matrices in self.modules.values() for matrix in matrices)
        arrays = (getattr(matrix, piece) for matrix in matrices for piece in pieces)
        return list(dict.fromkeys(array.origin for array in arrays if array and array.origin)) or list(self.modules)


def key_pattern(name: str) -> str:
    """Return a tensor's name with `*` for each index."""
    return _INDEX.sub("*", name)


def _declares_channels(model: Model) -> bool:
    """Shapes cannot tell one scale for each row from a group that happens to be as long as the row."""
    config = model.quantization_config
    strategies = [section(group, "weights").get("strategy") for group in section(config, "config_groups").values()]
    return model.dialect == "modelopt" or "channel" in strategies or whole_number(config.get("group_size")) == -1


def _traits(kind: str, role: str, joined: list[Matrix], channels: bool) -> ModuleTraits:
    first = joined[0]
    formats = {matrix.stored_format for matrix in joined}
    per_channel = channels and all(isinstance(m.format, Integer) and m.format.group_size >= m.shape[1] for m in joined)
    return ModuleTraits(
        kind,
        role,
        first.stored_format,
        *first.shape,
        per_channel,
        has_input_scale=any(matrix.input_scale for matrix in joined),
        activations=first.activations,
        has_input_factors=any(matrix.input_factors for matrix in joined),
        act_order=any(matrix.group_of_column for matrix in joined),
        # Formats of different names are a fault of the files, and reported there.
        uniform=per_channel or first.is_dense or len(formats) == len({scheme.name for scheme in formats}),
        partly_dense=len({matrix.is_dense for matrix in joined}) > 1,
        is_sliced=bool(first.slices),
        expert_keys="",
        label="",
    )


def _expert_traits(model: Model, expert_group: ExpertGroup, channels: bool) -> tuple[ModuleTraits, list[Matrix]]:
    joined = [model.matrices[name] for name in expert_group.matrices()]
    first_expert = joined[: len(expert_group.roles)]
    keys = key_pattern("".join(first_expert[-1].codes.origin.rpartition("experts.")[1:]))[:60]
    return _traits("experts", "experts", joined, channels)._replace(expert_keys=keys), first_expert


def _modules(model: Model) -> Iterator[tuple[str, ModuleTraits, list[Matrix]]]:
    """MTP layers are left out: only speculative decoding loads them."""
    channels = _declares_channels(model)
    for expert_group in model.architecture.expert_groups:
        if not expert_group.name.startswith("mtp."):
            yield expert_group.name, *_expert_traits(model, expert_group, channels)
    for name, slot in model.architecture.matrices.items():
        is_fused_with_q = slot.kind == "attention" and slot.role in QKV_ROLES[1:]
        if slot.expert is not None or slot.is_mtp or name not in model.matrices or is_fused_with_q:
            continue
        if slot.kind in ("embedding", "tower"):
            if not model.matrices[name].is_dense:
                yield name, _traits(slot.kind, slot.kind, [model.matrices[name]], channels), [model.matrices[name]]
        elif slot.role == QKV_ROLES[0]:
            joined = [model.matrices[name.removesuffix(slot.role) + role] for role in QKV_ROLES]
            yield name, _traits(slot.kind, "qkv_proj", joined, channels), joined
        else:
            yield name, _traits(slot.kind, slot.role, [model.matrices[name]], channels), [model.matrices[name]]


def _algorithm(model: Model, modules: Iterable[ModuleTraits]) -> str:
    """Where only hf_quant_config.json has it, the tensors tell; another check compares that file with them."""
    if model.dialect != "modelopt":
        return ""
    config = model.quantization_config
    if declared := (section(config, "quantization") or config).get("quant_algo"):
        return str(declared).upper()
    names = {
        "W4A16_NVFP4" if traits.format.name == "nvfp4" and not traits.has_input_scale else traits.format.name.upper()
        for traits in modules
        if not isinstance(traits.format, Dense)
    }
    return names.pop() if len(names) == 1 else "MIXED_PRECISION"


# One model is judged for each GPU, workaround and release, and sorting 400,000 tensors takes a second.
_CLASSES: WeakKeyDictionary[Model, list[ModuleClass]] = WeakKeyDictionary()


def module_classes(model: Model) -> list[ModuleClass]:
    """Group the model's modules by their traits. Routed experts come first."""
    if model not in _CLASSES:
        _CLASSES[model] = _module_classes(model)
    return _CLASSES[model]


def _module_classes(model: Model) -> list[ModuleClass]:
    grouped: dict[ModuleTraits, dict[str, list[Matrix]]] = {}
    config = model.quantization_config
    labels = section(section(config, "quantization") or config, "quantized_layers")
    for name, traits, matrices in _modules(model):
        # Only weight-only FP8 comes under two labels, which engines treat differently.
        if labels and traits.format == Fp8() and not (traits.has_input_scale or traits.kind == "experts"):
            traits = traits._replace(
                label=str(section(labels, model.architecture.stored_name(name)).get("quant_algo"))[:40]
            )
        grouped.setdefault(traits, {})[name] = matrices
    algorithm = _algorithm(model, grouped)
    return [ModuleClass(traits, modules, algorithm) for traits, modules in grouped.items()]
