"""What every dialect's writer shares: the walk over the model, and config.json."""

from collections.abc import Callable

from ckptfix.mappers import dense
from ckptfix.models.matrix import Matrix
from ckptfix.models.model import RECORD, Model
from ckptfix.models.slots import ExpertGroup
from ckptfix.storage.arrays import Array
from ckptfix.storage.checkpoint import CONFIG, Checkpoint
from ckptfix.storage.documents import Document
from ckptfix.storage.numeric import cast

MatrixWriter = Callable[[str, Matrix], dict[str, Array]]
ExpertWriter = Callable[[Model, ExpertGroup], dict[str, Array]]
KvScaleWriter = Callable[[str, Array], dict[str, Array]]


def quantized_modules(model: Model) -> dict[str, Matrix]:
    """Return each quantized module with its first matrix. By now, all of a module's matrices share one format."""
    firsts = {module: model.matrices[names[0]] for module, names in model.modules().items()}
    return {module: matrix for module, matrix in firsts.items() if not matrix.is_dense}


def _config(model: Model, quantization_config: Document | None) -> Document:
    config = {key: value for key, value in model.config.items() if key != RECORD}
    config["dtype"] = "bfloat16"
    if "torch_dtype" in config:
        config["torch_dtype"] = "bfloat16"
    formats_by_kind: dict[str, list[str]] = {}
    for slot in model.slots():
        if len(earlier_formats := model.matrices[slot.name].earlier_formats) > len(formats_by_kind.get(slot.kind, ())):
            formats_by_kind[slot.kind] = list(earlier_formats)
    record = {**model.record, "quantized_as": formats_by_kind, "reordered": bool(model.orders)}
    if record := {key: value for key, value in record.items() if value}:
        config[RECORD] = record
    return config if quantization_config is None else {**config, "quantization_config": quantization_config}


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
    return Checkpoint(tensors, {CONFIG: _config(model, quantization_config)}, dict(model.orders))
