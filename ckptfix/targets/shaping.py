"""Steps that several targets share: choosing sizes, padding, and fitting or dequantizing what cannot stay as it is."""

from collections.abc import Callable, Iterable
from functools import partial
from math import lcm

from ckptfix.findings import finding
from ckptfix.formats.schemes import Fp8, round_up
from ckptfix.models.architecture import QKV_ROLES, ROW_PARALLEL_ROLES, Axis, ExpertGroup, Slot
from ckptfix.models.model import Matrix, Model
from ckptfix.storage import limits
from ckptfix.targets.conversion import Conversion, Unsuitable
from ckptfix.transforms.padding import padded
from ckptfix.transforms.recoding import dequantized, is_exact_in_bf16
from ckptfix.transforms.requantizing import can_quantize_like, quantized_like
from ckptfix.validators.experts import count_experts, partly_dense_groups

Sizes = dict[Axis, int]
"""For each axis, the number whose next multiple it is padded to. For the hidden axis, the padded size itself."""
Fit = Callable[[list[Slot], list[Matrix], int], list[Matrix] | None]
"""From linears that the engine fuses, and the inputs that one rank holds, to their new form; None to dequantize."""


def expert_width(model: Model, hidden: int) -> int:
    """Return the size of the vectors that the routed experts take, once the hidden size is `hidden`."""
    size = next((slot.sizes[1] for slot in model.slots("experts")), None)
    return hidden if size is None or size.axis == "hidden" else size.length


def padded_hidden(conversion: Conversion, multiple: int) -> int:
    """Return the hidden size, rounded up to this multiple and to the one that the user asked for."""
    return round_up(conversion.model.architecture.sizes["hidden"], lcm(multiple, conversion.options.pad_hidden or 1))


def choose_sizes(conversion: Conversion, hidden: int, *, expert_share: int, linear_share: int = 1) -> Sizes:
    """Return sizes at which each rank's share of an expert, and of an MLP, is a multiple of the number given."""
    architecture, deployment = conversion.model.architecture, conversion.deployment
    ranks = conversion.requirements.intermediate_ranks if conversion.engine.supports(conversion.family) else 1
    expert_ranks = conversion.engine.expert_ranks(deployment)
    multiples: Sizes = {
        "intermediate": lcm(expert_share * expert_ranks, ranks, conversion.options.pad_intermediate or 1),
        "shared": linear_share * deployment.tp,
        "mlp": lcm(linear_share * deployment.tp, conversion.options.pad_intermediate or 1),
    }
    lengths = (round_up(size, multiples.get(axis, 1)) for axis, size in architecture.sizes.items())
    limits.enforce(max(hidden, *lengths), limits.DIMENSION, "as a padded size", "the output")
    return multiples | {"hidden": hidden}


def whole_groups(model: Model, names: Iterable[str], least: int) -> int:
    """Return the share that is a multiple of `least` and of each of these matrices' groups; 1 if all are dense."""
    schemes = {model.matrices[name].format for name in names if not model.matrices[name].is_dense}
    blocks = (scheme.block_rows for scheme in schemes if isinstance(scheme, Fp8))
    return lcm(least, *(scheme.group_size or 1 for scheme in schemes), *blocks) if schemes else 1


def marlin_sizes(conversion: Conversion, group_size: int, *, linear_share: int) -> Sizes:
    """Return sizes at which each rank's experts are whole Marlin tiles and whole groups."""
    marlin = conversion.requirements.marlin
    multiple = max(marlin.tile, group_size)
    hidden = padded_hidden(conversion, multiple)
    width = expert_width(conversion.model, hidden)
    if width % multiple:
        raise Unsuitable(f"Marlin needs a latent size that is a multiple of {multiple}, not {width}")
    share = max(marlin.multiple_beside(width), group_size)
    return choose_sizes(conversion, hidden, expert_share=share, linear_share=linear_share)


def pad_to(conversion: Conversion, sizes: Sizes) -> None:
    """Pad the model with zeros to these sizes."""
    before = conversion.model.architecture
    grown = [
        f"{before.family.size_keys[axis]} {length} to {round_up(length, sizes[axis])}"
        for axis, lengths in before.lengths().items()
        for length in lengths
        if length % sizes.get(axis, 1)
    ]
    hidden = sizes["hidden"] > before.sizes["hidden"]
    if hidden and not before.family.pads_hidden:
        raise Unsuitable(f"ckptfix does not know that {before.family.title}'s hidden size can be padded")
    towers = [slot for slot in before.matrices.values() if slot.kind == "tower"]
    if hidden and towers and not any(slot.sizes[0].axis for slot in towers):
        raise Unsuitable("it would pad the hidden size, and ckptfix does not know which of the towers' outputs have it")
    description = f"Padded {', '.join(grown)}"
    if hidden:
        description += ", compensating the norms"
    conversion.apply(padded(conversion.model, sizes), "pad", description, "rounding" if hidden else "exact")
    if hidden:
        conversion.notes.append(finding("hidden-size-padded", "hidden_size"))


