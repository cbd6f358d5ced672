"""From a source to the files that `convert` will write: read, check, repair, choose a target, and lay it out."""

from dataclasses import dataclass, replace

from ckptfix.context import Context
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.registry import engine_for
from ckptfix.findings import Finding, Refusal, errors, finding
from ckptfix.mappers.reading import Reading, read_model
from ckptfix.models.architecture import Family
from ckptfix.models.model import PLUGIN_DIALECTS, Model
from ckptfix.operations.loading import load, load_reference
from ckptfix.reports import Step
from ckptfix.storage.arrays import Array, Stored
from ckptfix.storage.checkpoint import CONFIG, GENERATION_CONFIG, INDEX, MANIFEST, ORDER_FILE, QUANTIZATION_FILES
from ckptfix.storage.documents import Document
from ckptfix.storage.manifest import read_manifest
from ckptfix.storage.plan import PlannedFile, plan_checkpoint, plan_copy
from ckptfix.storage.sources import TEMPLATE_FOLDER, Folder, Source
from ckptfix.targets.auto import Candidate, choose
from ckptfix.targets.conversion import Conversion
from ckptfix.targets.options import Options
from ckptfix.targets.repair import repair_source
from ckptfix.transforms.restore import restored
from ckptfix.validators import side_files
from ckptfix.validators.checks import FileChecks, check_against_kernel, check_files
from ckptfix.validators.hashes import check_hashes
from ckptfix.validators.reference import check_settings
from ckptfix.validators.reference_shapes import check_architecture
from ckptfix.validators.rereadings import order_that_fits

_REWRITTEN = (CONFIG, INDEX, MANIFEST, ORDER_FILE, *QUANTIZATION_FILES)


@dataclass(frozen=True)
class ConversionPlan:
    """The files that `convert` will write, and what to check them against."""

    candidate: Candidate
    files: list[PlannedFile]
    baseline: Model
    """The repaired source, against which a lossy step's error is measured."""
    reference: Model | None
    findings: list[Finding]
    changed: bool
    serve_flags: list[str] | None
    """None where the output is not for the engine, or the engine was not judged."""


def _with_order_from_reference(reading: Reading, reference: Model | None, options: Options) -> Reading:
    """Only a note in the config tells GPTQ's two readings of gate and up apart, so a reference overrules it."""
    is_doubtful = reading.model.dialect == "gptq" and reading.model.architecture.family.stacks_experts
    if reference is None or options.source_gate_up or not is_doubtful:
        return reading
    order = order_that_fits(reading, reference)
    return reading if order in (None, reading.gate_up) else read_model(reading.checkpoint, order)


def _generation_config(
    conversion: Conversion, documents: dict[str, Document], reference: Source | None
) -> Document | None:
    """The file with its missing stop tokens added, or None where it can be copied."""
    # A source with no such file gets the reference's whole.
    donor = reference if GENERATION_CONFIG in documents else None
    if not (missing := side_files.missing_stop_tokens(documents, conversion.family, donor)):
        return None
    if donor and any(side_files.check_stop_tokens_against(documents, conversion.family, donor)):
        conversion.steps.append(Step("stop-token-missing", "Took stop tokens from the reference"))
    return {**documents.get(GENERATION_CONFIG, {}), "eos_token_id": [*side_files.stop_tokens(documents), *missing]}


def _folder_above(family: Family, source: Source) -> Source | None:
    """A model in its makers' own layout is a subfolder of the published one, which has the tokenizer."""
    is_subfolder = family.native and isinstance(source, Folder) and source.root.absolute().name == family.native.folder
    return Folder(source.root.absolute().parent) if is_subfolder and isinstance(source, Folder) else None


def _gather_side_files(conversion: Conversion, source: Source, reference: Source | None) -> dict[str, Source]:
    def is_side_file(file: str) -> bool:
        return file not in _REWRITTEN and not file.endswith((".safetensors", ".safetensors.index.json"))

    files = {file: owner for file, owner in side_files.usable_files(source).items() if is_side_file(file)}
    wanted = (
        *side_files.TOKENIZER_FILES,
        *side_files.code_files(conversion.source.checkpoint.config),
        GENERATION_CONFIG,
    )
    donor = reference or _folder_above(conversion.family, source)
    offered = side_files.usable_files(donor) if donor else {}
    # Custom code may import its neighbours.
    needs_code = any(file not in files for file in side_files.code_files(conversion.source.checkpoint.config))
    taken = {
        file: owner
        for file, owner in offered.items()
        if file not in files
        and (file in wanted or file.startswith(f"{TEMPLATE_FOLDER}/") or (needs_code and file.endswith(".py")))
    }
    if taken:
        conversion.steps.append(
            Step("side-files", f"Took {', '.join(taken)} from the {'reference' if reference else 'folder above'}")
        )
    files |= taken
    conversion.notes += side_files.check_side_files(conversion.source.checkpoint.config, files, source)
    return files


def _is_a_copy(reading: Reading, candidate: Candidate) -> bool:
    before, after = reading.checkpoint.tensors, candidate.checkpoint.tensors

    def is_copied(name: str) -> bool:
        old, new = before[name], after[name]
        if isinstance(old, Stored) and isinstance(new, Stored):
            return (old.shard, old.offset, old.nbytes, old.dtype) == (new.shard, new.offset, new.nbytes, new.dtype)
        return name.endswith(".weight_shape") and old.shape == new.shape

    return before.keys() == after.keys() and all(map(is_copied, after))


