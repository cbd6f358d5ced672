"""Hold planned files to the limits of the reader, so that no output is written which could not be opened again."""

from dataclasses import replace

from ckptfix.findings import Refusal
from ckptfix.storage import limits
from ckptfix.storage.arrays import Stored
from ckptfix.storage.checkpoint import CONFIG, GENERATION_CONFIG, INDEX, QUANTIZATION_FILES
from ckptfix.storage.documents import parse_document, require_few_values
from ckptfix.storage.plan import PlannedFile

_OPENED = (CONFIG, GENERATION_CONFIG, INDEX, *QUANTIZATION_FILES)


def _check(files: list[PlannedFile], tensors: int) -> None:
    limits.enforce(
        sum(file.name.endswith(".safetensors") for file in files), limits.SHARDS, "shards", "--max-shard-size"
    )
    for file in files:
        first = file.parts[0]
        if file.name not in _OPENED or (isinstance(first, Stored) and first.shard.path is None):
            continue
        limits.enforce(file.size, limits.JSON_BYTES, "bytes", file.name)
        if file.name == INDEX:  # Parsed, it would take as much memory as the rest of the plan.
            require_few_values((part.read().tobytes().decode() for part in file.parts), INDEX)
            limits.enforce(tensors, limits.TENSORS, "tensors", INDEX)
        else:
            parse_document(first.read().tobytes(), file.name)


def require_readable(files: list[PlannedFile], tensors: int) -> None:
    """Refuse files past the reader's limits, or JSON that it would refuse. The tensors were read back before."""
    try:
        _check(files, tensors)
    except Refusal as refusal:
        (item,) = refusal.findings
        fix = "Raise --max-shard-size." if item.where == ("--max-shard-size",) else "Mend that file where it came from."
        raise Refusal(replace(item, message=f"In the planned output: {item.message}").with_remedy(fix)) from None
