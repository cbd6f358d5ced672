"""From a source to the files that `convert` will write: read, check, repair, choose a target, and lay it out."""

from dataclasses import dataclass, replace

from ckptfix.context import Context
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.fleet import Fleet
from ckptfix.findings import Finding, Refusal, errors, finding
from ckptfix.mappers.reading import Reading, read_model
from ckptfix.models.architecture import Family
from ckptfix.models.model import PLUGIN_DIALECTS, Model
from ckptfix.operations.loading import load, load_reference, with_weights
from ckptfix.operations.model_card import model_card
from ckptfix.operations.rehearsal import Rehearsal
from ckptfix.operations.served_tokenizer import check_served_tokenizer
from ckptfix.operations.stored_findings import guessed_repairs
from ckptfix.reports import Step
from ckptfix.storage.arrays import Stored
from ckptfix.storage.checkpoint import (
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    MANIFEST,
    MODEL_CARD,
    ORDER_FILE,
    QUANTIZATION_FILES,
)
from ckptfix.storage.documents import Document
from ckptfix.storage.manifest import Manifest, read_manifest
from ckptfix.storage.model_files import model_files
from ckptfix.storage.plan import PlannedFile, plan_checkpoint, plan_copy, unchanged_shards
from ckptfix.storage.readback import require_readable
from ckptfix.storage.sources import TEMPLATE_FOLDER, Folder, Source, portable_name
from ckptfix.targets.auto import choose, offer_smaller_targets
from ckptfix.targets.candidate import Candidate
from ckptfix.targets.conversion import Conversion
from ckptfix.targets.options import Options
from ckptfix.validators import side_files
from ckptfix.validators.checks import FileChecks, check_against_kernels, check_files
from ckptfix.validators.hashes import check_hashes, holds_weights, with_edited_settings
from ckptfix.validators.rereadings import as_compared, order_that_fits

_REWRITTEN = (CONFIG, INDEX, MANIFEST, MODEL_CARD, ORDER_FILE, *QUANTIZATION_FILES)


@dataclass(frozen=True)
class ConversionPlan:
    """The files that `convert` will write, and what to check them against."""

    candidate: Candidate
    files: list[PlannedFile]
    left_out: list[str]
    """The source's files that are not the model's. The manifest does not name them, as it may be published."""
    baseline: Model
    """The repaired source, against which a lossy step's error is measured."""
    reference: Model | None
    findings: list[Finding]
    """All but the engine's, which are the candidate's fleet's."""
    changed: bool
    guessed_repairs: list[Finding]
    not_checked: list[str]
    is_readable: bool
    """Whether every byte of the files can be had: not in a dry run that takes some of them from the Hub."""


def _with_order_from_reference(reading: Reading, reference: Model | None, options: Options) -> Reading:
    """Only a note in the config tells GPTQ's two readings of gate and up apart, so a reference overrules it."""
    is_doubtful = reading.model.dialect == "gptq" and reading.model.architecture.family.stacks_experts
    if reference is None or options.source_gate_up or reading.has_recorded_order or not is_doubtful:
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


def _copyable_files(source: Source, own: set[str]) -> dict[str, Source]:
    return {file: owner for file, owner in side_files.usable_files(source).items() if file in own}


def _gather_side_files(
    conversion: Conversion, source: Source, own: set[str], reference: Source | None
) -> dict[str, Source]:
    def is_side_file(file: str) -> bool:
        return file not in _REWRITTEN and not file.endswith((".safetensors", ".safetensors.index.json"))

    files = {file: owner for file, owner in _copyable_files(source, own).items() if is_side_file(file)}
    wanted = (
        *side_files.TOKENIZER_FILES,
        *side_files.code_files(conversion.source.checkpoint.config),
        GENERATION_CONFIG,
    )
    donor = reference or _folder_above(conversion.family, source)
    offered = _copyable_files(donor, model_files(donor)) if donor else {}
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
    owner = next((files[name] for name in side_files.TOKENIZER_FILES if name in files), source)
    faults = check_served_tokenizer(conversion.source, owner, conversion.deployment, quick=False)
    if conversion.blocking(faults):
        raise Refusal(*faults)
    conversion.notes += faults
    conversion.notes += side_files.check_side_files(conversion.source.checkpoint.config, files, source, reference)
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
    if errors(checks.findings) or errors(Fleet.judge(reading.model, deployment).verdict.findings):
        return True
    if candidate.conversion.options.undo or _has_other_labels(reading, candidate.reading):
        return True
    if any(step.name in ("dtype", "dtype-float16", "labels", "settings") for step in candidate.conversion.steps):
        return True
    same_layout = reading.model.dialect == candidate.stored.dialect
    # An output converted again is unpadded and padded on the way, and comes out as it went in.
    return not (same_layout and (_is_a_copy(reading, candidate) or _has_same_form(reading, candidate)))


def _has_same_form(reading: Reading, candidate: Candidate) -> bool:
    before, after = reading.checkpoint.tensors, candidate.checkpoint.tensors
    return (
        reading.checkpoint.config == candidate.checkpoint.config
        and not candidate.conversion.options.source_gate_up
        and before.keys() == after.keys()
        and all((old.dtype, old.shape) == (after[name].dtype, after[name].shape) for name, old in before.items())
    )


