"""From a source to the files that `convert` will write: read, check, repair, choose a target, and lay it out."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from functools import partial

from ckptfix.context import Context
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.fleet import Fleet
from ckptfix.findings import Finding, Refusal, errors, finding
from ckptfix.manifest import Manifest, read_manifest
from ckptfix.mappers.reading import Reading, read_model
from ckptfix.models.model import PLUGIN_DIALECTS, Model
from ckptfix.operations.destination import edited_card
from ckptfix.operations.fixes import FixPlanner
from ckptfix.operations.launching import flagged_tokenizer
from ckptfix.operations.loading import load, load_reference, with_weights
from ckptfix.operations.output_files import plan_files
from ckptfix.operations.quality import Tokens, calibrate, measure_restoration, with_scales
from ckptfix.operations.request import ConvertRequest
from ckptfix.options import ConversionOptions
from ckptfix.reports.behaviour import Recalibration, Restoration
from ckptfix.storage.arrays import Stored
from ckptfix.storage.checkpoint import CONFIG
from ckptfix.storage.model_files import model_files
from ckptfix.storage.plan import PlannedFile
from ckptfix.storage.sources import Folder, Source
from ckptfix.targets.auto import choose, offer_smaller_targets
from ckptfix.targets.candidate import Candidate
from ckptfix.targets.conversion import Conversion
from ckptfix.targets.recalibration import RECALIBRATE, has_fresh_scales
from ckptfix.targets.repair import start_conversion
from ckptfix.transforms.padding import restored
from ckptfix.validators import side_files
from ckptfix.validators.checks import FileChecks, check_files, check_input_scales_for_kernels
from ckptfix.validators.hashes import check_hashes
from ckptfix.validators.reference import check_architecture
from ckptfix.validators.rereadings import order_that_fits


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
    recalibration: Recalibration | None = None
    restoration: Restoration | None = None


def _with_order_from_reference(reading: Reading, reference: Model | None, options: ConversionOptions) -> Reading:
    """Only a note in the config tells GPTQ's two readings of gate and up apart, so a reference overrules it."""
    is_doubtful = reading.model.dialect == "gptq" and reading.model.architecture.family.stacks_experts
    if reference is None or options.source_gate_up or reading.has_recorded_order or not is_doubtful:
        return reading
    order = order_that_fits(reading, reference)
    return reading if order in (None, reading.gate_up) else read_model(reading.checkpoint, order)


def _with_mtp_from_reference(reading: Reading, weights: Source, options: ConversionOptions) -> Reading:
    """Quantizers that load a model with transformers lose its MTP layers. A dense reference still has them."""
    if not any(item.code == "mtp-count-mismatch" for item in reading.findings):
        return reading
    is_padded = reading.model.record.get("original")
    if is_padded or any(slot.is_mtp for slot in reading.model.slots()):
        return reading
    donor = load(weights, headers_only=not isinstance(weights, Folder))
    if donor.model.dialect != "dense" or check_architecture(restored(reading.model), donor.model):
        return reading
    names = {donor.model.array(name).origin for name, slot in donor.model.architecture.all_slots.items() if slot.is_mtp}
    names |= {f"{name.removesuffix('.weight')}.bias" for name in names}
    taken = {name: array for name, array in donor.checkpoint.tensors.items() if name in names}
    if not taken:
        return reading
    whole = read_model(replace(reading.checkpoint, tensors=reading.checkpoint.tensors | taken), options.source_gate_up)
    return replace(whole, findings=(*whole.findings, finding("mtp-from-reference", (CONFIG, *taken))))


def _is_a_copy(reading: Reading, candidate: Candidate) -> bool:
    before, after = reading.checkpoint.tensors, candidate.checkpoint.tensors

    def is_copied(name: str) -> bool:
        old, new = before[name], after[name]
        if isinstance(old, Stored) and isinstance(new, Stored):
            return (old.shard, old.offset, old.nbytes, old.dtype) == (new.shard, new.offset, new.nbytes, new.dtype)
        return name.endswith(".weight_shape") and old.shape == new.shape

    return before.keys() == after.keys() and all(map(is_copied, after))


def _has_same_form(reading: Reading, candidate: Candidate) -> bool:
    before, after = reading.checkpoint.tensors, candidate.checkpoint.tensors
    return (
        reading.checkpoint.config == candidate.checkpoint.config
        and not candidate.conversion.options.source_gate_up
        and before.keys() == after.keys()
        and all((old.dtype, old.shape) == (after[name].dtype, after[name].shape) for name, old in before.items())
    )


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
    options = candidate.conversion.options
    if options.undo or options.recalibrate or options.restore or _has_other_labels(reading, candidate.reading):
        return True
    warned = {item.code for item in checks.structure if item.where[:1] == (CONFIG,)}
    if any(step.name in ("dtype", "labels", "settings", *warned) for step in candidate.conversion.steps):
        return True
    same_layout = reading.model.dialect == candidate.stored.dialect
    # An output converted again is unpadded and padded on the way, and comes out as it went in.
    return not (same_layout and (_is_a_copy(reading, candidate) or _has_same_form(reading, candidate)))


