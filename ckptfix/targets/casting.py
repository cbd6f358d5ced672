"""The step from MXFP4 to NVFP4, which every NVFP4 target takes first."""

from functools import partial

from ckptfix.findings import finding
from ckptfix.formats.schemes import Mxfp4
from ckptfix.models.model import Model
from ckptfix.targets.conversion import Conversion
from ckptfix.targets.side_scales import drop_other_activations
from ckptfix.transforms.mxfp4_cast import ExponentRange, as_nvfp4, exponent_range
from ckptfix.validators.difference import measure


def _sets(model: Model) -> list[list[str]]:
    """The MXFP4 matrices, with those together that must share a global scale."""
    names = [name for name, matrix in model.matrices.items() if matrix.format == Mxfp4()]
    chosen = set(names)
    fused = [members for members in model.architecture.fused_sets() if chosen.issuperset(members)] if names else []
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
    stored = [scales.origin for name in names if (scales := source.matrices[name].scales)]
    fault = finding("scale-range-exceeded", stored, detail)
    conversion.notes.append(fault.with_remedy("convert rounded them, as --allow-lossy allows."))
    conversion.guesses.append(fault)


def cast_mxfp4(conversion: Conversion) -> None:
    """Give the MXFP4 matrices NVFP4's scales. That is exact, unless their exponents span too much."""
    if not (sets := _sets(conversion.model)):
        return
    drop_other_activations(conversion)
    model = cast = conversion.model

    def range_of(names: list[str]) -> ExponentRange:
        return exponent_range([model.matrices[name] for name in names]) if model.has_data else ExponentRange()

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
