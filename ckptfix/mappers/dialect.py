"""What each on-disk dialect provides."""

from collections.abc import Callable, Container
from dataclasses import dataclass

from ckptfix.mappers.label import Declaration
from ckptfix.mappers.reader import Reader
from ckptfix.models.matrix import Matrix
from ckptfix.models.model import Model
from ckptfix.models.slots import ExpertGroup, Slot
from ckptfix.storage.arrays import Array, Shape
from ckptfix.storage.checkpoint import Checkpoint
from ckptfix.storage.documents import Document


def _shape_as_stored(reader: Reader, module: str, codes: Array) -> Shape:
    return codes.shape


@dataclass(frozen=True)
class Dialect:
    """How one family of producers names and lays out its tensors, and what its config claims."""

    name: str
    read_matrix: Callable[[Reader, Slot], Matrix]
    read_experts: Callable[[Reader, ExpertGroup], dict[str, Matrix] | None]
    """The experts of one layer, or None where they are stored one matrix at a time."""
    declarations: Callable[[Checkpoint], list[Declaration]]
    """Empty where no config names this dialect."""
    matrix_shape: Callable[[Reader, str, Array], Shape] = _shape_as_stored
    """A module's [out, in], from its codes and the tensors beside them, for a model that no config describes."""
    write_matrix: Callable[[str, Matrix], dict[str, Array] | None] = lambda name, matrix: None
    """The tensors of a quantized matrix, or None for a format that ckptfix reads in this dialect but does not write."""
    relabel: Callable[[Model, Container[str]], dict[str, Document]] | None = None
    """The quantization configs that are true to the model, by file, given the codes of the faults in the old ones."""