def _labels(reading: Reading) -> dict[str, object]:
    """What the configs claim: of the whole model, and of each quantized module."""
    model, settings = reading.model, reading.model.quantization_config
    firsts = [model.architecture.matrices[names[0]] for names in model.modules().values()]
    quantized = [slot for slot in firsts if not model.matrices[slot.name].is_dense]
    labels: dict[str, object] = {slot.module: {item.label(slot) for item in reading.declarations} for slot in quantized}
    return labels | {"kv_cache": model.kv_cache, "quant_algo": settings.get("quant_algo")}


def _has_other_labels(source: Reading, output: Reading) -> bool:
    before, after = _labels(source), _labels(output)
    if before["quant_algo"] is None:  # It was in hf_quant_config.json alone.
        after["quant_algo"] = None
    return before != after


def _has_changed(reading: Reading, checks: FileChecks, candidate: Candidate, deployment: Deployment) -> bool:
    if errors(checks.findings) or errors(engine_for(deployment).judge(reading.model, deployment).findings):
        return True
    if candidate.conversion.options.undo or _has_other_labels(reading, candidate.reading):
        return True
    if any(step.name in ("dtype", "dtype-float16", "labels") for step in candidate.conversion.steps):
        return True
    same_layout = reading.model.dialect == candidate.stored.dialect
    # An output converted again is unpadded and padded on the way, and comes out as it went in.
    return not (same_layout and (_is_a_copy(reading, candidate) or _has_same_form(reading, candidate)))


def _has_same_form(reading: Reading, candidate: Candidate) -> bool:
    def form(tensors: dict[str, Array]) -> dict[str, tuple[str, tuple[int, ...]]]:
        return {name: (array.dtype, array.shape) for name, array in tensors.items()}

    same_config = reading.checkpoint.config == candidate.checkpoint.config
    return (
        same_config
        and not candidate.conversion.options.source_gate_up
        and form(reading.checkpoint.tensors) == form(candidate.checkpoint.tensors)
    )


def _read_source(source: Source, reference: Model | None, options: Options, context: Context) -> Reading:
    headers_only = not isinstance(source, Folder)
    reading = _with_order_from_reference(
        load(source, options.source_gate_up, headers_only=headers_only), reference, options
    )
    manifest = read_manifest(source)
    if manifest and (damage := errors(check_hashes(source, manifest, headers_only, context.team, context.progress))):
        raise Refusal(*damage)
    return reading


def _require_same_model(conversion: Conversion, reference: Model) -> None:
    """Refuse another model before the writing, which may take an hour. The weights are compared after it."""
    mismatch = check_architecture(conversion.model, reference)
    if differences := conversion.blocking([mismatch] if mismatch else check_settings(conversion.model, reference)):
        raise Refusal(*differences)


def _plan_files(reading: Reading, candidate: Candidate, source: Source, reference: Source | None) -> list[PlannedFile]:
    documents, copied = candidate.checkpoint.documents, _gather_side_files(candidate.conversion, source, reference)
    if generation := _generation_config(candidate.conversion, reading.checkpoint.documents, reference):
        documents[GENERATION_CONFIG] = generation
    files = plan_checkpoint(candidate.checkpoint, candidate.conversion.options.max_shard_size)
    return files + [plan_copy(owner, file) for file, owner in sorted(copied.items()) if file not in documents]


def _output_findings(candidate: Candidate, context: Context) -> list[Finding]:
    conversion, verdict, dialect = candidate.conversion, candidate.verdict, candidate.stored.dialect
    findings = [*conversion.notes, *verdict.findings]
    findings += check_against_kernel(replace(conversion.model, dialect=dialect), verdict, context)
    if dialect in PLUGIN_DIALECTS:
        findings.append(finding("plugin-needed", "quant_method"))
    return findings


def _serve_flags(candidate: Candidate, asked: Deployment) -> list[str] | None:
    conversion = candidate.conversion
    if not candidate.verdict.is_supported or conversion.deployment.has_engine != asked.has_engine:
        return None
    return conversion.engine.serve_flags(candidate.stored, conversion.deployment)


def plan_conversion(
    source: Source, reference_source: Source | None, options: Options, deployment: Deployment, context: Context
) -> ConversionPlan:
    """Plan the output. Of a checkpoint that is still on the Hub, only the headers are read. Raises Refusal."""
    reference = None
    if reference_source:
        reference = load_reference(reference_source, headers_only=not isinstance(reference_source, Folder))
    reading = _read_source(source, reference, options, context)
    checks, base = check_files(reading, context), Conversion(reading, reading.model, options, deployment, context)
    base.apply(restored(reading.model), "restore", "Undid the padding or reordering of an earlier conversion")
    if reference:
        _require_same_model(base, reference)
    repair_source(base, checks, reference if reference and reference.has_data else None)
    candidate = choose(base)
    files = _plan_files(reading, candidate, source, reference_source)
    return ConversionPlan(
        candidate=candidate,
        files=files,
        baseline=base.model,
        reference=reference,
        findings=_output_findings(candidate, context),
        changed=_has_changed(reading, checks, candidate, deployment),
        serve_flags=_serve_flags(candidate, deployment),
    )
