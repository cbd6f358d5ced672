"""Read any checkpoint into the model view, accounting for every tensor."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ckptfix.findings import Finding, Refusal, finding, fold
from ckptfix.formats.schemes import NOISE, ceil_div
from ckptfix.mappers import names, reshaping
from ckptfix.mappers.detection import detect, quantization_config
from ckptfix.mappers.dialects import gptq
from ckptfix.mappers.dialects.plugin import stored_order
from ckptfix.mappers.inferring import infer_architecture
from ckptfix.mappers.labels import Declaration, Label
from ckptfix.mappers.names import Contents, contents_of
from ckptfix.mappers.outlining import outline_of, stored_codes
from ckptfix.mappers.reader import Dialect, Reader
from ckptfix.mappers.side_scales import declare_activations, declared_kv_cache, read_kv_scales
from ckptfix.mappers.stacks import unstack_linears
from ckptfix.mappers.walk import Walk
from ckptfix.models.architecture import TIED, Architecture, Family, MtpLayout, Slot
from ckptfix.models.inferred import Inference, add_towers
from ckptfix.models.model import PLUGIN_DIALECTS, RECORD, GateUp, Matrix, Model
from ckptfix.models.patterns import Pattern
from ckptfix.storage.arrays import Array
from ckptfix.storage.checkpoint import CONFIG, MANIFEST, ORDER_FILE, Checkpoint
from ckptfix.storage.documents import Document, section, texts

_MTP_LAYER = re.compile(r"mtp\.layers\.(\d{1,4})\.")
_UNLISTED = "?.?.?"
"""A name that gets what a config says of the modules that it does not list."""
_SPLIT_READINGS = {
    "gate-first": "gate_proj and up_proj are read as the true gate and up, as OneComp and auto-round write them.",
    "interleaved": "gate_proj and up_proj are read as the halves of one interleaved matrix, as GPTQModel writes them.",
    "up-first": "gate_proj is read as up, and up_proj as gate.",
}


@dataclass(frozen=True)
class Reading:
    """A checkpoint, the model read from it, and what its configs claim."""

    checkpoint: Checkpoint
    """As it is on disk."""
    model: Model
    """As stored: any padding and reordering are still in it."""
    dialect: Dialect
    tensors: Mapping[str, Array]
    """Those that belong to the model, under its names for them, each as the dialect should have stored it."""
    declarations: list[Declaration]
    findings: tuple[Finding, ...]
    gate_up: GateUp
    """The order in which the gate and up rows were taken to be stored."""
    overrules_engine: bool
    """The user gave that order, and an engine would take another."""

    @property
    def has_recorded_order(self) -> bool:
        """Whether ckptfix wrote the checkpoint, so that the order of gate and up is known and not assumed."""
        source = self.checkpoint.source
        return self.dialect.name in PLUGIN_DIALECTS or (source is not None and MANIFEST in source.sizes)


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
    if not architecture.flag(TIED, False):
        return architecture
    findings.append(finding("embeddings-tied", (CONFIG, TIED, "lm_head.weight")))
    if not any(name.startswith("lm_head.") for name in tensors):
        parts = {name: array for name, array in tensors.items() if name.startswith(f"{architecture.embedding}.")}
        tensors |= {name.replace(architecture.embedding, "lm_head"): array for name, array in parts.items()}
    return replace(architecture, config={**architecture.config, TIED: False})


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
    in_order = {name: matrices[name] for name in architecture.matrices if name in matrices}
    for name, matrix in in_order.items():
        if (kind := architecture.matrices[name].kind) in formats_by_kind:
            in_order[name] = replace(matrix, earlier_formats=formats_by_kind[kind])
    return in_order


def _as_engines_read(declaration: Declaration, architecture: Architecture) -> Declaration:
    """A config knows the modules by the checkpoint's names. Most routers are built dense, whatever it says."""

    def label(slot: Slot) -> Label | None:
        if slot.kind == "router" and not architecture.family.quantizes_router:
            return None
        if not (architecture.wrapper or architecture.spelling):
            return declaration.label(slot)
        layer = slot.layer and architecture.stored_name(slot.layer)
        first, *others = (
            declaration.label(slot._replace(name=name, layer=layer)) for name in architecture.listed_names(slot.name)
        )
        if others and first == declaration.label(slot._replace(name=_UNLISTED, layer=layer)):
            return others[0]
        return first

    return replace(declaration, label=label)


def _known_architecture(contents: Contents, family: Family, reader: Reader, dialect: Dialect) -> Architecture:
    config, tensors = contents.config, reader.unclaimed
    if family.mtp:
        config = _with_true_mtp_count(config, family.mtp, tensors, reader.findings)
    architecture = _untied(family.architecture(config), tensors, reader.findings)
    if family.wrapper and contents.towers:
        towers, misnamed = names.tidy_names(contents.towers, None)
        tensors |= towers
        inference = Inference({}, outline_of(towers, reader, dialect))
        add_towers(architecture, inference.outline, family.wrapper.projectors)
        reader.findings += [*misnamed, *Pattern(inference, stored_codes(towers)).findings()]
    return architecture