def _require_intact(
    source: Source, manifest: Manifest, model: Model, options: Options, context: Context, scan: bool
) -> None:
    """Refuse an earlier output that is damaged, as the new manifest would vouch for the damage."""
    findings = check_hashes(source, manifest, not scan, context.team, context.progress)
    edits = [item for item in with_edited_settings(findings, model, manifest) if item not in findings]
    if damage := errors([*findings, *(item for item in edits if not item.named_in(options.ignore or ()))]):
        raise Refusal(*damage)


def _original_card(source: Source, own: set[str], edited_card: bytes | None) -> bytes:
    if edited_card is not None:
        return edited_card
    is_usable = MODEL_CARD in _copyable_files(source, own)
    return source.read(MODEL_CARD, 0, source.sizes[MODEL_CARD]) if is_usable else b""


def _plan_files(candidate: Candidate, source: Source, own: set[str], reference: Source | None) -> list[PlannedFile]:
    conversion, checkpoint = candidate.conversion, candidate.checkpoint
    documents, copied = checkpoint.documents, _gather_side_files(conversion, source, own, reference)
    originals = dict(conversion.source.checkpoint.documents)
    if GENERATION_CONFIG not in own:
        originals.pop(GENERATION_CONFIG, None)
    if generation := _generation_config(conversion, originals, reference):
        documents[GENERATION_CONFIG] = generation
    link = bool(conversion.options.link)
    linked = unchanged_shards(conversion.source.checkpoint, checkpoint) if link else None
    files = plan_checkpoint(checkpoint, conversion.options.max_shard_size, linked)
    return files + [plan_copy(owner, file, link) for file, owner in sorted(copied.items()) if file not in documents]


def _with_sources(file: PlannedFile, source: Source) -> PlannedFile:
    """Note what the file is made from, where it is no mere copy."""
    if file.sources:
        return file
    if holds_weights(file.name):
        names = list(filter(holds_weights, source.sizes))
    else:
        names = [file.name if file.name in source.sizes else CONFIG]
    return replace(file, sources=tuple(filter(None, map(source.path, names))))


def _output_findings(candidate: Candidate, context: Context, scan: bool) -> list[Finding]:
    conversion, dialect = candidate.conversion, candidate.stored.dialect
    model = replace(conversion.model, dialect=dialect)
    findings = [*conversion.notes, *check_against_kernels(model, candidate.fleet, context, scan)]
    if dialect in PLUGIN_DIALECTS:
        findings.append(finding("plugin-needed", "quant_method"))
    return findings


def plan_conversion(
    source: Source,
    reference_source: Source | None,
    options: Options,
    deployment: Deployment,
    context: Context,
    edited_card: bytes | None = None,
    scan: bool = True,
) -> ConversionPlan:
    """Plan the output. Raises Refusal.

    Of a checkpoint that is still on the Hub, only the headers are read. Without `scan`, only such values are read as
    the plan depends on.
    """
    reference = None
    if weights := with_weights(reference_source):
        reference = load_reference(weights, headers_only=not isinstance(weights, Folder))
    is_local = isinstance(source, Folder)
    reading = load(source, options.source_gate_up, headers_only=not is_local)
    reading, scan = _with_order_from_reference(reading, reference, options), scan and is_local
    if manifest := read_manifest(source):
        _require_intact(source, manifest, reading.model, options, context, scan)
    checks = check_files(reading, context, scan=scan)
    rehearsal = Rehearsal(
        reading=reading, checks=checks, reference=reference, options=options, deployment=deployment, context=context
    )
    try:
        base = rehearsal.repaired()
        candidate = choose(base)
    except Refusal as refusal:
        raise Refusal(*rehearsal.with_working_commands(refusal.findings)) from None
    offer_smaller_targets(base, candidate)
    own = model_files(source)
    files = _plan_files(candidate, source, own, reference_source)
    card = model_card(candidate, portable_name(source), _original_card(source, own, edited_card))
    is_readable = all(part.shard.path for file in files for part in file.parts if isinstance(part, Stored))
    require_readable(files, len(candidate.checkpoint.tensors))
    guesses = [*guessed_repairs(manifest), *candidate.conversion.guessed_repairs]
    unscanned = "block scales and values: a dry run does not scan them, as verify and the run do"
    return ConversionPlan(
        candidate=candidate,
        files=[_with_sources(file, source) for file in (*files, PlannedFile.of(MODEL_CARD, card))],
        left_out=sorted(source.sizes.keys() - own),
        baseline=base.model,
        reference=reference,
        findings=[
            *guesses,
            *(as_compared(item) if reference else item for item in _output_findings(candidate, context, scan)),
            *side_files.check_hollow_reference(reference_source),
        ],
        changed=_has_changed(reading, checks, candidate, deployment),
        guessed_repairs=guesses,
        not_checked=[] if scan else [unscanned if is_local else "scales and values: only headers were read"],
        is_readable=is_local and is_readable,
    )
