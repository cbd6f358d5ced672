"""The quantization config of compressed-tensors: groups of targets, each with one scheme, and a list to ignore."""

import re
from collections.abc import Callable

from ckptfix.formats.schemes import FP8_BY_CHANNEL, Format, Fp8, Integer
from ckptfix.mappers.label import DENSE, Declaration, Label, bit_width, kv_cache_format
from ckptfix.mappers.settings import Schema, any_value, one_of
from ckptfix.mappers.writing import quantized_modules
from ckptfix.models.expressions import expressions_in
from ckptfix.models.matrix import Matrix
from ckptfix.models.model import Model
from ckptfix.models.slots import Slot
from ckptfix.storage import limits
from ckptfix.storage.checkpoint import CONFIG, Checkpoint
from ckptfix.storage.documents import Document, section, texts, whole_number

METHOD = "compressed-tensors"
_ARGUMENTS: Schema = {
    **any_value("num_bits symmetric group_size strategy block_structure dynamic actorder"),
    **any_value("observer observer_kwargs scale_dtype zp_dtype"),
    "type": one_of("int", "float"),
}
SETTINGS: Schema = {
    **any_value("quant_method format ignore quantization_status global_compression_ratio"),
    "config_groups": {"*": {**any_value("targets format"), "weights": _ARGUMENTS, "input_activations": _ARGUMENTS}},
    "kv_cache_scheme": _ARGUMENTS,
    # Weights that are sparse but stored whole read as any others do.
    "sparsity_config": {
        **any_value("global_sparsity sparsity_structure targets ignore registry_requires_subclass"),
        "format": one_of("dense"),
    },
}

_FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}


class _Unjudged(Exception):
    pass


def _matcher(entries: list[str]) -> Callable[[Slot], bool]:
    plain = set(entries)
    if (patterns := expressions_in(entries)) is None:
        raise _Unjudged

    def matches(slot: Slot) -> bool:
        # The engine applies a pattern to its own names, in which `backbone` is `model`.
        names = (slot.name, slot.name.replace("backbone.", "model.", 1))
        listed = not plain.isdisjoint((slot.name, slot.module, "Embedding" if slot.kind == "embedding" else "Linear"))
        return listed or any(pattern.match(name) for pattern in patterns for name in names)

    return matches


def _format_name(arguments: Document) -> str:
    bits, strategy = bit_width(arguments.get("num_bits")), arguments.get("strategy")
    if arguments.get("type") != "float":
        return f"int{bits}"
    if bits == "4":
        return "nvfp4" if strategy == "tensor_group" else "mxfp4"
    has_exponents = strategy == "group" and "uint8" in str(arguments.get("scale_dtype"))
    return f"mxfp{bits}" if has_exponents else f"fp{bits}"


def _fp8_of(weights: Document) -> Fp8:
    block = weights.get("block_structure") or [1, weights.get("group_size")]
    sides = block.split("x") if isinstance(block, str) else block if isinstance(block, list) else []
    spelled = (str(whole_number(side) or side) for side in sides)
    lengths = [int(side) for side in spelled if side.isascii() and side.isdigit() and 0 < len(side) < 9]
    if len(lengths) == 2 and min(lengths) > 0:
        return Fp8("block", *lengths)
    return FP8_BY_CHANNEL if weights.get("strategy") == "channel" else Fp8()


def _label_of(group: Document) -> Label:
    weights, activations = section(group, "weights"), section(group, "input_activations")
    if not weights:
        return DENSE
    name, size = _format_name(weights), whole_number(weights.get("group_size"))
    # NVFP4's inputs are dynamic by group, and have a stored global scale.
    is_static = bool(activations) and (activations.get("dynamic") is not True or name == "nvfp4")
    inputs = _format_name(activations) if activations else None
    label = Label(name, input_scale=is_static, input_format=None if is_static and inputs == name else inputs)
    if name.startswith("int"):
        size = (
            limits.DIMENSION
            if weights.get("strategy") in ("channel", "tensor")
            else size
            if size and size > 0
            else None
        )
        return label._replace(group_size=size, symmetric=weights.get("symmetric") is not False)
    if name == "fp8":
        return label._replace(fp8=_fp8_of(weights))
    return label._replace(group_size=size) if name == "nvfp4" else label


def _fits_the_tensors(stored_format: str, checkpoint: Checkpoint) -> bool:
    if stored_format.endswith("pack-quantized"):
        return any(name.endswith("weight_packed") for name in checkpoint.tensors)
    unpacked = (
        array.dtype in ("F8_E4M3", "I8") for name, array in checkpoint.tensors.items() if name.endswith("weight")
    )
    return stored_format == "mixed-precision" or (stored_format.endswith("-quantized") and any(unpacked))


