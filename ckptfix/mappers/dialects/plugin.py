"""What the plugin's three layouts share: the `ckptfix` quantization config, and the linears beside the experts."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ckptfix.formats.schemes import Integer
from ckptfix.mappers.dialects import compressed_tensors, dense, modelopt
from ckptfix.mappers.fused import Experts, Projection, read_fused, stacked
from ckptfix.mappers.labels import Declaration, Label, kv_cache_format
from ckptfix.mappers.reader import Dialect, Reader, unsupported
from ckptfix.mappers.writing import ExpertWriter, assemble, quantized_modules
from ckptfix.models import family_of
from ckptfix.models.architecture import ExpertGroup, Slot
from ckptfix.models.model import GATE_UP_ORDERS, GateUp, Matrix, Model
from ckptfix.storage.arrays import Array, constant
from ckptfix.storage.checkpoint import CONFIG, Checkpoint
from ckptfix.storage.documents import Document, section, whole_number

METHOD = "ckptfix"
LAYOUT_VERSION = 1


def stored_order(config: Document) -> GateUp:
    """Return the order of gate and up that the config records."""
    if config.get("gate_up") not in GATE_UP_ORDERS:
        raise unsupported((CONFIG, "gate_up"), "The config does not say which rows are gate and which are up.")
    order: GateUp = config["gate_up"]
    return order


def _read_matrix(reader: Reader, slot: Slot) -> Matrix:
    """Read one of the linear layers beside the experts."""
    packed = f"{slot.name}.weight_packed" in reader
    return compressed_tensors.read_matrix(reader, slot) if packed else modelopt.read_matrix(reader, slot)


def _fixed_settings(config: Document) -> Document:
    """What follows from the model's own config."""
    family = family_of(config)
    fixed = {"quant_method": METHOD, "activation_dtype": "bfloat16"}
    if family is None or family.activation != "clamped swiglu":
        return fixed
    settings = family.settings(config)
    return {**fixed, "swiglu": {"alpha": settings["swiglu_alpha"], "beta": 1.0, "limit": settings["swiglu_limit"]}}


def _declarations(checkpoint: Checkpoint) -> list[Declaration]:
    """Reduce the quantization config to a label for each module."""
    config = section(checkpoint.config, "quantization_config")

    def label(slot: Slot) -> Label:
        entry = section(config, "modules", slot.module)
        if not entry:
            return Label("dense")
        size = whole_number(entry.get("group_size"))
        return Label(str(entry.get("format"))[:20], size, bool(entry.get("input_scale")))

    wrong = tuple(key for key, value in _fixed_settings(checkpoint.config).items() if config.get(key) != value)
    return [Declaration(CONFIG, label, "modules", kv_cache=kv_cache_format(config.get("kv_cache")), wrong_keys=wrong)]


def dialect(
    layout: str,
    read_projection: Callable[[Reader, Projection], Experts],
    read_expert: Callable[[Reader, Slot], Matrix] | None = None,
) -> Dialect:
    """Build a layout's dialect from its readers of stacked experts, and of experts that are stored one by one."""

    def read_experts(reader: Reader, expert_group: ExpertGroup) -> dict[str, Matrix] | None:
        config = reader.quantization_config
        is_listed = expert_group.name in section(config, "modules")  # Unlisted experts are dense.
        if reader.architecture.family.stacks_experts:
            if not is_listed and f"{expert_group.name}.down_proj" in reader:
                return dense.read_experts(reader, expert_group)
            return read_fused(reader, expert_group, read_projection, stored_order(config))
        if read_expert is None or not is_listed:
            return None
        return {name: read_expert(reader, reader.architecture.matrices[name]) for name in expert_group.matrices()}

    return Dialect(layout, _read_matrix, read_experts, _declarations)


def broadcast_scalars(model: Model, projection: Projection, part: str) -> Array | None:
    """Stack a scalar of each expert: [E, 2] for gate and up, and [E] for down."""
    scalars = [getattr(model.matrices[name], part) for name in projection.expert_group.matrices(*projection.roles)]
    if scalars[0] is None:
        return None
    if projection.gated:
        scalars = [stacked(pair) for pair in zip(scalars[0::2], scalars[1::2], strict=True)]
    return stacked(scalars)


def _write_matrix(name: str, matrix: Matrix) -> dict[str, Array]:
    if isinstance(matrix.format, Integer):
        return compressed_tensors.write_matrix(name, matrix)
    return modelopt.write_matrix(name, matrix)


def _module_entry(matrix: Matrix) -> Document:
    groups = {"group_size": matrix.format.group_size} if matrix.format.group_size else {}
    return {"format": matrix.format.name, **groups, "input_scale": matrix.input_scale is not None}


def write(model: Model, layout: str, order: GateUp, ranks: int, write_experts: ExpertWriter) -> Checkpoint:
    """Plan a checkpoint in one of the plugin's layouts, for experts that so many ranks share."""
    config = {
        **_fixed_settings(model.config),
        "layout_version": LAYOUT_VERSION,
        "layout": layout,
        "gate_up": order,
        "tp": ranks,
        "kv_cache": model.kv_cache,
        "modules": {module: _module_entry(matrix) for module, matrix in quantized_modules(model).items()},
    }
    if model.kv_cache and not model.kv_scales:  # The plugin takes an absent tensor for a lost one.
        one = constant(np.array(1, np.float32), "F32")
        model = replace(model, kv_scales=dict.fromkeys(model.architecture.kv_scale_names(), one))
    return assemble(model, config, _write_matrix, write_experts)
