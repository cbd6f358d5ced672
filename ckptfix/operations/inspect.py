"""`ckptfix.inspect`: what a checkpoint holds, from its headers alone."""

import math
from dataclasses import replace

from ckptfix.context import working
from ckptfix.engines.prediction import working_tp_degrees
from ckptfix.engines.resolution import resolve_deployment
from ckptfix.findings import Refusal, errors
from ckptfix.formats.schemes import Fp8
from ckptfix.mappers.dialects.modelopt import SIDE_FILE
from ckptfix.mappers.reading import Reading
from ckptfix.models.model import Matrix, Model
from ckptfix.operations.loading import load
from ckptfix.options import InspectOptions
from ckptfix.remedies import Invocation
from ckptfix.reports import InspectReport, ModuleSummary
from ckptfix.storage.arrays import Array, Stored
from ckptfix.storage.checkpoint import MANIFEST
from ckptfix.storage.documents import section, texts
from ckptfix.storage.locating import locate, notes_on
from ckptfix.transforms.padding import unpadded


def _producer(reading: Reading) -> str | None:
    settings, source = reading.model.quantization_config, reading.checkpoint.source
    named = section(settings, "producer") or section(reading.checkpoint.documents, SIDE_FILE, "producer")
    method = settings.get("quant_method")
    clues = (
        ("ckptfix", method == "ckptfix" or (source is not None and MANIFEST in source.sizes)),
        (f"{named.get('name')} {named.get('version')}", bool(named)),
        (" ".join(texts(section(settings, "meta").get("quantizer"))).replace(":", " "), "meta" in settings),
        (f"auto-round {settings.get('autoround_version')}", "autoround_version" in settings),
        ("OneComp", method == "mixed_gptq"),
        (f"compressed-tensors {settings.get('version', '')}".strip(), method == "compressed-tensors"),
    )
    return next((name[:80] for name, fits in clues if fits and name), None)


def _stored_tensors(array: Array | None) -> set[str]:
    if array is None or isinstance(array, Stored):
        return {array.name} if array else set()
    return {name for part in array.inputs for name in _stored_tensors(part)}


def _format_of(matrix: Matrix) -> str:
    words = [matrix.stored_format.describe()]
    if matrix.activations and (matrix.stored_format != Fp8() or not matrix.input_scale):
        words.append(f"W{matrix.stored_format.name[-1]}A{matrix.activations[-1]}")
    if matrix.input_factors:
        words.append("smoothed")
    if matrix.group_of_column:
        words.append("act-order")
    return " ".join(words)


def _modules(reading: Reading) -> tuple[ModuleSummary, ...]:
    model, stored = reading.model, reading.checkpoint.tensors
    groups: dict[tuple[str, str], tuple[list[int], set[str]]] = {}

    def count(kind: str, scheme: str, parameters: int, *arrays: Array | None) -> None:
        sizes, names = groups.setdefault((kind, scheme), ([], set()))
        sizes.append(parameters)
        names.update(*map(_stored_tensors, arrays))

    for slot in model.slots():
        matrix = model.matrices[slot.name]
        arrays = (
            matrix.codes,
            matrix.scales,
            matrix.zeros,
            matrix.global_scale,
            matrix.input_scale,
            matrix.input_factors,
        )
        kind = "mtp" if slot.is_mtp else slot.kind
        count(kind, _format_of(matrix), math.prod(matrix.shape), *arrays, matrix.group_of_column, matrix.bias)
    for name, array in model.tensors.items():
        count(model.architecture.tensors[name].kind, array.dtype.lower(), math.prod(array.shape), array)
    summaries = (
        ModuleSummary(kind, scheme, len(sizes), sum(sizes), sum(stored[name].nbytes for name in names))
        for (kind, scheme), (sizes, names) in groups.items()
    )
    return tuple(sorted(summaries, key=lambda summary: -summary.bytes))


def _layer_count(model: Model) -> int:
    slots = [slot for slot in model.slots() if slot.layer and not slot.is_mtp and slot.kind != "tower"]
    return len({slot.layer for slot in slots})


def _describe(name: str, reading: Reading) -> InspectReport:
    model = reading.model
    architecture = reading.model.architecture
    modules = _modules(reading)
    deployment = replace(resolve_deployment({}), dp=1, moe_backend=None, no_plugin=False)
    return InspectReport(
        ok=not errors(reading.findings),
        findings=reading.findings,
        not_checked=("whether it serves: run ckptfix verify",),
        checkpoint=name,
        family=architecture.family.name,
        dialect=model.dialect,
        producer=_producer(reading),
        layers=_layer_count(model),
        experts=max((expert_group.count for expert_group in architecture.expert_groups), default=0),
        sizes=architecture.sizes_by_key,
        layer_sizes={
            architecture.family.size_keys[axis]: tuple(lengths)
            for axis, lengths in architecture.lengths().items()
            if len(lengths) > 1
        },
        wrapper=architecture.wrapper.model_class[:80] if architecture.wrapper else None,
        inferred=architecture.family.is_inferred,
        original_sizes=unpadded(model).architecture.sizes_by_key,
        gate_up=reading.gate_up if architecture.family.is_gated and architecture.expert_groups else None,
        kv_scales=bool(model.kv_scales),
        kv_cache=model.kv_cache,
        tensors=len(reading.checkpoint.tensors),
        parameters=sum(module.parameters for module in modules),
        bytes=sum(array.nbytes for array in reading.checkpoint.tensors.values()),
        modules=modules,
        tp=tuple(working_tp_degrees(model, replace(deployment, ep=False))),
        tp_with_ep=tuple(working_tp_degrees(model, replace(deployment, ep=True))),
    )


def run_inspect(options: InspectOptions) -> InspectReport:
    """Describe the checkpoint `ckpt`. A Hub checkpoint is not downloaded.

    An unreadable checkpoint is a report whose `ok` is false. Wrong usage and a failing environment raise CkptfixError.
    """
    with working(options.ckpt):
        source = locate(options.ckpt)
        try:
            report = _describe(source.name, load(source, options.source_gate_up, headers_only=True))
        except Refusal as refusal:
            report = InspectReport(ok=False, findings=refusal.findings, checkpoint=source.name)
    invocation = Invocation(source=source.name, options=options.given("source_gate_up"))
    return report.extended(notes_on(source)).for_invocation(invocation)
