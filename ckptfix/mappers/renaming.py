"""Bring the tensors of a family that no file describes to transformers' names in memory, and note the way back."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache

from ckptfix.findings import Refusal, finding
from ckptfix.mappers.names import CODES, SIDE_PARTS
from ckptfix.models.architecture import Architecture
from ckptfix.models.blueprint import Blueprint
from ckptfix.models.inferred import stacks_of
from ckptfix.models.spelling import Spelling, Stack
from ckptfix.storage.arrays import Array

_NUMBERED_ROLES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_ROLE_OF = {number: role for role, number in _NUMBERED_ROLES.items()}
_NUMBERED = re.compile(r"(\.experts\.\d{1,6}\.)(w[123])(?=\.)")


def _out_of_wrapper(names: Iterable[str], blueprint: Blueprint) -> Callable[[str], str]:
    """A wrapper keeps its language model under a prefix of its own: that of the layers which have the embedding."""
    decoder, _, layers = blueprint.layers.rpartition(".")
    modules = {name.rpartition(".")[0] for name in names}
    prefixes = (stack.removesuffix(layers) for stack in stacks_of(names) if stack.endswith(f".{layers}"))
    embedding = blueprint.embedding.removeprefix(f"{decoder}.")
    prefix = next((prefix for prefix in prefixes if prefix + embedding in modules), f"{decoder}.")
    head = next((module for module in sorted(modules) if f".{module}".endswith(f".{blueprint.head}")), blueprint.head)

    def unwrapped(name: str) -> str:
        if name.startswith(f"{head}."):
            return blueprint.head + name.removeprefix(head)
        if name.startswith(prefix):
            return f"{decoder}.{name.removeprefix(prefix)}"
        return name.removeprefix("model.")  # Where transformers holds the towers in memory.

    return unwrapped


def _as_transformers_loads(blueprint: Blueprint) -> Callable[[str], str]:
    root = blueprint.layers.partition(".")[0]

    @cache
    def renamed(name: str) -> str:
        """A model may be saved without its outermost module, as GPT-2 is."""
        if name in blueprint.shapes:
            return name
        new = blueprint.renamed(name)
        is_rootless = f"{root}.{new}" in blueprint.shapes or f"{root}.{new}".startswith(f"{blueprint.layers}.")
        return f"{root}.{new}" if is_rootless and new not in blueprint.shapes else new

    def rename(name: str) -> str:
        """transformers has no names for a quantized matrix's parts, so they follow its weight's."""
        module, _, part = name.rpartition(".")
        if part in ("weight", "bias") or not (part in CODES or part in SIDE_PARTS or part == "scales"):
            return renamed(name)
        weight = renamed(f"{module}.weight")
        return weight.removesuffix("weight") + part if weight.endswith(".weight") else f"{weight}_{part}"

    return rename


def _modules_above(new: str, stored: str) -> Iterator[tuple[str, str]]:
    """Yield the modules above two names for as long as those end alike: `a.mlp` and `a.moe` for `a.mlp.gate`."""
    ours, theirs = new.split("."), stored.split(".")
    while len(ours) > 1 and len(theirs) > 1 and ours.pop() == theirs.pop():
        yield ".".join(ours), ".".join(theirs)


def _way_back(stored_names: Mapping[str, str]) -> dict[str, str]:
    """Map modules rather than tensors, so that a tensor which a repair adds has a name too."""
    names: dict[str, str] = {}
    spelling = Spelling(names)
    for new, stored in stored_names.items():
        for module, stored_module in _modules_above(new, stored):
            names.setdefault(module, stored_module)
    exceptions = {new: stored for new, stored in stored_names.items() if spelling.stored_name(new) != stored}
    return names | exceptions


def rename_tensors(
    tensors: Mapping[str, Array], blueprint: Blueprint | None, is_wrapped: bool
) -> tuple[dict[str, Array], Spelling]:
    """Return the tensors under the model's names, in which an expert's matrices are gate, up and down."""
    stored_names = {name: name for name in tensors}
    if blueprint:
        unwrapped = _out_of_wrapper(tensors, blueprint) if is_wrapped else str
        rename = _as_transformers_loads(blueprint)
        stored_names = {}
        for name in tensors:
            if (other := stored_names.setdefault(rename(unwrapped(name)), name)) != name:
                raise Refusal(finding("tensor-ambiguous", (other, name)))
    is_renamed = any(new != stored for new, stored in stored_names.items())
    renamed = {}
    roles = {}
    for name, stored in stored_names.items():
        if number := _NUMBERED.search(name):
            name = _NUMBERED.sub(rf"\g<1>{_ROLE_OF[number[2]]}", name)
            roles = _NUMBERED_ROLES
        renamed[name] = tensors[stored]
    return renamed, Spelling(_way_back(stored_names) if is_renamed else {}, roles)


def as_transformers_saves(architecture: Architecture) -> Architecture:
    """Quantizers part and rename experts in ways that only their own loaders know. Dense ones must go back."""
    blueprint, spelling = architecture.blueprint, architecture.spelling
    if not (blueprint and spelling):
        return architecture
    names, roles, stacks = dict(spelling.names), spelling.roles, list(spelling.stacks)
    stacked_groups = {stack.group for stack in stacks}
    for group in architecture.expert_groups:
        gate_up, down = (f"{group.name}.{projection}" for projection in ("gate_up_proj", "down_proj"))
        if gate_up not in blueprint.shapes:
            continue
        saved = blueprint.saved_name(down)
        if "*" in saved:
            roles = _NUMBERED_ROLES if ".w2." in saved else {}
            continue
        parent = group.name.rpartition(".")[0]
        for name in (gate_up, down):
            inner = blueprint.saved_name(name).removeprefix(parent)
            names.setdefault(name, spelling.stored_name(parent) + inner if inner.startswith(".") else name)
            if group.name not in stacked_groups:
                by_rows = group.name not in blueprint.stacked_by_columns
                projection = name.rpartition(".")[2]
                stacks.append(Stack(group=group.name, projection=projection, count=group.count, by_rows=by_rows))
    return replace(architecture, spelling=Spelling(names, roles, tuple(stacks)))
