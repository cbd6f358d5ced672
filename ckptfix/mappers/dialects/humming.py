"""vLLM's `humming` method, for stacked experts: codes in 32-bit words with bf16 scales, each expert [in, out]."""

from dataclasses import replace

from ckptfix.formats.memory import bytes_to_words, words_to_bytes
from ckptfix.formats.schemes import Format, Integer, ScaledFp4
from ckptfix.mappers.dialects import dense
from ckptfix.mappers.fused import Experts, Projection, fused_experts, prefixed, read_fused
from ckptfix.mappers.labels import Declaration, Label
from ckptfix.mappers.reader import Dialect, Reader, unsupported
from ckptfix.mappers.writing import assemble
from ckptfix.models.architecture import QKV_ROLES, ExpertGroup, Slot
from ckptfix.models.model import Matrix, Model
from ckptfix.storage.arrays import Array, Computed
from ckptfix.storage.checkpoint import CONFIG, Checkpoint
from ckptfix.storage.documents import Document, section, texts, whole_number

METHOD = "humming"
_DTYPES = {"fp4": "float4e2m1", "int4": "uint4", "int8": "uint8"}


def as_words(codes: Array) -> Array:
    """Return packed codes as 32-bit words."""
    if codes.dtype == "I32":
        return codes
    return Computed("I32", (codes.shape[0], codes.shape[1] // 4), bytes_to_words, codes, rowwise=True)


def as_bytes(codes: Array) -> Array:
    """Return packed codes as bytes."""
    if codes.dtype == "U8":
        return codes
    return Computed("U8", (codes.shape[0], codes.shape[1] * 4), words_to_bytes, codes, rowwise=True)


def _format(config: Document) -> Format:
    dtype = config.get("dtype")
    size = whole_number(config.get("group_size"))
    if dtype not in _DTYPES.values() or not size or size < 0 or config.get("dynamic") or config.get("has_zero_point"):
        raise unsupported(CONFIG, "Only the forms of the humming method that ckptfix writes are read.")
    return ScaledFp4(size) if dtype == _DTYPES["fp4"] else Integer(4 if dtype == "uint4" else 8, size)


def _read(reader: Reader, prefix: str, rows: int, columns: int, transposed: bool) -> Matrix:
    scheme = _format(reader.quantization_config)

    def take(suffix: str, per_item: int, dtype: str) -> Array:
        length = reader.packed_length(prefix + suffix, columns, per_item)
        if transposed:
            return reader.take(prefix + suffix, (length, rows), (dtype,)).T
        return reader.take(prefix + suffix, (rows, length), (dtype,))

    words = take("weight", 4 if scheme.name == "int8" else 8, "I32")
    codes = words if isinstance(scheme, Integer) else as_bytes(words)
    return Matrix(scheme, codes, take("weight_scale", scheme.group_size, "BF16"))


def _read_matrix(reader: Reader, slot: Slot) -> Matrix:
    if reader.peek(f"{slot.name}.weight").dtype != "I32":
        return dense.read_matrix(reader, slot)
    rows, columns = slot.shape
    return replace(_read(reader, f"{slot.name}.", rows, columns, transposed=False), bias=reader.bias(slot))


def _read_projection(reader: Reader, projection: Projection) -> Experts:
    matrices = []
    for expert in range(projection.count):
        prefix = projection.vllm_prefix(expert)
        matrix = _read(reader, prefix, projection.rows, projection.columns, transposed=True)
        matrices.append(replace(matrix, bias=reader.take(f"{prefix}bias", (projection.rows,))))
    return Experts(matrices)


def _read_experts(reader: Reader, expert_group: ExpertGroup) -> dict[str, Matrix] | None:
    return read_fused(reader, expert_group, _read_projection) if reader.architecture.family.stacks_experts else None


def _engine_name(slot: Slot) -> str:
    """`ignore` is matched against parts of vLLM's own module names."""
    name = slot.module.replace(".self_attn.", ".attn.")
    return name.rpartition(".")[0] + ".qkv_proj" if slot.role in QKV_ROLES else name


def _declarations(checkpoint: Checkpoint) -> list[Declaration]:
    config = section(checkpoint.config, "quantization_config")
    scheme = _format(config)
    ignored = texts(config.get("ignore"))

    def label(slot: Slot) -> Label | None:
        if slot.kind == "embedding":
            return None
        is_ignored = any(entry in _engine_name(slot) for entry in ignored)
        return Label("dense") if is_ignored else Label(scheme.name, scheme.group_size)

    wrong = () if config.get("scale_dtype") == "bfloat16" else ("scale_dtype",)
    return [Declaration(CONFIG, label, "ignore", wrong_keys=wrong)]


def _write_matrix(name: str, matrix: Matrix) -> dict[str, Array]:
    return prefixed(f"{name}.", weight=as_words(matrix.codes), weight_scale=matrix.scales, bias=matrix.bias)


def _write_experts(model: Model, expert_group: ExpertGroup) -> dict[str, Array]:
    tensors: dict[str, Array] = {}
    for projection, experts in fused_experts(model, expert_group):
        for index, expert in enumerate(experts):
            words = as_words(expert.codes).T
            scales = expert.scales.T if expert.scales else None
            tensors |= prefixed(projection.vllm_prefix(index), weight=words, weight_scale=scales, bias=expert.bias)
    return tensors


def write(model: Model) -> Checkpoint:
    """Plan a checkpoint in which every quantized matrix has the experts' format."""
    scheme = model.served_experts()[0].format
    unquantized = [slot for slot in model.slots("attention") if model.matrices[slot.name].is_dense]
    config = {
        "quant_method": METHOD,
        "dtype": _DTYPES[scheme.name],
        "group_size": scheme.group_size,
        "scale_dtype": "bfloat16",
        "ignore": ["lm_head", "router", *dict.fromkeys(_engine_name(slot) for slot in unquantized)],
    }
    return assemble(model, config, _write_matrix, _write_experts)


DIALECT = Dialect(METHOD, _read_matrix, _read_experts, _declarations)
