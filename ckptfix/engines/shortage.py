"""A way in which a model can fail to fit its card, as a rule that `explain` and `--ignore` take."""

from dataclasses import dataclass

from ckptfix.codes import CODES
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.interface import RuleDescription
from ckptfix.engines.workaround import Workaround
from ckptfix.findings import Finding, finding
from ckptfix.remedies import Remedy
from ckptfix.units import format_memory


@dataclass(frozen=True)
class Shortage:
    """One rule about memory. It is met by the model as a whole, and not by a class of modules."""

    name: str
    summary: str
    code: str = "context-does-not-fit"

    def describe(self, releases: str, evidence: str) -> RuleDescription:
        """Put the rule in words that hold for any checkpoint."""
        entry = CODES[self.code]
        return RuleDescription(
            name=self.name,
            code=self.code,
            severity=entry.severity,
            summary=self.summary,
            fix=entry.fix,
            releases=releases,
            evidence=evidence,
        )

    def of_weights(self, weight_bytes: int, granted_bytes: int, deployment: Deployment, fix: Remedy | None) -> Finding:
        """Make the error for weights that leave no room on the card."""
        detail = (
            f"The weights take {format_memory(weight_bytes)} on each GPU at TP {deployment.tp}. "
            f"{deployment.engine_title} may use {format_memory(granted_bytes)} of the {deployment.card.name}, and "
            "needs some for its work and a cache."
        )
        return finding(self.code, ("--gpu", "--tp"), detail, fix=fix, evidence="source", rule=self.name)

    def avoided_by(self, workaround: Workaround, detail: str, deployment: Deployment) -> Finding:
        """Make the finding for what other flags would fit. It is an error only in the user's own command."""
        return finding(
            self.code,
            workaround.flags,
            detail,
            severity="error" if deployment.has_users_command else "warning",
            fix=f"Serve {workaround.describe()}.",
            evidence="source",
            rule=self.name,
        )