def declarations(checkpoint: Checkpoint) -> list[Declaration]:
    """Reduce the quantization config to a label for each module."""
    config = section(checkpoint.config, "quantization_config")
    if config.get("quant_method") != METHOD:
        return []
    ignored, kv_cache = texts(config.get("ignore")), kv_cache_format(config.get("kv_cache_scheme"))
    groups = [section(group) for group in section(config, "config_groups").values()]
    # A group that names modules wins over one for every linear.
    groups.sort(key=lambda group: "Linear" in texts(group.get("targets")))
    try:
        is_ignored = _matcher(ignored)
        labels = [(_matcher(texts(group.get("targets"))), _label_of(group)) for group in groups]
    except _Unjudged:
        return [Declaration(CONFIG, lambda slot: None, kv_cache=kv_cache)]

    def label(slot: Slot) -> Label | None:
        if slot.kind == "router":
            return None
        return next((label for matches, label in labels if matches(slot) and not is_ignored(slot)), DENSE)

    formats = {str(group.get("format") or config.get("format")) for group in groups if group.get("weights")}
    wrong = () if all(_fits_the_tensors(name, checkpoint) for name in formats) else ("format",)
    return [Declaration(CONFIG, label, "ignore", tuple(ignored), kv_cache, wrong)]


def _target(model: Model, module: str) -> str:
    stored = model.architecture.stored_name(module)
    if not module.endswith(".experts"):
        return stored
    # vLLM probes names of experts that no checkpoint has, so only a pattern matches them all.
    root, _, rest = module.partition(".")
    prefix, roots = (
        stored.removesuffix(module),
        "(model|backbone)" if root in ("model", "backbone") else re.escape(root),
    )
    return rf"re:{re.escape(prefix)}{roots}\.{re.escape(rest)}(\.|$)"


def _arguments(name: str, strategy: str, *, dynamic: bool | str = False, **others: object) -> Document:
    kind = "int" if name.startswith("int") else "float"
    arguments = {"num_bits": int(name[-1]), "type": kind, "symmetric": True, "strategy": strategy, **others}
    if name.startswith("mx"):
        arguments |= {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
    elif name == "nvfp4":
        arguments |= {"strategy": "tensor_group", "group_size": others.get("group_size", 16)}
    return arguments | {"dynamic": dynamic}


def _weights(matrix: Matrix, is_unpacked: bool) -> Document:
    scheme = matrix.format
    if isinstance(scheme, Fp8):
        block = {"block_structure": [scheme.block_rows, scheme.group_size]} if scheme.scaling == "block" else {}
        return _arguments(scheme.name, scheme.scaling, dynamic=False, **block)
    if is_unpacked and scheme.group_size >= matrix.shape[1]:
        return _arguments(scheme.name, "channel")
    order = {"actorder": "group"} if matrix.group_of_column else {}
    is_symmetric = matrix.zeros is None
    return _arguments(
        scheme.name, "group", dynamic=False, symmetric=is_symmetric, group_size=scheme.group_size, **order
    )


def _inputs(matrix: Matrix) -> Document | None:
    name, scheme = matrix.activations, matrix.format
    if name is None:
        return None
    if matrix.input_scale:
        return _arguments(name, "tensor", dynamic="local" if name == "nvfp4" else False)
    if isinstance(scheme, Fp8) and scheme.scaling == "block":
        return _arguments(name, "group", dynamic=True, group_size=scheme.group_size)
    return _arguments(name, "tensor" if scheme == Fp8() else "token", dynamic=True)


def _stored_format(scheme: Format, is_unpacked: bool) -> str:
    if isinstance(scheme, Integer):
        return "int-quantized" if is_unpacked else "pack-quantized"
    return {"fp8": "float-quantized", "mxfp8": "mxfp8-quantized"}.get(scheme.name, f"{scheme.name}-pack-quantized")


def write_config(model: Model, as_stored: bool = False) -> Document:
    """Build the quantization config. It lists each quantized module, so that whatever is not listed is dense.

    With `as_stored`, integers that the source holds unpacked stay so.
    """
    groups: dict[str, Document] = {}
    modules = quantized_modules(model)
    for module in sorted(modules, key=lambda name: not name.endswith(".experts")):
        matrix = modules[module]
        is_unpacked = as_stored and isinstance(matrix.format, Integer) and matrix.codes.origin.endswith(".weight")
        scheme = {"input_activations": _inputs(matrix), "weights": _weights(matrix, is_unpacked)}
        scheme_and_format = {**scheme, "format": _stored_format(matrix.format, is_unpacked)}
        group = groups.setdefault(str(scheme_and_format), {"targets": [], **scheme_and_format})
        group["targets"].append(_target(model, module))
    formats = {group["format"] for group in groups.values()}
    if len(formats) == 1:
        for group in groups.values():
            del group["format"]
    return {
        "quant_method": METHOD,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups.values())},
        "ignore": [],
        **({"kv_cache_scheme": _FP8_CACHE} if model.kv_cache else {}),
    }
