"""Carry a planned conversion out: write what is not yet written, and check the files before they are committed."""

from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open

from ckptfix.context import Context
from ckptfix.findings import EnvironmentFailure, Refusal, errors, finding
from ckptfix.models.model import Model
from ckptfix.operations.loading import load
from ckptfix.operations.planning import ConversionPlan
from ckptfix.storage.checkpoint import CONFIG, MODEL_CARD, read_document
from ckptfix.storage.documents import parse_document
from ckptfix.storage.manifest import FileRecord, Manifest
from ckptfix.storage.plan import PlannedFile
from ckptfix.storage.sources import Folder
from ckptfix.storage.staging import Staging
from ckptfix.storage.writer import hash_planned
from ckptfix.targets.options import Options
from ckptfix.transforms.restore import restored
from ckptfix.validators.difference import measure_all
from ckptfix.validators.hashes import holds_weights
from ckptfix.validators.reference import ReferenceCheck, compare

# Room for the manifest, the receipts and the file system's own records.
_SPARE_BYTES = 1 << 20
# These note the deployment, so their bytes may differ between outputs that serve alike.
_DESCRIBING = (MODEL_CARD, CONFIG)


def _share(files: list[PlannedFile], rank: int, ranks: int) -> list[PlannedFile]:
    """This rank's files: each, from the largest down, goes to the rank that has least so far."""
    loads, own = [0] * ranks, set()
    for file in sorted(files, key=lambda file: -file.size):
        taker = loads.index(min(loads))
        loads[taker] += file.size
        if taker == rank:
            own.add(file.name)
    return [file for file in files if file.name in own]


def write_files(files: list[PlannedFile], staging: Staging, identity: str, context: Context) -> dict[str, FileRecord]:
    """Write the files that an earlier run did not finish, and return each file's size and hash."""
    team, progress = context.team, context.progress
    if len(set(team.gather(lambda: tuple((file.name, file.size) for file in files)))) > 1:
        raise EnvironmentFailure(finding("rank-failed", (), "The ranks planned different outputs from the same paths."))

    def resume() -> dict[str, str]:
        staging.begin(identity, {path.parent for file in files if holds_weights(file.name) for path in file.sources})
        finished = {file.name: digest for file in files if (digest := staging.finished_hash(identity, file))}
        to_write = (file for file in files if file.name not in finished and not staging.can_link(file))
        staging.require_space(sum(file.size for file in to_write) + _SPARE_BYTES)
        return finished

    digests = team.lead(resume)
    if digests:
        progress.note(f"Resuming: {len(digests)} of {len(files)} files are already written.")
    own = _share([file for file in files if file.name not in digests], team.rank, team.size)
    progress.start("Writing", sum(file.size for file in own))
    for written in team.gather(
        lambda: {file.name: staging.write(identity, file, team, progress.advance) for file in own}
    ):
        digests |= written
    return {file.name: FileRecord(file.size, digests[file.name]) for file in sorted(files, key=lambda file: file.name)}


def has_same_sizes(files: list[PlannedFile], manifest: Manifest) -> bool:
    """Whether the plan has the manifest's files, at their sizes."""
    recorded = {name: record.size for name, record in manifest.files.items() if name not in _DESCRIBING}
    return {file.name: file.size for file in files if file.name not in _DESCRIBING} == recorded


def takes_same_steps(plan: ConversionPlan, manifest: Manifest) -> bool:
    """Whether the plan does to its source what the manifest says. From the same source, that gives the same weights."""
    conversion = plan.candidate.conversion
    steps = [step.description for step in conversion.steps]
    recorded = manifest.result["target"], [step["description"] for step in manifest.steps]
    return (conversion.target, steps) == recorded and has_same_sizes(plan.files, manifest)


def _has_same_config(files: list[PlannedFile], destination: Path) -> bool:
    """By what it says, since releases have written its keys in other orders."""
    (planned,) = (file.parts[0].read().tobytes() for file in files if file.name == CONFIG)
    try:
        return read_document(Folder(destination), CONFIG) == parse_document(planned, CONFIG)
    except Refusal:
        return False


def would_write(plan: ConversionPlan, destination: Path, manifest: Manifest, context: Context) -> bool:
    """Whether the plan gives what an intact DST holds, as a source that was only copied again does."""
    if not (_has_same_config(plan.files, destination) and has_same_sizes(plan.files, manifest)):
        return False
    files = [file for file in plan.files if file.name not in _DESCRIBING]
    team, progress = context.team, context.progress
    own = sorted(_share(files, team.rank, team.size), key=lambda file: file.size)  # The first to differ ends it.
    progress.start("Checking DST against the source", sum(file.size for file in own))
    return all(
        team.gather(
            lambda: all(hash_planned(f, team, progress.advance) == manifest.files[f.name].xxh3_128 for f in own)
        )
    )


def _reopen(folder: Path, plan: ConversionPlan) -> None:
    """Reopen each written shard with safetensors, the parser that engines use."""
    planned, found = plan.candidate.checkpoint.tensors, 0
    for file in plan.files:
        if file.name.endswith(".safetensors"):
            with safe_open(folder / file.name, framework="numpy") as shard:
                found += sum(map(planned.__contains__, shard.keys()))
    if found != len(planned):
        raise RuntimeError("the written shards do not hold the planned tensors")


def compare_output(folder: Path, reference: Model, options: Options, context: Context) -> ReferenceCheck:
    """Compare written files with the reference. Raises Refusal for an error that --ignore does not name."""
    written = restored(load(Folder(folder)).model)
    result = compare(written, reference, context.team, context.progress, options.min_cosine)
    heeded = [item for item in result.findings if not item.named_in(options.ignore or ())]
    if errors(heeded):
        raise Refusal(*heeded)
    return result


def _added_error(folder: Path, plan: ConversionPlan, context: Context) -> float:
    differences = measure_all(restored(load(Folder(folder)).model), plan.baseline, context.team, context.progress)
    if broken := [item.stored_name for item in differences if item.relative_error > 1]:
        raise Refusal(finding("weights-differ", broken, "The written weights are far from the source's."))
    return max((item.relative_error for item in differences if not _is_rounded(item.slot.name, plan)), default=0.0)


@dataclass(frozen=True)
class Measurements:
    """What reading the written files back has shown."""

    added_error: float | None
    """The largest relative error that a lossy step added to a matrix."""
    against_reference: ReferenceCheck


def check_written(folder: Path, plan: ConversionPlan, context: Context) -> Measurements:
    """Read the written files back where there is something to measure. Raises Refusal if they fail."""
    context.team.lead(lambda: _reopen(folder, plan))
    conversion, reference = plan.candidate.conversion, plan.reference
    return Measurements(
        _added_error(folder, plan, context) if conversion.fidelity == "lossy" else None,
        compare_output(folder, reference, conversion.options, context) if reference else ReferenceCheck([]),
    )


def _is_rounded(name: str, plan: ConversionPlan) -> bool:
    """Only quantized matrices go through lossy steps; what the others gain is rounding, and reported as that."""
    matrix = plan.candidate.conversion.model.matrices.get(name)
    return matrix is None or matrix.is_dense
