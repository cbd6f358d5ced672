"""Stacked experts, as most dialects store them: gate and up in one matrix, and the experts along a first axis."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ckptfix.mappers.reader import Reader
from ckptfix.models.architecture import ExpertGroup
from ckptfix.models.model import GateUp, Matrix, Model, fuse, split
from ckptfix.storage.arrays import Array, cast, shared_name, stack


@dataclass(frozen=True)
class Projection:
    """One of the two matrix products of a layer's experts."""

    expert_group: ExpertGroup
    gated: bool
    rows: int
    columns: int

    @property
    def count(self) -> int:
        return self.expert_group.count

    @property
    def name(self) -> str:
        """As transformers has it."""
        return f"{self.expert_group.name}.{'gate_up_proj' if self.gated else 'down_proj'}"

    @property
    def roles(self) -> tuple[str, ...]:
        return ("gate_proj", "up_proj") if self.gated else ("down_proj",)

    def vllm_prefix(self, expert: int | None = None) -> str:
        """How the names of vLLM's parameters start: for the whole stack, or for one expert."""
        module = self.expert_group.name if expert is None else f"{self.expert_group.name}.{expert}"
        return f"{module}.{'w13' if self.gated else 'w2'}_"

    @property
    def scalar_shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shapes in which producers store one scalar for each expert, or for its gate and its up."""
        shapes = ((self.count,), (self.count, 1), (self.count, 1, 1))
        return (*shapes, (self.count, 2)) if self.gated else shapes


@dataclass(frozen=True)
class Experts:
    """A projection as read: a matrix for each expert, and scalars that may differ for gate and up."""

    matrices: Sequence[Matrix]
    global_scale: Array | None = None
    input_scale: Array | None = None


def _projections(model: Model | Reader, expert_group: ExpertGroup) -> Iterator[Projection]:
    """Yield the gate and up projection of a layer's experts, and then the down projection."""
    inner, hidden = model.architecture.matrices[expert_group.matrix(0, "up_proj")].shape
    yield Projection(expert_group, gated=True, rows=2 * inner, columns=hidden)
    yield Projection(expert_group, gated=False, rows=hidden, columns=inner)


def _scalar_of(scalars: Array, expert: int, half: int) -> Array:
    if not scalars.shape:
        return scalars
    return scalars[expert][half] if scalars.shape[1:] == (2,) else scalars[expert].reshaped(())


def read_fused(
    reader: Reader,
    expert_group: ExpertGroup,
    read: Callable[[Reader, Projection], Experts],
    order: GateUp = "interleaved",
) -> dict[str, Matrix]:
    """Read both projections with `read`, and cut them into each expert's gate, up and down."""
    matrices = {}
    for projection in _projections(reader, expert_group):
        experts = read(reader, projection)
        scalars = {name: array for name in ("global_scale", "input_scale") if (array := getattr(experts, name))}
        for expert, whole in enumerate(experts.matrices):
            halves = split(whole, reader.gate_up or order) if projection.gated else (whole,)
            for half, (role, matrix) in enumerate(zip(projection.roles, halves, strict=True)):
                own = {name: _scalar_of(array, expert, half) for name, array in scalars.items()}
                matrices[expert_group.matrix(expert, role)] = replace(matrix, **own)  # type: ignore[arg-type]
    return matrices


def fused_experts(
    model: Model, expert_group: ExpertGroup, order: GateUp = "interleaved"
) -> Iterator[tuple[Projection, list[Matrix]]]:
    """Yield both projections with each expert's matrix, gate and up joined in this order."""
    gate_up, down = _projections(model, expert_group)
    pairs = zip(expert_group.matrices("gate_proj"), expert_group.matrices("up_proj"), strict=True)
    yield gate_up, [fuse(model.matrices[gate], model.matrices[up], order) for gate, up in pairs]
    yield down, [model.matrices[name] for name in expert_group.matrices("down_proj")]


def stacked(parts: Sequence[Array | None]) -> Array:
    """Stack every expert's part in one tensor. Floats of mixed widths are widened, which is exact."""
    present = [part for part in parts if part is not None]
    if len(present) != len(parts):
        raise RuntimeError("an expert lacks a part that its layout stores")
    mixed = len({part.dtype for part in present}) > 1
    return stack([cast(part, "F32") for part in present] if mixed else present)


def prefixed(prefix: str, **parts: Array | None) -> dict[str, Array]:
    """Name the parts that are not None, each by the prefix and its keyword."""
    return {shared_name(prefix + suffix, part): part for suffix, part in parts.items() if part is not None}
