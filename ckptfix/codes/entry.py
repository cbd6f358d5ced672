"""The shape of one entry in the catalogue of finding codes."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True)
class Code:
    name: str
    severity: Severity
    """The usual severity. A finding may lower or raise it to suit the deployment."""
    summary: str
    effect: str
    """What it would do when served."""
    fix: str
    repair: Literal["none", "automatic", "lossy"] = "none"
    """Whether `convert` mends it: by itself, only with --allow-lossy, or not at all."""


CONVERT = "Run: ckptfix convert SRC DST"
CONVERT_LOSSY = "Export the model again, or accept a guess: ckptfix convert SRC DST --allow-lossy"
EXPORT_AGAIN = "Download or export the checkpoint again."
REPAIRS = {"none": "", "automatic": "Repairs it.", "lossy": "Repairs it with --allow-lossy, where a repair exists."}
