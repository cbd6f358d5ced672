"""OpenAI's layout: stacked MXFP4 experts as [E, out, in/32, 16] blocks, and everything else dense."""

from ckptfix.formats.schemes import Mxfp4
from ckptfix.mappers.dialects import dense
from ckptfix.mappers.fused import Experts, Projection, fused_experts, read_fused, stacked
from ckptfix.mappers.labels import Declaration, Label, Schema, any_value
from ckptfix.mappers.linears import stored_scales
from ckptfix.mappers.reader import Dialect, Reader
from ckptfix.mappers.writing import assemble
from ckptfix.models import known_families
from ckptfix.models.architecture import ExpertGroup, Slot
from ckptfix.models.model import Matrix, Model
from ckptfix.storage.arrays import Array
from ckptfix.storage.checkpoint import CONFIG, Checkpoint
from ckptfix.storage.documents import section

METHODS = ("mxfp4", *(f"{family.name}_mxfp4" for family in known_families() if family.stacks_experts))
SETTINGS: Schema = any_value("quant_method modules_to_not_convert dequantize")

_BLOCK_BYTES = 16
_DENSE_MODULES = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


def _read_projection(reader: Reader, projection: Projection) -> Experts:
    name, count, rows = projection.name, projection.count, projection.rows
    if name in reader:
        return dense.read_projection(reader, projection)
    groups = reader.packed_length(f"{name}_blocks", projection.columns, Mxfp4.group_size)
    blocks = reader.take(f"{name}_blocks", (count, rows, groups, _BLOCK_BYTES), ("U8",))
    codes = blocks.reshaped((count, rows, groups * _BLOCK_BYTES))
    scales = reader.e8m0_scales(f"{name}_scales", (count, rows, groups))
    biases = dense.read_biases(reader, projection)
    return Experts([Matrix(Mxfp4(), codes[expert], scales[expert], bias=biases[expert]) for expert in range(count)])


def _read_experts(reader: Reader, expert_group: ExpertGroup) -> dict[str, Matrix] | None:
    return read_fused(reader, expert_group, _read_projection) if reader.architecture.family.stacks_experts else None


def _label(slot: Slot) -> Label:
    return Label("mxfp4" if slot.kind == "experts" else "dense")


def _declarations(checkpoint: Checkpoint) -> list[Declaration]:
    declared = section(checkpoint.config, "quantization_config").get("quant_method") in METHODS
    return [Declaration(CONFIG, _label)] if declared else []


def _write_experts(model: Model, expert_group: ExpertGroup) -> dict[str, Array]:
    tensors = {}
    for projection, experts in fused_experts(model, expert_group):
        blocks = (projection.rows, projection.columns // Mxfp4.group_size, _BLOCK_BYTES)
        tensors[f"{projection.name}_blocks"] = stacked([expert.codes.reshaped(blocks) for expert in experts])
        tensors[f"{projection.name}_scales"] = stacked([stored_scales(expert) for expert in experts])
        tensors[f"{projection.name}_bias"] = stacked([expert.bias for expert in experts])
    return tensors


def write(model: Model) -> Checkpoint:
    """Plan a checkpoint in OpenAI's layout."""
    config = {"modules_to_not_convert": _DENSE_MODULES, "quant_method": "mxfp4"}
    return assemble(model, config, write_experts=_write_experts)


DIALECT = Dialect("mxfp4", dense.read_matrix, _read_experts, _declarations)
