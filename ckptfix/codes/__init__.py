"""Every finding code. `ckptfix explain` and docs/codes.md are both made from this catalogue."""

from ckptfix.codes import behaviour, checkpoint, engine, files, operation, reference, trial
from ckptfix.codes.entry import Code, Severity

__all__ = ["CODES", "GROUPS", "Code", "Severity"]

GROUPS: dict[str, tuple[Code, ...]] = {
    "Files": files.FILES,
    "Names and shapes": checkpoint.NAMES,
    "Values": checkpoint.VALUES,
    "Config": checkpoint.CONFIG,
    "Against a reference": reference.REFERENCE,
    "Engine": engine.ENGINE,
    "Behaviour": behaviour.BEHAVIOUR,
    "Trial": trial.TRIAL,
    "Running ckptfix": operation.OPERATION,
}
CODES = {code.name: code for group in GROUPS.values() for code in group}