def _walk(contents: Contents, dialect: Dialect, gate_up: GateUp | None, renamed: Mapping[str, str]) -> Walk:
    """Read all that can be read, with these tensors under other names."""
    checkpoint = contents.checkpoint
    engine_names = not contents.family or dialect.name in (*PLUGIN_DIALECTS, "compressed-tensors", "humming")
    has_stacked_linears = contents.family and dialect.name == "compressed-tensors"
    tensors = unstack_linears(contents.tensors) if has_stacked_linears else contents.tensors
    tensors, misnamed = names.tidy_names(tensors, contents.family, engine_names)
    for old, new in renamed.items():
        misnamed.append(finding("tensor-misnamed", (tensors[old].origin, new)))
        tensors[new] = tensors.pop(old)
    reader = Reader(
        unclaimed=tensors,
        quantization_config=quantization_config(checkpoint),
        has_data=checkpoint.has_data,
        gate_up=gate_up,
        declarations=dialect.declarations(checkpoint),
        findings=[*checkpoint.findings, *contents.findings, *misnamed],
    )
    if contents.family:
        reader.architecture = _known_architecture(contents, contents.family, reader, dialect)
    else:
        reader.architecture = infer_architecture(contents, reader, dialect)
    reader.architecture.wrapper = contents.wrapper
    reader.declarations = [_as_engines_read(item, reader.architecture) for item in reader.declarations]
    reshaping.cut_rows_past_vocabulary(reader)
    if reader.architecture.family.stacks_experts:
        reshaping.turn_transposed_stacks(reader)
    walk = Walk(reader, dialect)
    walk.read_all()
    return walk


def _failure(walk: Walk, unknown: list[str]) -> Refusal:
    """What a failed matrix left unclaimed is no news. A wrong count, or names that nothing knows, may explain it."""
    reader, architecture = walk.reader, walk.reader.architecture
    explained = names.explain_unclaimed(reader.unclaimed, architecture)
    findings = [item for item in explained if item.code == "count-mismatch"]
    for item in walk.failures:
        is_missing = item.code == "tensor-missing"
        findings.append(replace(item, where=tuple(map(architecture.stored_name, item.where))) if is_missing else item)
    counted = {name for item in findings if item.code == "count-mismatch" for name in item.where}
    origins = [reader.unclaimed[name].origin for name in unknown]
    if unexplained := [name for name in origins if name not in counted]:
        detail = (
            "ckptfix does not know these names, and they may be the absent tensors in a layout that it does not read."
        )
        fix = "Export the model again in one of the layouts that ckptfix reads, or rename these tensors."
        findings.append(finding("tensor-unexpected", unexplained, detail, fix=fix))
    return Refusal(*findings, *reader.findings)


def _complete_walk(contents: Contents, dialect: Dialect, gate_up: GateUp | None) -> Walk:
    """Where tensors are absent, unknown ones stand in for them only if that gives every slot its exact shape."""
    walk = _walk(contents, dialect, gate_up, {})
    if not walk.failures:
        return walk
    lacks_tensors = any(item.code == "tensor-missing" for item in walk.failures)
    unknown = names.unknown_names(walk.reader.unclaimed, walk.reader.architecture) if lacks_tensors else []
    guesses = names.without_needless_suffixes([name for name in unknown if name in contents.tensors])
    if guesses and contents.tensors.keys().isdisjoint(guesses.values()):
        retry = _walk(contents, dialect, gate_up, guesses)
        if not retry.failures and not retry.reader.unclaimed:
            return retry
    raise _failure(walk, unknown)


def read_model(checkpoint: Checkpoint, gate_up: GateUp | None = None) -> Reading:
    """Read a checkpoint into the model view. Raises Refusal, with all that was found, where a tensor cannot be read."""
    contents = contents_of(checkpoint)
    settings = quantization_config(contents.checkpoint)
    dialect = detect(contents.checkpoint, settings)
    walk = _complete_walk(contents, dialect, gate_up)
    reader, architecture = walk.reader, walk.reader.architecture
    kv_scales = read_kv_scales(reader)
    orders = _orders(checkpoint, architecture)

    family = architecture.family
    fused_order = stored_order(settings) if dialect.name in PLUGIN_DIALECTS else "interleaved"
    if not family.stacks_experts:
        fused_order = "gate-first"
    order = walk.split_order if walk.met_split_experts else gate_up or fused_order
    overrules_engine = family.stacks_experts and not walk.met_split_experts and order != fused_order
    if walk.met_split_experts and ((dialect is gptq.DIALECT and family.stacks_experts) or gate_up):
        reader.findings.append(finding("gate-up-reading", "meta.quantizer", _SPLIT_READINGS[order]))

    declare_activations(reader, walk.matrices, dialect.name)
    matrices = _with_earlier_formats(walk.matrices, architecture)
    model = Model(
        architecture,
        matrices,
        walk.tensors,
        kv_scales,
        orders,
        dialect=dialect.name,
        quantization_config=settings,
        has_data=checkpoint.has_data,
        kv_cache=declared_kv_cache(reader.declarations, has_scales=bool(kv_scales)),
    )
    findings = fold([*reader.findings, *names.explain_unclaimed(reader.unclaimed, architecture)])
    # A second dictionary of the largest models' tensors is 15 MB.
    tensors = checkpoint.tensors if reader.claimed == checkpoint.tensors else reader.claimed
    return Reading(checkpoint, model, dialect, tensors, reader.declarations, findings, order, overrules_engine)