def dequantize(conversion: Conversion, names: Iterable[str], report: bool = True) -> None:
    """Write these matrices as bf16. With `report`, a finding names them."""
    model = conversion.model
    names = [name for name in names if not model.matrices[name].is_dense]
    kinds = dict.fromkeys(model.architecture.matrices[name].kind for name in names)
    description = f"Dequantized {', '.join(kinds)} to bf16"
    exact = all(map(is_exact_in_bf16, model.select(names)))
    changed = conversion.apply(dequantized(model, names), "dequantize", description, "exact" if exact else "rounding")
    if changed and report:
        conversion.notes.append(finding("modules-dequantized", [matrix.codes.origin for matrix in model.select(names)]))


def _linear_sets(model: Model) -> Iterable[list[Slot]]:
    sets: dict[str, list[Slot]] = {}
    for slot in model.slots():
        if slot.expert is None:
            fused = slot.kind == "attention" and slot.role in QKV_ROLES
            sets.setdefault(slot.name.rpartition(".")[0] if fused else slot.name, []).append(slot)
    return sets.values()


def _can_be_quantized(conversion: Conversion, slot: Slot, keeps_embedding: bool) -> bool:
    if slot.kind == "lm_head":
        return conversion.requirements.loads_quantized_lm_head
    return keeps_embedding if slot.kind == "embedding" else slot.kind not in ("router", "mtp", "tower")


def fit_linears(
    conversion: Conversion, sizes: Sizes, fit: Fit | None = None, description: str = "", keeps_embedding: bool = False
) -> None:
    """Bring each quantized linear into a form that the target holds at `sizes`, or else dequantize it."""
    changes: dict[str, Matrix] = {}
    unfit: list[str] = []
    for slots in _linear_sets(conversion.model):
        names = [slot.name for slot in slots]
        inputs = slots[0].sizes[1]
        matrices = conversion.model.select(names)
        columns = round_up(inputs.length, sizes.get(inputs.axis, 1)) if inputs.axis else inputs.length
        share = columns // conversion.deployment.tp if slots[0].role in ROW_PARALLEL_ROLES else columns
        may_stay = _can_be_quantized(conversion, slots[0], keeps_embedding) and not any(m.is_dense for m in matrices)
        fitted = fit(slots, matrices, share) if fit and may_stay else None
        if fitted:
            changes.update(zip(names, fitted, strict=True))
        else:
            unfit += names
    conversion.apply(conversion.model.with_matrices(changes), "linears", description)
    dequantize(conversion, unfit)


def require_quantized(conversion: Conversion) -> None:
    """Raise Unsuitable where fitting the modules has left them all dense."""
    if all(matrix.is_dense for matrix in conversion.model.matrices.values()):
        raise Unsuitable("none of its quantized modules can be kept")


def _quantized(model: Model, expert_group: ExpertGroup, dense: list[str]) -> Model:
    for roles in expert_group.projections:
        neighbours = (model.matrices[name] for name in (*expert_group.matrices(*roles), *expert_group.matrices()))
        neighbour = next(matrix for matrix in neighbours if not matrix.is_dense)
        names = [name for name in dense if name.endswith(roles)]
        model = model.mapped_fused(partial(quantized_like, neighbour), names)
    return model


def give_each_layer_one_format(conversion: Conversion) -> None:
    """Quantize the dense experts where that is allowed; otherwise dequantize the others of their layers."""
    model = conversion.model
    expert_groups = partly_dense_groups(model)
    experts = [name for expert_group in expert_groups for name in expert_group.matrices()]
    can_quantize = all(matrix.is_dense or can_quantize_like(matrix) for matrix in model.select(experts))
    if not (conversion.options.allow_lossy and can_quantize):
        dequantize(conversion, experts, report=False)
        return
    for expert_group, names in expert_groups.items():
        model = _quantized(model, expert_group, names)
    dense = [name for names in expert_groups.values() for name in names]
    origins = [conversion.model.matrices[name].codes.origin for name in dense]
    count = count_experts(dense)
    description = f"Quantized {count} dense expert{'' if count == 1 else 's'} to the format of the others"
    if conversion.apply(model, "experts-unquantized", description, "lossy"):
        fix = "convert quantized them by plain rounding; added_error gives the largest error."
        detail = f"In the source: {count} of the experts are dense among quantized ones."
        conversion.notes.append(finding("experts-unquantized", origins, detail, severity="info", fix=fix))
