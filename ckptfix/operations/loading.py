"""From a command's arguments to its checkpoints and their models, and back to the arguments for its remedies."""

import os
from dataclasses import replace
from pathlib import Path

from ckptfix.engines import flags
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.flags import EngineFlags
from ckptfix.engines.registry import engine_for
from ckptfix.findings import Refusal, finding, usage_error
from ckptfix.mappers.reading import Reading, read_model
from ckptfix.models.model import GateUp, Model
from ckptfix.options import RECORDED, CheckOptions, ConversionOptions, ServeOptions
from ckptfix.remedies import Invocation, as_argument
from ckptfix.secrecy import without_logins
from ckptfix.storage.checkpoint import open_checkpoint
from ckptfix.storage.locating import locate
from ckptfix.storage.sources import Folder, PathLike, Source
from ckptfix.transforms.padding import restored
from ckptfix.validators.side_files import holds_only_side_files

_SERVE_OPTIONS = (
    "cache",
    "cache_size",
    "ready_file",
    "wait",
    "strict",
    "forward",
    "trial",
    "trial_timeout",
    "probe",
    "max_kl",
)


def load(source: Source, gate_up: GateUp | None = None, *, headers_only: bool = False) -> Reading:
    """Open a checkpoint and read its model. With `headers_only`, a Hub repository is not downloaded."""
    checkpoint = open_checkpoint(source if headers_only else source.download(), headers_only=headers_only)
    reading = read_model(checkpoint, gate_up)
    if gate_up and reading.has_recorded_order and reading.model.architecture.family.is_gated:
        reading = read_model(checkpoint)  # Any dense experts are interleaved, whatever the others' order.
        if (written := reading.gate_up) != gate_up:
            detail = f"ckptfix wrote this checkpoint with gate and up {written}, and --source-gate-up says {gate_up}."
            raise Refusal(finding("order-contradicted", "--source-gate-up", detail))
    return reading


def load_reference(source: Source, *, headers_only: bool = False) -> Model:
    """Read a reference at its original sizes. A fault in it is said to be the reference's."""
    try:
        return restored(load(source, headers_only=headers_only).model)
    except Refusal as refusal:
        about = f"In the reference, {source.name}: "
        raise Refusal(*(replace(item, message=about + item.message) for item in refusal.findings)) from refusal


def with_weights(reference: Source | None) -> Source | None:
    """Return the reference, unless it is only a source of side files."""
    return None if reference is None or holds_only_side_files(reference) else reference


def locate_inputs(
    place: PathLike, role: str, options: CheckOptions, given: EngineFlags
) -> tuple[Source, Source | None]:
    """Find a checkpoint, at any revision that the engine's flags name, and its reference. Nothing is downloaded."""
    source = locate(place, role, flags.value_of(given, "--revision"))
    reference = None if options.reference is None else locate(options.reference, "REF")
    if with_weights(reference) is None:
        options.refuse(["min_cosine", "max_kl"], "needs a --reference that has weights", fix=None)
    return source, reference


def check_report_path(report: PathLike | None, *sources: Source | None) -> None:
    """Refuse now a --report that cannot be written, and not after minutes of checking."""
    if report is None:
        return
    path = Path(report)
    folders = [source for source in sources if isinstance(source, Folder)]
    files = {folder.path(file).resolve() for folder in folders for file in folder.sizes if not file.endswith(".html")}
    path.parent.stat()
    if path.is_dir() or path.resolve() in files:
        raise usage_error("--report", "--report names a folder, or a file of the checkpoint.", "Name a new .html file.")


def other_models(deployment: Deployment, *ours: str) -> list[str]:
    """Return the models that the engine's flags name, less those that are one of ours."""
    known = {os.path.realpath(spelling) for name in ours for spelling in (name, name.partition("@")[0])}
    named = engine_for(deployment).command_line.named_models(deployment.engine_flags)
    return [without_logins(name) for name in named if os.path.realpath(os.path.expanduser(name)) not in known]  # noqa: PTH111


def unjudged_models(deployment: Deployment, *ours: str) -> list[str]:
    """Say that a model in the engine's flags was not the one judged."""
    return [
        f"{name[:200]}, the model that the engine's flags name: the command here serves this checkpoint in its place"
        for name in other_models(deployment, *ours)
    ]


def invocation_of(
    source: Source, reference: Source | None, options: ConversionOptions, deployment: Deployment
) -> Invocation:
    """Return what a remedy repeats of this run."""
    shared = options.given("source_gate_up", "ignore")
    converting = options.given(*(name for name in RECORDED if name not in shared), "prompts", "device")
    if reference:
        converting["reference"] = as_argument(reference.name)
    return Invocation(
        source=source.name,
        reference=reference.name if reference else None,
        options=deployment.given_options() | shared,
        convert_options=converting,
        serve_options=options.given(*_SERVE_OPTIONS) if isinstance(options, ServeOptions) else None,
        engine_flags=engine_for(deployment).command_line.by_option(deployment.engine_flags),
    )
