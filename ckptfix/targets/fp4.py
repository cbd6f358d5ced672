"""Steps of the targets that keep ModelOpt's formats: modelopt, nvfp4, cutlass, and marlin from NVFP4."""

from functools import partial

from ckptfix.findings import finding
from ckptfix.formats.schemes import FP8_BY_BLOCK, FP8_BY_CHANNEL, Fp8, Mxfp4, Mxfp8, Nvfp4
from ckptfix.models.architecture import Slot
from ckptfix.models.model import Matrix, Model
from ckptfix.storage.arrays import scalar
from ckptfix.targets import shaping
from ckptfix.targets.conversion import Conversion, Unsuitable, describe_experts, require_plain_model
from ckptfix.targets.side_scales import drop_other_activations, repair_side_scales
from ckptfix.transforms import recoding
from ckptfix.transforms.recoding import ExponentRange, as_nvfp4, exponent_range
from ckptfix.validators.difference import measure

_DYNAMIC_FORMS = {(FP8_BY_CHANNEL, "fp8", None), (FP8_BY_BLOCK, None, None), (Mxfp8(), "mxfp8", None)}
_REGROUPED = "Repeated block scales, for groups of 16"


def _sets(model: Model) -> list[list[str]]:
    """The MXFP4 matrices, with those together that must share a global scale."""
    names = [name for name, matrix in model.matrices.items() if matrix.format == Mxfp4()]
    if not names:
        return []
    chosen = set(names)
    fused = [members for members in model.architecture.fused_sets() if chosen.issuperset(members)]
    taken = {name for members in fused for name in members}
    return fused + [[name] for name in names if name not in taken]


def _ask_consent(conversion: Conversion, cast: Model, names: list[str]) -> None:
    source = conversion.model

    def error_of(name: str) -> float:
        return measure(source.architecture.matrices[name], cast.matrices[name], source.matrices[name]).relative_error

    worst = max(conversion.context.team.map(error_of, names))
    detail = (
        f"The exponents of {len(names):,} MXFP4 matrices span more than NVFP4's block scales can hold. "
        f"The cast adds a relative error of up to {worst:.2g}."
    )
    stored = [matrix.scales.origin for matrix in source.select(names) if matrix.scales]
    fix = "convert rounded them, as --allow-lossy allows."
    conversion.notes.append(finding("scale-range-exceeded", stored, detail, fix=fix))
    conversion.guesses.append(finding("scale-range-exceeded", stored, detail))


def cast_mxfp4(conversion: Conversion) -> None:
    """Give the MXFP4 matrices NVFP4's scales. That is exact, unless their exponents span too much."""
    if not (sets := _sets(conversion.model)):
        return
    drop_other_activations(conversion)
    model = cast = conversion.model

    def range_of(names: list[str]) -> ExponentRange:
        return exponent_range(model.select(names)) if model.has_data else ExponentRange()

    by_range: dict[ExponentRange, list[str]] = {}
    for names, exponents in zip(sets, conversion.context.team.map(range_of, sets), strict=True):
        by_range.setdefault(exponents, []).extend(names)
    for exponents, names in by_range.items():
        cast = cast.mapped_fused(partial(as_nvfp4, exponents), names)
    description = "Cast MXFP4 to NVFP4, keeping the codes and repeating each scale"
    if rounded := [name for exponents, names in by_range.items() if not exponents.fits for name in names]:
        _ask_consent(conversion, cast, rounded)
        description += ", but for blocks too small for its scales"
    conversion.apply(cast, "cast", description, "lossy" if rounded else "exact")


def _loadable(matrices: list[Matrix], group: int, any_fp8: bool) -> list[Matrix] | None:
    """Return one module's matrices as the engine takes them: NVFP4 in its group size, or FP8 with input scales.

    With `any_fp8`, those stay too that ModelOpt has a label for: FP8 by channel or by block, and MXFP8.
    """
    if all(isinstance(matrix.format, Nvfp4) for matrix in matrices):
        return [recoding.regrouped(matrix, group) for matrix in matrices]
    if all(matrix.format == Fp8() and matrix.input_scale for matrix in matrices):
        return matrices
    forms = {(matrix.format, matrix.input_format, matrix.input_scale) for matrix in matrices}
    return matrices if any_fp8 and len(forms) == 1 and forms <= _DYNAMIC_FORMS else None


def _fp8_halves_differ(model: Model, names: list[str]) -> bool:
    pairs = [model.select(unit) for unit in model.units(names) if len(unit) == 2]
    scales = [[half.global_scale for half in pair if half.format == Fp8()] for pair in pairs]
    return model.has_data and any(len({scalar(scale) for scale in pair if scale}) > 1 for pair in scales)


def keep_formats(conversion: Conversion, sizes: shaping.Sizes, for_plugin: bool) -> None:
    """Repair the scales, dequantize the modules that the engine or the plugin cannot take as they are, and pad."""
    drop_other_activations(conversion)
    repair_side_scales(conversion)
    group = conversion.requirements.nvfp4_group

    def fit(slots: list[Slot], matrices: list[Matrix], share: int) -> list[Matrix] | None:
        return _loadable(matrices, group, not for_plugin) if share % group == 0 else None

    changes: dict[str, Matrix] = {}
    for expert_group in conversion.model.architecture.expert_groups:
        names = expert_group.matrices()
        loadable = _loadable(conversion.model.select(names), group, not for_plugin)
        if loadable and not _fp8_halves_differ(conversion.model, names):
            changes.update(zip(names, loadable, strict=True))
        else:
            shaping.dequantize(conversion, names)
    conversion.apply(conversion.model.with_matrices(changes), "linears", _REGROUPED)
    shaping.fit_linears(conversion, sizes, fit, _REGROUPED, keeps_embedding=not for_plugin)
    shaping.pad_to(conversion, sizes)


def prepare_for_plugin(conversion: Conversion, accepts: str = "NVFP4") -> None:
    """Bring NVFP4 experts to the sizes of Marlin's tiles. `accepts` names the target's formats in a refusal."""
    require_plain_model(conversion)
    cast_mxfp4(conversion)
    model = conversion.model
    group = conversion.requirements.nvfp4_group
    experts = [matrix for matrix in model.served_experts() if not matrix.is_dense]  # The rest are left to the engine.
    if not experts or not all(isinstance(matrix.format, Nvfp4) for matrix in experts):
        raise Unsuitable(f"it holds {accepts} experts, and these are {describe_experts(conversion)}")
    for expert_group in model.architecture.expert_groups:  # The plugin has no FP8 experts, which an MTP layer may be.
        if not all(isinstance(model.matrices[name].format, Nvfp4) for name in expert_group.matrices()):
            shaping.dequantize(conversion, expert_group.matrices())
    keep_formats(conversion, shaping.marlin_sizes(conversion, group, linear_share=group), for_plugin=True)
