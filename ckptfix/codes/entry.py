"""The shape of one entry in the catalogue of finding codes."""

from dataclasses import dataclass
from typing import Literal

from ckptfix.remedies import Command, Remedy, as_remedy, by_converting

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True)
class Code:
    """One kind of finding, and the words for it."""

    name: str
    severity: Severity
    """The usual severity. A finding may lower or raise it to suit the deployment."""
    summary: str
    effect: str
    """What it would do when served."""
    remedy: Remedy | str
    repair: Literal["none", "automatic", "lossy"] = "none"
    """Whether `convert` fixes it: by itself, only with --allow-lossy, or not at all."""

    @property
    def fix(self) -> str:
        """The remedy as one line, with placeholders for the paths."""
        return as_remedy(self.remedy).text()


# A target that was asked for and failed is left out, so that `auto` finds one that serves.
CONVERT = by_converting("Run:", to=None)
CONVERT_ORIGINAL = Command("convert", {"force": True}, needs_original=True)
CONVERT_LOSSY = by_converting("Export the model again, or accept a guess:", allow_lossy=True)
EXPORT_AGAIN = "Download or export the checkpoint again."
CALIBRATE_INPUTS = by_converting("Drop the input scales with --weight-only, or calibrate them again:", recalibrate=True)
CALIBRATE_KV = by_converting("Calibrate the KV scales again:", recalibrate=True)
REPAIRS = {"none": "", "automatic": "Repairs it.", "lossy": "Repairs it with --allow-lossy, where a repair exists."}
