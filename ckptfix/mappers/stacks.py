"""Cut stacked experts into the tensors that separate ones would have, in any dialect, and stack them again.

A family whose own layout is stacked has `fused.py` instead.
"""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ckptfix.findings import Finding, finding
from ckptfix.mappers.fused import stacked
from ckptfix.mappers.names import SIDE_PARTS
from ckptfix.models.blueprint import Blueprint
from ckptfix.models.spelling import Stack, is_by_rows
from ckptfix.storage import limits
from ckptfix.storage.arrays import Array, join_rows

STACKED_PROJECTIONS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
_STACKED = re.compile(rf"(.+\.experts)\.({'|'.join(STACKED_PROJECTIONS)})(?:[._](\w+))?")
_CODES = ("weight", "weight_packed")
_PARTS: dict[str | None, str] = {
    None: "weight",
    **{part.removeprefix("weight_"): part for part in (*_CODES, *SIDE_PARTS)},
}
_PARTS |= {part: part for part in (*_PARTS.values(), "bias")}


class CannotRewrite(Exception):
    """The repaired model has no form in its source's layout. The message says why."""


class Unstacked(NamedTuple):
    """A checkpoint's tensors with every expert by itself."""

    tensors: dict[str, Array]
    stacks: list[Stack]
    findings: list[Finding]


def _of_expert(array: Array, expert: int, by_rows: bool, roles: int) -> list[Array]:
    """One expert's share of a part, for each role. A single scale is every role's, and may be every expert's."""
    if math.prod(array.shape) == 1:
        return [array] * roles
    own = array[expert] if by_rows else array[expert].T
    if not own.shape or own.shape[0] % roles:
        return [own] * roles
    rows = own.shape[0] // roles
    return [own[role * rows : (role + 1) * rows] for role in range(roles)]


def _cut(stack: Stack, by_rows: bool) -> dict[str, Array]:
    pieces: dict[str, Array] = {}
    for part, array in stack.tensors.items():
        is_shared = part == "weight_shape" or array.shape[:1] != (stack.count,)
        for expert, names in enumerate(stack.piece_names(part)):
            own = [array] * len(names) if is_shared else _of_expert(array, expert, by_rows, len(names))
            pieces.update(zip(names, own, strict=True))
    return pieces


def _groups(tensors: Mapping[str, Array]) -> dict[str, dict[str, dict[str | None, str]]]:
    """The names of the stacks' tensors, by group, projection and part. The part is None where it is not known."""
    groups: dict[str, dict[str, dict[str | None, str]]] = {}
    for name in tensors:
        if ".experts." in name and (match := _STACKED.fullmatch(name)):
            groups.setdefault(match[1], {}).setdefault(match[2], {})[_PARTS.get(match[3])] = name
    return groups


def _orientations(group: str, codes: Mapping[str, Array], blueprint: Blueprint | None) -> tuple[bool, bool]:
    """Return whether each expert is [out, in] as it is stored, and whether it should be."""
    gate_up, down = (codes.get(f"{group}.{projection}") for projection in ("gate_up_proj", "down_proj"))
    stored = is_by_rows(gate_up.shape, down.shape) if gate_up and down else None
    if blueprint and f"{group}.down_proj" in blueprint.shapes:
        wanted = group not in blueprint.stacked_by_columns
    else:
        wanted = stored is not False
    return wanted if stored is None else stored, wanted


