"""Findings as a manifest holds them."""

from dataclasses import fields, replace
from typing import TypeVar

from ckptfix.findings import Finding
from ckptfix.remedies import Command, Remedy
from ckptfix.reports import plain
from ckptfix.storage.documents import Document
from ckptfix.storage.manifest import Manifest

Value = TypeVar("Value")
# 0.1.0 kept no list of guesses, and these words mark them among its findings.
_FIRST_RELEASES_GUESS = "convert repaired it by a guess."


def stored_finding(item: Finding) -> Document:
    """Return a finding with no paths in its remedy, since replicas mount DST in different places."""
    stored = {name: value for name, value in plain(item).items() if name != "command"}
    return {**stored, "remedy": plain(item.remedy)} if item.remedy and item.remedy.command else stored


def restored_finding(stored: Document) -> Finding:
    """Undo `stored_finding`."""
    item = rebuilt(Finding, stored, where=tuple(stored["where"]), command=None, remedy=None)
    if not (remedy := stored.get("remedy")):
        return item.with_remedy(item.fix)
    command = rebuilt(Command, remedy["command"])
    command = replace(command, options=tuple(command.options), without=tuple(command.without))
    return replace(item, remedy=Remedy(remedy["prose"], command, tuple(remedy["choices"])))


def rebuilt(kind: type[Value], stored: Document, **others: object) -> Value:
    """Build a dataclass from its stored fields, less any that a later release has added."""
    return kind(**{item.name: stored[item.name] for item in fields(kind) if item.name in stored} | others)  # type: ignore[arg-type]


def guessed_repairs(manifest: Manifest | None) -> list[Finding]:
    """Return the warnings of values that were guessed on the way to this output."""
    if manifest is None:
        return []
    in_first_release = [item for item in manifest.result["findings"] if item["fix"] == _FIRST_RELEASES_GUESS]
    return list(map(restored_finding, manifest.result.get("guessed_repairs", in_first_release)))
