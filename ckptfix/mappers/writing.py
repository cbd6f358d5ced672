"""What every dialect's writer shares: the walk over the model, and config.json."""

from collections.abc import Callable, Mapping

from ckptfix.mappers.dialects import dense
from ckptfix.mappers.stacks import restack
from ckptfix.models.architecture import ExpertGroup
from ckptfix.models.model import RECORD, Matrix, Model
from ckptfix.storage.arrays import Array, cast
from ckptfix.storage.checkpoint import CONFIG, Checkpoint
from ckptfix.storage.documents import Document

MatrixWriter = Callable[[str, Matrix], dict[str, Array]]
ExpertWriter = Callable[[Model, ExpertGroup], dict[str, Array]]
KvScaleWriter = Callable[[str, Array], dict[str, Array]]


def quantized_modules(model: Model) -> dict[str, Matrix]:
    """Return each quantized module with its first matrix. By now, all of a module's matrices share one format."""
    firsts = {module: model.matrices[names[0]] for module, names in model.modules().items()}
    return {module: matrix for module, matrix in firsts.items() if not matrix.is_dense}


def dense_modules(model: Model) -> list[str]:
    """Return the stored names of the modules that are not quantized."""
    quantized = quantized_modules(model)
    return sorted(model.architecture.stored_name(module) for module in model.modules() if module not in quantized)


def _in_dtype(config: Document, dtype: str | None) -> Document:
    keys = ("dtype", "torch_dtype") if "torch_dtype" in config else ("dtype",)
    return config | dict.fromkeys(keys, dtype) if dtype else config


def _record(model: Model) -> Document:
    formats_by_kind: dict[str, list[str]] = {}
    for slot in model.slots():
        earlier_formats = model.matrices[slot.name].earlier_formats
        if len(earlier_formats) > len(formats_by_kind.get(slot.kind, ())):
            formats_by_kind[slot.kind] = list(earlier_formats)
    record = {**model.record, "quantized_as": formats_by_kind, "reordered": bool(model.orders)}
    return {key: value for key, value in record.items() if value}


def checkpoint_of(
    model: Model, tensors: Mapping[str, Array], quantization_config: Document | None, dtype: str | None = "bfloat16"
) -> Checkpoint:
    """Put a model's tensors under their stored names, beside its config.json. With no `dtype`, the config's stays.

    Raises CannotRewrite where experts that were stacked no longer have one format.
    """
    architecture = model.architecture
    config = _in_dtype({key: value for key, value in model.config.items() if key != RECORD}, dtype)
    if architecture.wrapper:
        config = _in_dtype(architecture.wrapper.around(config), dtype)
    if record := _record(model):
        config[RECORD] = record
    if quantization_config is not None:
        config["quantization_config"] = quantization_config
    if architecture.spelling:
        tensors = restack(tensors, architecture.spelling.stacks, model.has_data)
    stored = {architecture.stored_name(name): array for name, array in tensors.items()}
    return Checkpoint(stored, {CONFIG: config}, dict(model.orders))


def _write_kv_scale(name: str, scale: Array) -> dict[str, Array]:
    return {name: cast(scale, "F32")}


def assemble(
    model: Model,
    quantization_config: Document | None = None,
    write_matrix: MatrixWriter = dense.write_matrix,
    write_experts: ExpertWriter | None = None,
    write_kv_scale: KvScaleWriter = _write_kv_scale,
) -> Checkpoint:
    """Name every tensor of the model. Quantized experts go to `write_experts`, or else one by one to `write_matrix`."""
    tensors = dict(model.tensors)
    for name, scale in model.kv_scales.items():
        tensors |= write_kv_scale(name, scale)
    expert_groups = {expert_group.name: expert_group for expert_group in model.architecture.expert_groups}
    for module, names in model.modules().items():
        is_dense = model.matrices[names[0]].is_dense
        expert_writer = write_experts
        if is_dense:
            expert_writer = dense.write_experts if model.architecture.family.stacks_experts else None
        if module in expert_groups and expert_writer:
            tensors |= expert_writer(model, expert_groups[module])
        else:
            for name in names:
                tensors |= (dense.write_matrix if is_dense else write_matrix)(name, model.matrices[name])
    return checkpoint_of(model, tensors, quantization_config)