def unstack(tensors: Mapping[str, Array], blueprint: Blueprint | None) -> Unstacked:
    """Cut up every stack whose parts are known."""
    result = Unstacked(dict(tensors), [], [])
    for group, projections in _groups(tensors).items():
        codes = {
            f"{group}.{projection}": tensors[names[part]]
            for projection, names in projections.items()
            for part in _CODES
            if part in names and len(tensors[names[part]].shape) == 3 and tensors[names[part]].nbytes
        }
        has_known_parts = len(codes) == len(projections) and all(None not in names for names in projections.values())
        if not has_known_parts:
            continue
        is_read_by_rows, is_written_by_rows = _orientations(group, codes, blueprint)
        is_transposed = is_read_by_rows != is_written_by_rows
        if is_transposed:
            result.findings.append(finding("experts-transposed", [array.origin for array in codes.values()]))
        for projection, names in projections.items():
            count = codes[f"{group}.{projection}"].shape[0]
            limits.enforce(len(result.tensors) + count * len(names), limits.TENSORS, "tensors or more", group)
            parts = {str(part): name for part, name in names.items()}
            arrays = {part: result.tensors.pop(name) for part, name in parts.items()}
            stack = Stack(
                group=group, projection=projection, count=count, by_rows=is_written_by_rows, names=parts, tensors=arrays
            )
            pieces = _cut(stack, is_read_by_rows)
            result.tensors.update(pieces)
            result.stacks.append(stack if is_transposed else replace(stack, pieces=pieces))
    return result


def unstack_linears(tensors: dict[str, Array]) -> dict[str, Array]:
    """Cut up the stacks of whole linear layers that compressed-tensors packs, such as `experts.up_proj.weight`."""
    packed = {name: array for name, array in tensors.items() if "_proj." in name and _STACKED.fullmatch(name)}
    unstacked = unstack(packed, None)
    if not (packed and all(stack.by_rows for stack in unstacked.stacks)):  # Those are a family's own, misnamed.
        return tensors
    return {name: array for name, array in tensors.items() if name not in packed} | unstacked.tensors


def _are_alike(scalars: list[Array], has_data: bool) -> bool:
    first = scalars[0]
    return all(other is first or (has_data and np.array_equal(other.read(), first.read())) for other in scalars)


def _joined_scalars(stack: Stack, part: str, experts: list[list[Array]], has_data: bool) -> Array:
    """In the shape that the part was stored in, as far as the values allow."""
    stored = stack.tensors[part].shape if part in stack.tensors else ()
    flat = [piece for pieces in experts for piece in pieces]
    if math.prod(stored) == 1 and _are_alike(flat, has_data):
        return flat[0].reshaped(stored)
    if math.prod(stored) <= stack.count and all(_are_alike(pieces, has_data) for pieces in experts):
        scalars = stacked([pieces[0].reshaped(()) for pieces in experts])
        return scalars.reshaped(stored) if math.prod(stored) == stack.count else scalars
    return stacked([piece.reshaped(()) for piece in flat]).reshaped((stack.count, len(stack.roles)))


def _joined(stack: Stack, part: str, experts: list[list[Array]], has_data: bool) -> Array:
    flat = [piece for pieces in experts for piece in pieces]
    if part == "weight_shape":
        return stack.tensors.get(part, flat[0])
    if math.prod(flat[0].shape) == 1:
        return _joined_scalars(stack, part, experts, has_data)
    if len({(piece.dtype, piece.shape) for piece in flat}) > 1:
        raise CannotRewrite("its stacked experts would differ in format")
    whole = [join_rows(pieces[0], pieces[1], interleave=False) if pieces[1:] else pieces[0] for pieces in experts]
    return stacked([expert if stack.by_rows else expert.T for expert in whole])


def restack(tensors: Mapping[str, Array], stacks: Iterable[Stack], has_data: bool) -> dict[str, Array]:
    """Put the experts back in their stacks. One that is as it was read is the stored tensor again."""
    result = dict(tensors)
    for stack in stacks:
        for part in (*_CODES, *SIDE_PARTS, "bias"):
            if part == "bias" and part not in stack.tensors:
                continue
            names = stack.piece_names(part)
            pieces = {name: result.pop(name) for own in names for name in own if name in result}
            if not pieces:
                continue
            if len(pieces) < stack.count * len(stack.roles):
                raise CannotRewrite("its stacked experts would differ in format")
            usual = f"{stack.group}.{stack.projection}" + ("" if part == "weight" else f"_{part}")
            if all(stack.pieces.get(name) is piece for name, piece in pieces.items()):
                whole = stack.tensors[part]
            else:
                whole = _joined(stack, part, [[pieces[name] for name in own] for own in names], has_data)
            result[stack.names.get(part, usual)] = whole
    return result
