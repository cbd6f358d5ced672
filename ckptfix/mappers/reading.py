"""Read any checkpoint into the model view, accounting for every tensor."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ckptfix.findings import Finding, Refusal, finding, fold
from ckptfix.formats.schemes import NOISE, ceil_div
from ckptfix.mappers import gptq, names
from ckptfix.mappers.detection import detect, quantization_config
from ckptfix.mappers.dialect import Declaration, Dialect
from ckptfix.mappers.kv_scales import declared_kv_cache, read_kv_scales
from ckptfix.mappers.plugin import stored_order
from ckptfix.mappers.reader import Reader
from ckptfix.models import family_of
from ckptfix.models.architecture import Architecture, MtpLayout
from ckptfix.models.matrix import GateUp, Matrix, can_fuse, fuse, split
from ckptfix.models.model import PLUGIN_DIALECTS, RECORD, Model
from ckptfix.models.slots import ExpertGroup
from ckptfix.storage.arrays import Array
from ckptfix.storage.checkpoint import CONFIG, ORDER_FILE, Checkpoint
from ckptfix.storage.documents import Document, section, texts

_MTP_LAYER = re.compile(r"mtp\.layers\.(\d{1,4})\.")
_TIED = "tie_word_embeddings"
_SPLIT_READINGS = {
    "gate-first": "gate_proj and up_proj are read as the true gate and up, as OneComp and auto-round write them.",
    "interleaved": "gate_proj and up_proj are read as the halves of one interleaved matrix, as GPTQModel writes them.",
    "up-first": "gate_proj is read as up, and up_proj as gate.",
}


@dataclass(frozen=True)
class Reading:
    """A checkpoint, the model read from it, and what its configs claim."""

    checkpoint: Checkpoint
    model: Model
    """As stored: any padding and reordering are still in it."""
    declarations: list[Declaration]
    findings: tuple[Finding, ...]
    gate_up: GateUp
    """The order in which the gate and up rows were taken to be stored."""
    overrules_engine: bool
    """The user gave that order, and an engine would take another."""


def _with_true_mtp_count(
    config: Document, mtp: MtpLayout, tensors: dict[str, Array], findings: list[Finding]
) -> Document:
    layers = {int(match[1]) for name in tensors if (match := _MTP_LAYER.match(name))}
    stored = ceil_div(max(layers) + 1, mtp.layers_in_a_step(config)) if layers else 0
    declared = config.get(mtp.count_key) or 0
    if stored == declared:
        return config
    detail = f"{mtp.count_key} is {str(declared)[:20]}, and the tensors hold {stored}."
    findings.append(finding("mtp-count-mismatch", (CONFIG, mtp.count_key), detail))
    return {**config, mtp.count_key: stored}


def _untied(architecture: Architecture, tensors: dict[str, Array], findings: list[Finding]) -> Architecture:
    """With the embeddings standing in for an absent output head."""
    if not architecture.flag(_TIED, False):
        return architecture
    findings.append(finding("embeddings-tied", (CONFIG, _TIED, "lm_head.weight")))
    if architecture.embedding in tensors and not any(name.startswith("lm_head.") for name in tensors):
        tensors["lm_head.weight"] = tensors[architecture.embedding]
    return replace(architecture, config={**architecture.config, _TIED: False})


def _reinterpret(gate: Matrix, up: Matrix, order: GateUp, has_data: bool) -> tuple[Matrix, Matrix]:
    """Take the stored gate_proj and up_proj as one matrix, end to end, whose rows are in this order."""
    if order != "interleaved":
        return (gate, up) if order == "gate-first" else (up, gate)
    alike = can_fuse(gate, up) if has_data else gate.format == up.format
    if not alike or gate.global_scale is not None:  # Rows of two formats cannot share a packed matrix.
        gate, up = (
            replace(half.reformatted(Matrix.dense(half.decoded()).format, half.decoded()), decoded_from=half.format)
            for half in (gate, up)
        )
    return split(fuse(gate, up, "gate-first"), order)


class _Walk:
    """Reads every slot, and goes on past a failure so that all of them are reported together."""

    def __init__(self, reader: Reader, dialect: Dialect) -> None:
        self.reader, self.dialect = reader, dialect
        self.matrices: dict[str, Matrix] = {}
        self.failures: list[Finding] = []
        was_stacked = reader.architecture.family.stacks_experts
        halves = was_stacked and dialect is gptq.DIALECT and gptq.stores_halves(reader.quantization_config)
        self.split_order: GateUp = reader.gate_up or ("interleaved" if halves else "gate-first")
        self.met_split_experts = False

    @contextmanager
    def recording_failure(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            self.failures += refusal.findings

    def read_matrices(self, chosen: list[str]) -> None:
        for name in chosen:
            try:
                self.matrices[name] = self.dialect.read_matrix(self.reader, self.reader.architecture.matrices[name])
            except Refusal as refusal:
                self.failures += refusal.findings

    def read_experts(self, expert_group: ExpertGroup) -> None:
        if (fused := self.dialect.read_experts(self.reader, expert_group)) is not None:
            self.matrices |= fused
            return
        self.read_matrices(expert_group.matrices())
        if "gate_proj" in expert_group.roles and not self.failures:
            self.met_split_experts = True
            for gate, up in zip(expert_group.matrices("gate_proj"), expert_group.matrices("up_proj"), strict=True):
                pair = _reinterpret(self.matrices[gate], self.matrices[up], self.split_order, self.reader.has_data)
                self.matrices[gate], self.matrices[up] = pair

    def read_all(self) -> dict[str, Array]:
        architecture, tensors = self.reader.architecture, {}
        self.read_matrices([name for name, slot in architecture.matrices.items() if slot.expert is None])
        for expert_group in architecture.expert_groups:
            with self.recording_failure():
                self.read_experts(expert_group)
        for name, slot in architecture.tensors.items():
            with self.recording_failure():
                tensors[name] = self.reader.take(name, slot.shape)
        return tensors


def _orders(checkpoint: Checkpoint, architecture: Architecture) -> dict[str, Array]:
    if not section(architecture.config, RECORD).get("reordered"):
        return {}
    if not checkpoint.orders:
        raise Refusal(finding("shard-missing", ORDER_FILE, "The file that says how to undo act-order is absent."))
    return checkpoint.orders


def _with_earlier_formats(matrices: dict[str, Matrix], architecture: Architecture) -> dict[str, Matrix]:
    recorded = section(architecture.config, RECORD, "quantized_as")
    formats_by_kind = {
        kind: tuple(name for name in texts(formats)[:8] if name in NOISE) for kind, formats in recorded.items()
    }
    return {
        name: replace(matrices[name], earlier_formats=formats_by_kind[slot.kind])
        if slot.kind in formats_by_kind
        else matrices[name]
        for name, slot in architecture.matrices.items()
        if name in matrices
    }


def read_model(checkpoint: Checkpoint, gate_up: GateUp | None = None) -> Reading:
    """Read a checkpoint into the model view. Raises Refusal, with all that was found, where a tensor cannot be read."""
    family, settings = family_of(checkpoint.config), quantization_config(checkpoint)
    dialect, findings = detect(checkpoint, settings), list(checkpoint.findings)
    engine_names = dialect.name in (*PLUGIN_DIALECTS, "compressed-tensors", "humming")
    tensors, misnamed = names.tidy_names(checkpoint.tensors, family, engine_names)
    config = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
    if family.mtp:
        config = _with_true_mtp_count(config, family.mtp, tensors, findings)
    architecture = _untied(family.architecture(config), tensors, findings)
    reader = Reader(architecture, tensors, settings, checkpoint.has_data, gate_up, findings + misnamed)
    walk = _Walk(reader, dialect)
    others = walk.read_all()
    with walk.recording_failure():
        kv_scales, orders = read_kv_scales(reader), _orders(checkpoint, architecture)
    unclaimed = list(names.explain_unclaimed(reader.unclaimed, architecture))
    if walk.failures:  # What a failed matrix left unclaimed is no news, but a wrong count explains the failure.
        raise Refusal(*(item for item in unclaimed if item.code == "count-mismatch"), *walk.failures, *reader.findings)
    fused_order = stored_order(settings) if dialect.name in PLUGIN_DIALECTS else "interleaved"
    order = walk.split_order if walk.met_split_experts else gate_up or fused_order
    overrules_engine = architecture.family.stacks_experts and not walk.met_split_experts and order != fused_order
    if walk.met_split_experts and (dialect is gptq.DIALECT or gate_up):
        reader.findings.append(finding("gate-up-reading", "meta.quantizer", _SPLIT_READINGS[order]))
    matrices = _with_earlier_formats(walk.matrices, architecture)
    declarations, findings = dialect.declarations(checkpoint), reader.findings + unclaimed
    model = Model(
        architecture,
        matrices,
        others,
        kv_scales,
        orders,
        dialect=dialect.name,
        quantization_config=settings,
        has_data=checkpoint.has_data,
        kv_cache=declared_kv_cache(declarations, has_scales=bool(kv_scales)),
    )
    return Reading(checkpoint, model, declarations, fold(findings), order, overrules_engine)
