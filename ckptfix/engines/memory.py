"""What the engines' estimates of GPU memory share: the weights on the fullest rank, and the ways not to fit."""

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Protocol

from ckptfix.codes import CODES
from ckptfix.engines.deployment import Deployment, Workaround
from ckptfix.engines.rules import Case, RuleDescription
from ckptfix.engines.settings import EngineSettings
from ckptfix.findings import Finding, finding
from ckptfix.formats.schemes import ceil_div
from ckptfix.models.model import Matrix
from ckptfix.remedies import Remedy
from ckptfix.units import format_memory


@dataclass(frozen=True, kw_only=True)
class Memory:
    """An estimate of what the fullest GPU holds. The figures that depend on its size are None where that is unknown."""

    fits: bool | None = None
    """Whether the weights leave room to serve at all."""
    weight_bytes: int
    gpu_bytes: int | None = None
    engine_bytes: int | None = None
    """What the engine needs for its own work."""
    cache_bytes: int | None = None
    """What is then left for keys, values and Mamba's state."""
    context_length: int | None = None
    """The longest request that the server is set to take."""
    request_bytes: int | None = None
    """The part of the cache that one such request takes."""
    context_tokens: int | None = None
    """The longest request that the cache would hold."""


class Budget(Protocol):
    """How an engine divides the fullest GPU."""

    @property
    def granted_bytes(self) -> int:
        """The part of the GPU that the engine allows itself."""

    def summary(self) -> Memory:
        """Return the figures that reports give."""

    def shortages(self, ignored: Container[str]) -> Iterator[tuple[Finding, Workaround]]:
        """Where the weights fit, yield what else does not, and the flags with which it does."""


@dataclass(frozen=True)
class Shortage:
    """One rule about memory. It is met by the model as a whole, and not by a class of modules."""

    name: str
    summary: str
    code: str = "context-does-not-fit"

    def describe(self, releases: str) -> RuleDescription:
        """Put the rule in words that hold for any checkpoint."""
        entry = CODES[self.code]
        return RuleDescription(
            name=self.name,
            code=self.code,
            severity=entry.severity,
            summary=self.summary,
            fix=entry.fix,
            releases=releases,
            evidence="read in the source; the estimate is measured on a GPU",
        )

    def of_weights(self, weight_bytes: int, granted_bytes: int, deployment: Deployment, fix: Remedy | None) -> Finding:
        """Make the error for weights that leave no room on the GPU."""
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


def bytes_of_a_weight(matrix: Matrix, settings: EngineSettings) -> float:
    """Return what one weight takes in its stored format, with its part of the scales."""
    if matrix.is_dense:
        return settings.value_bytes
    parts = (part for part in (matrix.codes, matrix.scales, matrix.zeros) if part)
    return sum(part.nbytes for part in parts) / max(1, prod(matrix.shape))


def weight_bytes(settings: EngineSettings, cases: Iterable[Case], held: Callable[[Case], float]) -> int:
    """Add up the layers, which pipeline stages share out, and the two ends of the model, which they do not.

    `held` gives the bytes of all the modules of one class, as the engine's kernels pad them.
    """
    model, architecture = settings.model, settings.model.architecture
    layers = sum(array.nbytes for name, array in model.tensors.items() if not name.startswith("mtp."))
    layers += sum(model.matrices[slot.name].codes.nbytes for slot in model.slots("tower")) // settings.deployment.tp
    embedding = model.matrices[architecture.embedding]
    ends = [prod(embedding.shape) * bytes_of_a_weight(embedding, settings) / settings.attention_ranks]
    for case in cases:
        if case.traits.kind == "lm_head":
            ends.append(held(case))
        elif case.traits.kind not in ("embedding", "tower"):
            layers += round(held(case))
    total = layers / settings.stages + (sum(ends) if settings.stages == 1 else max(ends))
    return max(0, round(total) - settings.offloaded_bytes)


def expert_bytes(case: Case, weights: int, size: float) -> float:
    """Return the bytes of a class of experts that are dealt out among ranks, each with this many weights of a size."""
    groups = map(case.model.architecture.expert_group, case.module_class.modules)
    experts = sum(ceil_div(group.count, case.settings.expert_parallel_size) for group in groups)
    biases = sum(matrix.shape[0] for matrix in case.matrices if matrix.bias) * case.settings.value_bytes
    return experts * (size * weights + biases)
