"""Steps that several targets share: choosing sizes, padding, and fitting or dequantizing what is not an expert."""

from collections.abc import Callable, Iterable, Iterator
from math import lcm

from ckptfix.findings import finding
from ckptfix.formats.schemes import round_up
from ckptfix.models.architecture import Axis, Slot
from ckptfix.models.matrix import Matrix
from ckptfix.models.model import Model
from ckptfix.operations.draft import Draft
from ckptfix.storage import limits
from ckptfix.transforms.padding import padded
from ckptfix.transforms.precision import dequantized, is_exact_in_bf16

Sizes = dict[Axis, int]
Fit = Callable[[list[Slot], list[Matrix], int], list[Matrix] | None]
"""From linears that the engine fuses, and the inputs that one rank holds, to their new form; None to dequantize."""
_SPLIT_BY_INPUT = ("o_proj", "out_proj", "down_proj")


def expert_width(model: Model, hidden: int) -> int:
    """The size of the vectors that the routed experts take, once the hidden size is `hidden`."""
    size = next((slot.sizes[1] for slot in model.slots("experts")), None)
    return hidden if size is None or size.axis == "hidden" else size.length


def padded_hidden(draft: Draft, multiple: int) -> int:
    return round_up(draft.model.architecture.sizes["hidden"], lcm(multiple, draft.options.pad_hidden or 1))


def choose_sizes(draft: Draft, hidden: int, expert_share: int, linear_share: int = 1) -> Sizes:
    """Sizes at which each rank's share of an expert, and of an MLP, is a multiple of the number given."""
    architecture, deployment = draft.model.architecture, draft.deployment
    # gpt-oss asserts that its intermediate size divides among all ranks, even where EP leaves it whole.
    ranks = deployment.tp * deployment.dp if architecture.is_gpt_oss else 1
    multiples: Sizes = {
        "intermediate": lcm(expert_share * deployment.expert_ranks, ranks, draft.options.pad_intermediate or 1),
        "shared": linear_share * deployment.tp,
        "mlp": lcm(linear_share * deployment.tp, draft.options.pad_intermediate or 1),
    }
    sizes = {axis: round_up(size, multiples.get(axis, 1)) for axis, size in architecture.sizes.items()}
    limits.enforce(max(hidden, *sizes.values()), limits.DIMENSION, "as a padded size", "the output")
    return sizes | {"hidden": hidden}


def pad_to(draft: Draft, sizes: Sizes) -> None:
    before = draft.model.architecture
    grown = [
        f"{before.family.size_keys[axis]} {before.sizes[axis]} to {size}"
        for axis, size in sizes.items()
        if size > before.sizes[axis]
    ]
    hidden = sizes["hidden"] > before.sizes["hidden"]
    description = f"Padded {', '.join(grown)}" + ", compensating the norms" * hidden
    draft.apply(padded(draft.model, sizes), "pad", description, "rounding" if hidden else "exact")
    if hidden:
        draft.notes.append(finding("hidden-size-padded", "hidden_size"))


def dequantize(draft: Draft, names: Iterable[str], report: bool = True) -> None:
    model = draft.model
    slots = [model.architecture.matrices[name] for name in names if not model.matrices[name].is_dense]
    exact = all(is_exact_in_bf16(model.matrices[slot.name]) for slot in slots)
    description = f"Dequantized {', '.join(dict.fromkeys(slot.kind for slot in slots))} to bf16"
    changed = draft.apply(
        dequantized(model, [s.name for s in slots]), "dequantize", description, "exact" if exact else "rounding"
    )
    if changed and report:
        draft.notes.append(finding("modules-dequantized", [model.matrices[slot.name].codes.origin for slot in slots]))


def _linear_sets(model: Model) -> Iterator[list[Slot]]:
    sets: dict[str, list[Slot]] = {}
    for slot in model.slots():
        if slot.expert is None:
            fused = slot.role in ("q_proj", "k_proj", "v_proj")
            sets.setdefault(slot.name.rpartition(".")[0] if fused else slot.name, []).append(slot)
    yield from sets.values()


def _can_be_quantized(draft: Draft, slot: Slot) -> bool:
    if slot.kind == "lm_head":
        return not draft.model.architecture.is_gpt_oss and draft.deployment.release >= (0, 23)
    return slot.kind not in ("router", "mtp")


def fit_linears(draft: Draft, sizes: Sizes, fit: Fit | None = None, description: str = "") -> None:
    """Bring each quantized linear into a form that the target holds at `sizes`, or else dequantize it."""
    changes: dict[str, Matrix] = {}
    unfit: list[str] = []
    for slots in _linear_sets(draft.model):
        names, inputs = [slot.name for slot in slots], slots[0].sizes[1]
        matrices = [draft.model.matrices[name] for name in names]
        columns = sizes.get(inputs.axis, inputs.length) if inputs.axis else inputs.length
        share = columns // draft.deployment.tp if slots[0].role in _SPLIT_BY_INPUT else columns
        quantized = _can_be_quantized(draft, slots[0]) and not any(matrix.is_dense for matrix in matrices)
        if quantized and fit and (fitted := fit(slots, matrices, share)):
            changes.update(zip(names, fitted, strict=True))
        else:
            unfit += names
    draft.apply(draft.model.with_matrices(changes), "linears", description)
    dequantize(draft, unfit)
