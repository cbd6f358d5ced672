"""--restore: take modules from the reference, in bf16."""

import re
from collections.abc import Sequence

from ckptfix.findings import Refusal, finding, usage_error
from ckptfix.formats.schemes import Dense
from ckptfix.models.groups import Group, matching, restorable
from ckptfix.models.model import Matrix, Model
from ckptfix.remedies import by_converting
from ckptfix.storage.arrays import cast
from ckptfix.targets.conversion import Conversion, Unsuitable
from ckptfix.validators.reference import as_donor


def _named_by(model: Model, pattern: str, groups: list[Group]) -> set[str]:
    fix = "Take a pattern from the ranking of: ckptfix verify CKPT --reference REF"
    try:
        names = matching(model, pattern)
    except re.error as error:
        raise usage_error("--restore", f"--restore {pattern[:100]} is no regular expression: {error}.", fix) from None
    if all(names.isdisjoint(group.names) for group in groups):
        raise usage_error("--restore", f"--restore {pattern[:100]} matches no quantized module.", fix)
    return names


def _chosen(model: Model, patterns: Sequence[str]) -> list[str]:
    """Return the quantized matrices that the patterns name. Raises Refusal where those are part of a group."""
    groups = restorable(model)
    named = set().union(*(_named_by(model, pattern, groups) for pattern in patterns))
    groups = [group for group in groups if named.intersection(group.names)]
    if split := [group.pattern for group in groups if not named.issuperset(group.names)]:
        fix = by_converting("Restore the whole of each:", restore=split)
        raise Refusal(finding("restore-splits-module", split, fix=fix))
    return [name for group in groups for name in group.names]


def _in_place_of(ours: Matrix, theirs: Matrix) -> Matrix:
    bias = cast(theirs.bias, ours.bias.dtype) if ours.bias and theirs.bias else ours.bias
    return Matrix(
        Dense("BF16"), theirs.decoded("BF16"), bias=bias, earlier_formats=theirs.history if theirs.was_quantized else ()
    )


def restore(conversion: Conversion, reference: Model | None) -> None:
    """Put the reference's weights in the modules that --restore names."""
    if reference is None:
        raise usage_error("--restore", "--restore needs a --reference that has weights.", "Name the bf16 model.")
    model = conversion.model
    names = _chosen(model, conversion.options.restore)
    donor = as_donor(model, reference, conversion.context.team, conversion.context.progress)
    if absent := [name for name in names if name not in donor.matrices]:
        raise usage_error("--restore", f"The reference has no {absent[0]}.", "Narrow the pattern.")
    restored = model.with_matrices({name: _in_place_of(model.matrices[name], donor.matrices[name]) for name in names})
    count = len({model.architecture.matrices[name].module for name in names})
    conversion.apply(restored, "from-reference", f"Took {count} module{'s' * (count != 1)} from the reference, in bf16")
    conversion.restored = names


def require_mix_kept(conversion: Conversion) -> None:
    """Raise Unsuitable if the target has quantized them again, or if `auto` has come down to dequantizing the rest."""
    if not all(matrix.is_dense for matrix in conversion.model.select(conversion.restored)):
        raise Unsuitable("it would quantize the restored modules again")
    restored = set(conversion.restored)
    has_others = any(
        not (matrix.is_dense or name in restored) for name, matrix in conversion.source.model.matrices.items()
    )
    if has_others and (conversion.options.to, conversion.target) == ("auto", "bf16"):
        raise Unsuitable("it would dequantize the modules that are not restored")
