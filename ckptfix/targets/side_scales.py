"""Keep, repair or drop the scales that only some targets hold: input, KV and shared global scales."""

from ckptfix.codes import CODES
from ckptfix.findings import Finding, errors, finding
from ckptfix.formats.schemes import Nvfp4
from ckptfix.models.model import Matrix, Model
from ckptfix.storage.arrays import Array
from ckptfix.targets.conversion import Conversion
from ckptfix.transforms import repairs
from ckptfix.validators.side_scales import check_input_scales, check_kv_cache, unshared_global_scales


def _share_global_scales(conversion: Conversion) -> None:
    model = conversion.model
    if not model.has_data:
        return
    shared: dict[bool, dict[str, Matrix]] = {True: {}, False: {}}
    for names, fault in unshared_global_scales(model):
        matrices, exact = repairs.with_shared_global_scale(model.select(names))
        shared[exact].update(zip(names, matrices, strict=True))
        conversion.repaired([fault], guessed=not exact)
    description = "Gave fused matrices one global scale"
    conversion.apply(conversion.model.with_matrices(shared[True]), "scale-not-shared", description)
    description += ", rounding their block scales"
    conversion.apply(conversion.model.with_matrices(shared[False]), "scale-not-shared", description, "lossy")


def _side_scales(model: Model) -> list[Array]:
    input_scales = [matrix.input_scale for matrix in model.matrices.values() if matrix.input_scale]
    return [*model.kv_scales.values(), *input_scales]


def _drop(conversion: Conversion, model: Model, what: str) -> None:
    kept = set(_side_scales(model))
    dropped = [array.origin for array in _side_scales(conversion.model) if array not in kept]
    if conversion.apply(model, "drop", f"Left out {what}") and dropped:
        conversion.notes.append(finding("tensors-dropped", dropped))


def drop_input_scales(conversion: Conversion) -> None:
    """Leave out the input scales, for a target that does not quantize activations."""
    model = conversion.model
    is_static = any(matrix.input_scale for matrix in model.matrices.values())
    what = "the input scales" if is_static else "the label that quantizes the activations, which now stay in bf16"
    _drop(conversion, repairs.without_input_scales(model, model.matrices), what)


def drop_other_activations(conversion: Conversion) -> None:
    """Make weight-only the FP4 matrices whose inputs are not NVFP4, since no label that an engine takes says so."""
    model = conversion.model
    names = [name for name, own in model.matrices.items() if own.input_format and own.format.name.endswith("fp4")]
    formats = ", ".join(dict.fromkeys(str(matrix.input_format).upper() for matrix in model.select(names)))
    what = f"the {formats} rounding of the inputs of FP4 weights, which the engine lacks, and labelled them W4A16"
    _drop(conversion, repairs.without_input_scales(model, names), what)


def drop_side_scales(conversion: Conversion) -> None:
    """Leave out the input and KV scales, for a target that quantizes neither activations nor the cache."""
    drop_input_scales(conversion)
    what = "the KV cache scales" if conversion.model.kv_scales else "the KV cache's label, so that the cache is bf16"
    _drop(conversion, repairs.without_kv_cache(conversion.model), what)


def repair_kv_cache(conversion: Conversion) -> None:
    """Keep the FP8 KV cache, for a target that can declare one, unless its format or its scales are unusable."""
    found = list(check_kv_cache(conversion.model))
    plain = repairs.without_kv_cache(conversion.model)
    if any(CODES[item.code].repair == "automatic" for item in found):
        _drop(conversion, plain, "the KV cache's label and scales, so that the cache is bf16")
        fix = "convert left them out, so the engine keeps the cache in bf16."
        conversion.note_source_faults(found, "warning", fix)
    elif faults := errors(found):
        _guess(conversion, plain, faults, "Left out the KV cache scales, as some are bad or absent")
    else:
        conversion.notes += found


def _guess(conversion: Conversion, model: Model, faults: list[Finding], description: str) -> None:
    if faults and conversion.apply(model, faults[0].code, description, "lossy"):
        conversion.repaired(faults, guessed=True)


def repair_side_scales(conversion: Conversion) -> None:
    """Repair the global, input and KV scales, for a target that keeps them all."""
    _share_global_scales(conversion)
    if conversion.options.weight_only:
        has_nvfp4 = conversion.model.has_format(Nvfp4)
        what = "the input scales, and labelled the result W4A16" if has_nvfp4 else "the input scales"
        _drop(conversion, repairs.weight_only(conversion.model), what)
    faults = list(check_input_scales(conversion.model))
    guessed = repairs.with_largest_input_scales(conversion.model, [name for name, _ in faults])
    description = "Took the layer's largest input scale for absent or bad ones"
    _guess(conversion, guessed, [item for _, item in faults], description)
    model = conversion.model
    architecture = model.architecture
    layers_of_experts = [expert_group.matrices() for expert_group in architecture.expert_groups]
    for names in [*architecture.fused_sets(), *layers_of_experts]:
        matrices = model.select(names)
        has_only_some = len({matrix.input_scale is None for matrix in matrices}) > 1
        if has_only_some and all(isinstance(matrix.format, Nvfp4) for matrix in matrices):
            model = repairs.without_input_scales(model, names)
    _drop(conversion, model, "the input scales of modules that have only some")
    repair_kv_cache(conversion)
