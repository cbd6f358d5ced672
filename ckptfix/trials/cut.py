"""Cut a checkpoint to its first layers. Later layers are never renumbered, since engines count on their places."""

import re
import shutil
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckptfix.context import Context
from ckptfix.findings import Refusal
from ckptfix.mappers.reading import Reading, read_model
from ckptfix.models.architecture import text_config_of
from ckptfix.models.model import Model
from ckptfix.storage.checkpoint import CONFIG, MANIFEST, ORDER_FILE, Checkpoint, open_checkpoint
from ckptfix.storage.documents import Document
from ckptfix.storage.plan import plan_checkpoint, unchanged_shards
from ckptfix.storage.sources import Folder
from ckptfix.storage.writer import hash_planned

_LAYER_COUNT = re.compile(r"(num|n)_(hidden_)?layers?")
_BY_LAYER = re.compile(r"(?!mtp_).*(layer|block|pattern|type|freq|list).*")
_ALWAYS_COMPARED = 8
_SHARD_BYTES = 1 << 33


@dataclass(frozen=True)
class Cut:
    """A folder that an engine can load, and its model."""

    folder: Folder
    reading: Reading
    compared: frozenset[int]
    """The layers whose modules are compared."""
    layers: int
    all_layers: int

    @property
    def model(self) -> Model:
        return self.reading.model

    @property
    def stored_bytes(self) -> int:
        return sum(self.folder.sizes.values())


def _layer_names(model: Model) -> list[str]:
    layers = {slot.layer for slot in model.slots() if slot.layer and not slot.is_mtp and slot.kind != "tower"}
    return sorted(layers, key=lambda layer: int(layer.rpartition(".")[2]))


def _is_by_layer(key: str, value: Any, count: int) -> bool:
    is_sequence = isinstance(value, list) or (isinstance(value, str) and "pattern" in key)
    return is_sequence and len(value) == count and bool(_BY_LAYER.fullmatch(key))


def _kinds(model: Model) -> list[set[Hashable]]:
    """For each layer, all that could give its modules other kernels: their formats and sizes, and its settings."""
    kinds: dict[str, set[Hashable]] = {layer: set() for layer in _layer_names(model)}
    for slot in model.slots():
        if slot.layer in kinds:
            matrix = model.matrices[slot.name]
            module = slot.module.removeprefix(slot.layer)
            kinds[slot.layer].add((module, slot.role, slot.shape, matrix.stored_format, matrix.activations))
    blueprint = model.architecture.blueprint
    for key, value in (blueprint.config if blueprint else model.config | model.architecture.settings).items():
        if _is_by_layer(key, value, len(kinds)):
            for own, setting in zip(kinds.values(), value, strict=True):
                own.add((key, repr(setting)))
    return list(kinds.values())


def layers_with_news(model: Model) -> list[int]:
    """List the layers that have a kind of module or a format which no earlier layer has."""
    seen: set[Hashable] = set()
    layers = []
    for index, kinds in enumerate(_kinds(model)):
        if kinds - seen:
            layers.append(index)
        seen |= kinds
    return layers


def _keeps(model: Model, count: int) -> Callable[[str], bool]:
    """Return the test of whether a stored name belongs to the first `count` layers, or to none."""
    list_name = _layer_names(model)[0].split(".")[-2]
    in_layer = re.compile(rf"(?:^|\.){re.escape(list_name)}\.(\d+)(?:\.|$)")
    architecture = model.architecture
    towers = {architecture.stored_name(name) for name, slot in architecture.all_slots.items() if slot.kind == "tower"}

    def keeps(name: str) -> bool:
        if name in towers or name.rpartition(".")[0] in towers:
            return True
        layer = in_layer.search(name)
        return "mtp" not in name.split(".") and (layer is None or int(layer[1]) < count)

    return keeps


def _without_later_layers(value: Any, keeps: Callable[[str], bool]) -> Any:
    """A quantization config may have an entry for each module, which the engine then expects to load."""
    if not isinstance(value, dict):
        return value
    return {key: _without_later_layers(inner, keeps) for key, inner in value.items() if keeps(key)}


def _shortened(config: Document, count: int, total: int) -> Document:
    if text := text_config_of(config):
        return {key: _shortened(text, count, total) if value is text else value for key, value in config.items()}
    changes: Document = {key: count for key in config if _LAYER_COUNT.fullmatch(key)}
    changes |= {key: value[:count] for key, value in config.items() if _is_by_layer(key, value, total)}
    changes |= {key: 0 for key in config if key == "num_nextn_predict_layers"}
    return config | changes


def first_layers(reading: Reading, count: int) -> Checkpoint:
    """Return the checkpoint with only so many layers, its tensors as they are stored."""
    whole = reading.checkpoint
    total = len(_layer_names(reading.model))
    if count >= total:
        return whole
    keeps = _keeps(reading.model, count)
    documents = {file: _without_later_layers(document, keeps) for file, document in whole.documents.items()}
    documents[CONFIG] = _shortened(documents[CONFIG], count, total)
    tensors = {name: array for name, array in whole.tensors.items() if keeps(name)}
    return Checkpoint(tensors, documents, {name: order for name, order in whole.orders.items() if keeps(name)})


def write_checkpoint(checkpoint: Checkpoint, whole: Checkpoint, path: Path, context: Context) -> None:
    """Write it into a new folder, with links to the shards of `whole` that hold nothing else."""
    files = plan_checkpoint(checkpoint, _SHARD_BYTES, unchanged_shards(whole, checkpoint))
    context.progress.start("Writing the first layers", sum(file.size for file in files if not file.original))
    path.mkdir()
    for file in files:
        if file.original:
            (path / file.name).symlink_to(file.original.absolute())
        else:
            with (path / file.name).open("xb", buffering=0) as stream:
                hash_planned(file, context.team, context.progress.advance, stream.fileno())
    context.progress.finish()


def _written(reading: Reading, count: int, path: Path, context: Context) -> Reading:
    write_checkpoint(first_layers(reading, count), reading.checkpoint, path, context)
    source = reading.checkpoint.source
    assert isinstance(source, Folder)
    for file in source.sizes:
        is_side_file = ".safetensors" not in file and "/" not in file and file not in (MANIFEST, ORDER_FILE)
        if is_side_file and not (path / file).exists():
            (path / file).symlink_to(source.path(file).absolute())
    return read_model(open_checkpoint(Folder(path)), reading.gate_up if reading.overrules_engine else None)


def cut_checkpoint(reading: Reading, layers: int | None, path: Path, context: Context) -> Cut:
    """Write so many layers, or else the fewest that have every kind of module and format."""
    kinds = _kinds(reading.model)
    news = layers_with_news(reading.model)
    count = min(layers or news[-1] + 1, len(kinds))
    compared = frozenset(range(count) if layers else [*range(min(count, _ALWAYS_COMPARED)), *news])
    try:
        cut = _written(reading, count, path, context)
        is_faithful = not cut.model.architecture.why_no_modules and _kinds(cut.model) == kinds[:count]
    except Refusal:
        is_faithful = False
    if not is_faithful:  # Some configs count their layers in ways of their own. The whole model is then linked.
        shutil.rmtree(path)
        count = len(kinds)
        cut = _written(reading, count, path, context)
    return Cut(Folder(path), cut, frozenset(layer for layer in compared if layer < count), count, len(kinds))