def _require_intact(findings: list[Finding], ignored: Container[str]) -> None:
    """Refuse an earlier output that is damaged, whatever --ignore says: the new manifest would vouch for the damage."""
    if damage := [item for item in errors(findings) if item.code == "hash-mismatch" or not item.named_in(ignored)]:
        raise Refusal(*damage)


def _output_findings(candidate: Candidate) -> Iterator[Finding]:
    yield from candidate.conversion.notes
    yield from check_input_scales_for_kernels(candidate.conversion.model, candidate.fleet)
    yield from candidate.lost_at_load
    if candidate.stored.dialect in PLUGIN_DIALECTS:
        yield finding("plugin-needed", "quant_method")


def _calibrated(repaired: Conversion, candidate: Candidate, tokens: Tokens) -> tuple[Candidate, Recalibration | None]:
    """Run the tokens, now that an output is known to be possible, and plan it again with the scales that they give."""
    conversion = candidate.conversion
    if not has_fresh_scales(conversion.model):
        detail = f"The target is {conversion.target}, which holds none of the scales, so none was calibrated."
        conversion.notes.append(finding("cannot-calibrate", "--recalibrate", detail, severity="warning"))
        conversion.steps = [step for step in conversion.steps if step.name != RECALIBRATE]
        return candidate, None
    ranges, result = tokens.context.team.on_rank_zero(partial(calibrate, repaired.model, tokens))
    if result.prompts == "seeded":
        repaired.notes.append(finding("calibrated-without-text", "--recalibrate"))
    repaired.model = with_scales(repaired.model, ranges)
    return choose(repaired), result


def plan_conversion(
    request: ConvertRequest, old: Manifest | None, context: Context, scan: bool = True
) -> ConversionPlan:
    """Plan the output that takes the place of `old`. Raises Refusal.

    Of a checkpoint that is still on the Hub, only the headers are read. Without `scan`, only such values are read as
    the plan depends on.
    """
    options = request.options
    deployment = request.deployment
    source = request.fetched(request.source)
    donor = request.fetched(request.reference) if request.reference else None
    is_local = isinstance(source, Folder)
    scan = scan and is_local

    reference = None
    if weights := with_weights(donor):
        reference = load_reference(weights, headers_only=not isinstance(weights, Folder))
    reading = load(source, options.source_gate_up, headers_only=not is_local)
    reading = _with_order_from_reference(reading, reference, options)

    guesses: list[Finding] = []
    if manifest := read_manifest(source):
        _require_intact(check_hashes(source, manifest, reading.model, not scan, context), options.ignore)
        guesses += manifest.result.guessed_repairs
    if weights:
        reading = _with_mtp_from_reference(reading, weights, options)
    checks = check_files(reading, context, scan=scan)

    try:
        repaired = start_conversion(reading, checks, reference, options, deployment, context)
        candidate = choose(repaired)
    except Refusal as refusal:
        planner = FixPlanner(reading, checks, reference, options, deployment, context)
        raise Refusal(*planner.with_working_commands(refusal.findings)) from None
    places = (flagged_tokenizer(deployment), source, donor)
    device = options.device or request.default_device
    tokens = Tokens(request.prompts, [place for place in places if place], device, context)
    recalibration = None
    if options.recalibrate and scan:
        candidate, recalibration = _calibrated(repaired, candidate, tokens)
    restoration = None
    if options.restore and scan and reference and reference.has_data and not reading.model.architecture.why_no_modules:
        measure = partial(measure_restoration, restored(reading.model), candidate, reference, tokens)
        restoration = context.team.on_rank_zero(measure)
    offer_smaller_targets(repaired, candidate)
    guesses += candidate.conversion.guessed_repairs

    own = model_files(source)
    files = plan_files(candidate, source, own, donor, edited_card(request.destination, old))
    not_checked = []
    if not is_local:
        not_checked.append("scales and values: only headers were read")
    elif not scan:
        not_checked.append("block scales and values: a dry run does not scan them, as verify and the run do")
    if options.recalibrate and not scan:
        not_checked.append("the new scales: a dry run calibrates nothing")
    if options.restore and not restoration:
        not_checked.append("the KL before and after --restore: no tokens ran")
    return ConversionPlan(
        candidate=candidate,
        files=files,
        left_out=sorted(source.sizes.keys() - own),
        baseline=repaired.model,
        reference=reference,
        findings=[*guesses, *_output_findings(candidate), *side_files.check_hollow_reference(donor)],
        changed=_has_changed(reading, checks, candidate, deployment),
        guessed_repairs=guesses,
        recalibration=recalibration,
        restoration=restoration,
        not_checked=not_checked,
        is_readable=is_local
        and all(part.shard.path for file in files for part in file.parts if isinstance(part, Stored)),
    )
