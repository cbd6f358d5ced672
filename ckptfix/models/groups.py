"""The groups of matrices that an engine lets differ in format, and the patterns that name them."""

import glob
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from math import prod
from os.path import commonprefix

from ckptfix.models.architecture import Slot
from ckptfix.models.model import Model

_BRACES = re.compile(r"([^{}]*)\{([^{}]*)\}([^{}]*)")


@dataclass(frozen=True)
class Group:
    """A linear layer, those that an engine fuses into one, or all the routed experts of a layer."""

    pattern: str
    slots: tuple[Slot, ...]

    @property
    def names(self) -> list[str]:
        return [slot.name for slot in self.slots]

    @property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(slot.module for slot in self.slots))

    def bytes_added(self, model: Model) -> int:
        """Return how much more it takes in bf16."""
        added = 0
        for matrix in model.select(self.names):
            stored = sum(part.nbytes for part in (matrix.codes, matrix.scales, matrix.zeros) if part)
            added += 2 * prod(matrix.shape) - stored
        return max(added, 0)

    def for_modelopt(self) -> list[str]:
        """Return the patterns for its quantizers in ModelOpt's `quant_cfg`."""
        start, own, end = _factored(list(map(_below_root, self.modules)))
        if len(own) > 1 and all(len(part) == 1 for part in own):
            own = [f"[{''.join(own)}]"]
        return [f"*{start}{part}{end}.*" for part in own]

    def for_llm_compressor(self) -> str:
        """Return its entry in llm-compressor's `ignore`."""
        start, own, end = _factored(list(map(_below_root, self.modules)))
        choices = f"({'|'.join(map(re.escape, own))})" if len(own) > 1 else ""
        return f"re:.*{re.escape(start)}{choices}{re.escape(end)}" + ("$" if self.slots[0].expert is None else r"\.")


def _below_root(module: str) -> str:
    """In a quantizer's memory the model may have another root than on disk."""
    return module[module.index(".") :] if "." in module else module


def _factored(names: list[str]) -> tuple[str, list[str], str]:
    """Return what the names start with, the part in which each differs, and what they end with."""
    start = commonprefix(names)  # noqa: RUF071
    end = commonprefix([name.removeprefix(start)[::-1] for name in names])[::-1]  # noqa: RUF071
    return start, [name.removeprefix(start).removesuffix(end) for name in names], end


def _pattern_of(modules: list[str]) -> str:
    """As in `model.layers.0.self_attn.{q,k,v}_proj`."""
    start, own, end = _factored(modules)
    return glob.escape(f"{start}{{{','.join(own)}}}{end}" if len(own) > 1 else start)


def groups_of(model: Model) -> list[Group]:
    """Return the model's groups, in the order of its matrices."""
    architecture = model.architecture
    leaders = {name: names[0] for names in architecture.fused_sets() for name in names}
    members: dict[str, list[Slot]] = {}
    for slot in model.slots():
        leader = leaders.get(slot.name, slot.name) if slot.expert is None else slot.module
        members.setdefault(leader, []).append(slot)
    groups = []
    for slots in members.values():
        modules = dict.fromkeys(slot.module for slot in slots)
        groups.append(Group(_pattern_of(list(map(architecture.stored_name, modules))), tuple(slots)))
    return groups


def restorable(model: Model) -> list[Group]:
    """Return the groups that were quantized. In a model that does not say which, any may have been."""
    groups = groups_of(model)
    return [group for group in groups if any(own.was_quantized for own in model.select(group.names))] or groups


def matching(model: Model, pattern: str) -> set[str]:
    """Return the matrices that a pattern names, or that lie in a module that it names. Raises re.error.

    It has the shell's wildcards and one pair of braces, or is a regular expression after `re:`.
    """
    expression = re.compile(pattern.removeprefix("re:")) if pattern.startswith("re:") else None
    braces = _BRACES.fullmatch(pattern)
    choices = [braces[1] + own + braces[3] for own in braces[2].split(",")] if braces else [pattern]

    def matches(name: str) -> bool:
        if expression:
            return bool(expression.match(name))
        return any(fnmatchcase(f"{name}.weight", f"{choice}.*") or fnmatchcase(name, choice) for choice in choices)

    return {name for name in model.matrices if matches(name) or matches(model.architecture.stored_name(name))}
