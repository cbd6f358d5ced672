"""From a path or Hub id to a model."""

from dataclasses import replace

from ckptfix.findings import Refusal, finding
from ckptfix.mappers.reading import Reading, read_model
from ckptfix.models.matrix import GateUp
from ckptfix.models.model import Model
from ckptfix.storage.checkpoint import open_checkpoint
from ckptfix.storage.sources import Source
from ckptfix.transforms.restore import restored
from ckptfix.validators.side_files import holds_only_side_files


def load(source: Source, gate_up: GateUp | None = None, *, headers_only: bool = False) -> Reading:
    """Open a checkpoint and read its model. With `headers_only`, a Hub repository is not downloaded."""
    checkpoint = open_checkpoint(source if headers_only else source.download(), headers_only=headers_only)
    reading = read_model(checkpoint, gate_up)
    if gate_up and reading.has_recorded_order and reading.model.architecture.family.is_gated:
        written = read_model(checkpoint).gate_up
        if written != gate_up:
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
