"""Say what a wrong module does: by where it is wrong, or by a fault that gives its outputs when we make it too."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ckptfix.context import Team
from ckptfix.forward.arithmetic import EXACT
from ckptfix.forward.isolated import IsolatedRunner, Module
from ckptfix.models.architecture import ROW_PARALLEL_ROLES
from ckptfix.models.model import Matrix, Model, scaled
from ckptfix.trials.answers import relative_errors
from ckptfix.trials.comparison import BF16_LIMIT, SIZE_OF_OUTPUTS, Check, ModuleComparison
from ckptfix.trials.inputs import TrialInputs

SCALES_RUIN_IT = "The checkpoint's own scales"
"""How the one diagnosis starts that no other kernel would mend."""
SHORT_WINDOW = "When decoding, its sliding window holds one token fewer than the config says."
"""The one diagnosis of a module that passes."""
_OVERFLOW = 1e3
_LEAST_RANK_FAULT = 0.02
_Changes = Callable[[], dict[str, Matrix]]


class Fit(NamedTuple):
    """How well a change to our outputs explains the engine's."""

    share: float
    """How much of the change the engine's outputs have: 1 where they have all of it."""
    size: float
    residual: float


def _fit(comparison: ModuleComparison, change: torch.Tensor, is_scaled: bool = False) -> Fit:
    """On the short prompt. `is_scaled` lets the engine have any multiple of the change."""
    wanted, found = comparison.wanted[comparison.short], comparison.found[comparison.short]
    weights = wanted.double().square().sum(1, keepdim=True).clamp_min(1e-30).reciprocal()
    share = float(((found - wanted) * change * weights).sum() / (change.square() * weights).sum().clamp_min(1e-30))
    residual = relative_errors(found - (share if is_scaled else 1) * change, wanted).median()
    return Fit(share, float(relative_errors(wanted + change, wanted).median()), float(residual))


def _explains(comparison: ModuleComparison, fit: Fit) -> bool:
    short = comparison.check("", comparison.short)
    return fit.residual <= max(short.limit, short.error / 5) and fit.residual < 0.8 * short.error


def _by_position(comparison: ModuleComparison) -> str | None:
    if comparison.module.layer is None:
        return None
    stretches = list(comparison.stretches())
    wrong = [start for start, check in stretches if check.is_over]
    after_long, after_short = comparison.decoding()
    if not wrong and (after_long.is_over or after_short.is_over):
        return "It is right for prompts, and wrong when decoding."
    if not wrong or comparison.module.is_by_token or stretches[0][1].is_over:
        is_right_when_short = not comparison.check("", comparison.short).is_over
        is_all = len(wrong) == len(stretches)
        return "It is right for a short prompt, and wrong in a large batch." if is_right_when_short and is_all else None
    is_off = (comparison.errors > 3 * comparison.limits)[: comparison.lengths.long].float()
    crowded = is_off.bool() & (torch.nn.functional.pad(is_off, (0, 15)).unfold(0, 16, 1).sum(1) >= 4)
    first = int(crowded.nonzero()[0]) if crowded.any() else wrong[0]
    return f"It is right up to about position {first:,}, and wrong after it, as with too short a window."


def _by_expert(comparison: ModuleComparison) -> str | None:
    """Take out the tokens of the worst expert, until the rest are right."""
    if (routing := comparison.answer.routing) is None:
        return None
    suspects = {expert for expert, check in comparison.by_expert().items() if check.is_over}
    rest = torch.ones(len(routing.chosen), dtype=torch.bool)
    wrong: list[int] = []
    while len(wrong) <= len(comparison.expert_rows) // 4:
        groups = {expert: rows[rest[rows]] for expert, rows in comparison.expert_rows.items() if expert in suspects}
        checks = {expert: comparison.check("", rows) for expert, rows in groups.items() if len(rows)}
        if not (over := [expert for expert, check in checks.items() if check.is_over]):
            others = comparison.check("", rest) if wrong and rest.sum() >= 16 else None
            # Where all tokens are near their limit, some expert's are over it by chance.
            if (
                not others
                or others.is_over
                or others.error > min(comparison.by_expert()[own].error for own in wrong) / 3
            ):
                return None
            names = ", ".join(map(str, sorted(wrong)))
            return f"Only the tokens of expert{'s' * (len(wrong) > 1)} {names} are wrong."
        wrong.append(max(over, key=lambda expert: checks[expert].error))
        rest &= ~(routing.chosen == wrong[-1]).any(1)
    return None


@dataclass
class Diagnoser:
    """Makes faults in our own modules. Their outputs are kept, for each engine that a search starts."""

    model: Model
    inputs: TrialInputs
    ranks: int
    expert_ranks: int
    """Among how many the experts are dealt out whole, under expert parallelism; else 1."""
    team: Team
    _outputs: dict[tuple[Module, str], torch.Tensor] = field(default_factory=dict)

    def _change(self, comparison: ModuleComparison, fault: str, changes: _Changes) -> torch.Tensor:
        """Return what the fault adds to our outputs for the short prompt."""
        module = comparison.module
        if (module, fault) not in self._outputs:
            runner = IsolatedRunner(self.model.with_matrices(changes()), self.team, [EXACT])
            rows = {module: self.inputs.compared_rows(module)[1:]}
            outputs = runner.outputs(rows, [*self.inputs.rows, *self.inputs.idle])
            self._outputs[module, fault] = outputs[module].values[0]
        return self._outputs[module, fault] - comparison.answer.exact[comparison.short]

    def _names(self, module: Module, is_wanted: Callable[[str], bool] = bool) -> list[str]:
        slots = self.model.architecture.matrices
        return [name for name in module.matrices if slots[name].kind != "router" and is_wanted(slots[name].role)]

    def _without_biases(self, names: list[str]) -> dict[str, Matrix]:
        zeroed = {name: self.model.matrices[name] for name in names}
        return {name: replace(own, bias=scaled(own, np.zeros(own.shape[0], "f4")).bias) for name, own in zeroed.items()}

    def _bias_faults(self, module: Module) -> Iterator[tuple[str, _Changes]]:
        biased = [name for name in self._names(module) if self.model.matrices[name].bias]
        last = [name for name in biased if name.endswith(ROW_PARALLEL_ROLES)]
        if biased:
            yield "It leaves out the biases.", partial(self._without_biases, biased)
        if last and last != biased:
            first = [name for name in biased if not name.endswith(ROW_PARALLEL_ROLES)]
            role = last[0].rpartition(".")[2]
            yield f"It leaves out the bias of {role}.", partial(self._without_biases, last)
            yield f"It leaves out the biases before {role}.", partial(self._without_biases, first)

    def _exchanges(self, module: Module) -> Iterator[tuple[str, _Changes]]:
        matrices = self.model.matrices
        gates = self._names(module, "gate_proj".__eq__)
        routed = [name for name in gates if self.model.architecture.matrices[name].expert is not None]
        pairs = {gate: gate.removesuffix("gate_proj") + "up_proj" for gate in routed or gates}
        if pairs and all(up in matrices for up in pairs.values()):
            others = pairs | {up: gate for gate, up in pairs.items()}
            yield "It has gate and up exchanged.", lambda: {name: matrices[other] for name, other in others.items()}

    def _without_rank(self, module: Module, rank: int) -> dict[str, Matrix]:
        """A rank has a slice of the last projection's inputs, or some whole experts."""
        changes = {}
        for name in self._names(module, ROW_PARALLEL_ROLES.__contains__):
            matrix, slot = self.model.matrices[name], self.model.architecture.matrices[name]
            if slot.expert is None or self.expert_ranks == 1:
                owners = np.arange(matrix.shape[1]) * self.ranks // matrix.shape[1]
                changes[name] = scaled(matrix, columns=(owners != rank).astype("f4"))
            elif slot.expert * self.ranks // self.model.architecture.expert_group(slot.module).count == rank:
                changes[name] = scaled(matrix, np.zeros(matrix.shape[0], "f4"))
        return changes

    def _by_rank(self, comparison: ModuleComparison) -> str | None:
        if self.ranks == 1 or not self._names(comparison.module, ROW_PARALLEL_ROLES.__contains__):
            return None
        without = [partial(self._without_rank, comparison.module, rank) for rank in range(self.ranks)]
        parts = torch.stack([-self._change(comparison, f"rank {rank}", own) for rank, own in enumerate(without)], -1)
        wanted = comparison.wanted[comparison.short]
        sizes = wanted.norm(dim=1, keepdim=True).clamp_min(1e-20)
        misses = (comparison.found[comparison.short] - wanted) / sizes
        excess = torch.linalg.lstsq((parts / sizes[..., None]).flatten(0, 1), misses.reshape(-1, 1)).solution[:, 0]
        (most, next_most), (rank, _) = excess.abs().topk(2)
        has_two_parts = (
            parts.flatten(0, 1).norm(dim=0) > wanted.norm() / 100
        ).sum() > 1  # A rank may hold only padding.
        if most < _LEAST_RANK_FAULT or next_most > most / 3 or not has_two_parts:
            return None
        return f"The part that rank {int(rank)} adds is wrong, and the other ranks' are right."

    def _by_factor(self, comparison: ModuleComparison) -> str | None:
        module = comparison.module
        whole = _fit(comparison, comparison.wanted[comparison.short], is_scaled=True)
        has_only_wrong_size = comparison.worst.tokens == SIZE_OF_OUTPUTS
        routed = [name for name in self._names(module, "down_proj".__eq__) if ".experts." in name]
        if routed and routed != self._names(module, "down_proj".__eq__):

            def without_experts() -> dict[str, Matrix]:
                matrices = self.model.matrices
                return {name: scaled(matrices[name], np.zeros(matrices[name].shape[0], "f4")) for name in routed}

            fit = _fit(comparison, -self._change(comparison, "no experts", without_experts), is_scaled=True)
            if fit.residual < whole.residual and (has_only_wrong_size or _explains(comparison, fit)):
                return f"The routed experts' part is {max(1 + fit.share, 0):.3g} times what it should be."
        if has_only_wrong_size or _explains(comparison, whole):
            return f"Its output is {round(comparison.factor, 4) + 0:.3g} times what it should be."
        return None

    def _by_making_faults(self, comparison: ModuleComparison) -> str | None:
        faults = (*self._bias_faults(comparison.module), *self._exchanges(comparison.module))
        fits = {fault: _fit(comparison, self._change(comparison, fault, changes)) for fault, changes in faults}
        best = min(fits, key=lambda fault: fits[fault].residual, default=None)
        error = comparison.check("", comparison.short).error
        return best if best and abs(fits[best].share - 1) < 0.2 and fits[best].residual < 0.75 * error else None

    def with_shorter_window(self, comparison: ModuleComparison) -> ModuleComparison | None:
        """Return the comparison with one token less in the window when decoding, if that is what the engine has."""
        module, answer = comparison.module, comparison.answer
        if module.kind != "attention" or not any(check.is_over for check in comparison.decoding()):
            return None
        runner = IsolatedRunner(self.model, self.team, [EXACT])
        idle = [*self.inputs.rows, *self.inputs.idle]
        outputs = runner.outputs({module: self.inputs.rows[module]}, idle, shortens_windows=True)
        change = outputs[module].values[0] - answer.exact
        long, _, steps = comparison.lengths
        change[:long] = change[long + steps : -steps] = 0
        rounded = [(arithmetic, values + change) for arithmetic, values in answer.rounded]
        shorter = replace(comparison, answer=replace(answer, exact=answer.exact + change, rounded=rounded))
        return None if any(check.is_over for check in shorter.decoding()) else shorter

    def hidden_by_noise(self, comparison: ModuleComparison) -> tuple[Check, str] | None:
        """Find biases that are left out of a kernel whose rounding is as large as they are."""
        if comparison.arithmetic == "bf16":
            return None
        faults = self._bias_faults(comparison.module)
        fits = {fault: _fit(comparison, self._change(comparison, fault, changes)) for fault, changes in faults}
        found = [fault for fault, fit in fits.items() if fit.share > 0.7 and fit.size > BF16_LIMIT]
        best = min(found, key=lambda fault: fits[fault].residual, default=None)
        return (Check("all tokens, less their noise", fits[best].size, BF16_LIMIT), best) if best else None

    def diagnose(self, comparison: ModuleComparison) -> str | None:
        """Return what is wrong in a sentence, where a known kind of fault fits."""
        found = comparison.found
        errors = comparison.rank_errors
        if not comparison.is_summed and min(errors) < max(errors) / 2:
            return f"Rank {errors.index(max(errors))} gives other outputs than the rest."
        if not found.isfinite().all():
            return "It gives NaN or infinity."
        if comparison.errors.median() > _OVERFLOW:
            return f"It overflows: its outputs reach {float(found.abs().max()):.1e}."
        for arithmetic, rounded in comparison.answer.rounded:
            is_unsound = arithmetic not in dict(comparison.sound_roundings)
            if is_unsound and relative_errors(found, rounded).median() < comparison.errors.median() / 2:
                return f"{SCALES_RUIN_IT} for {arithmetic} do not fit its values, and the engine uses them."
        if comparison.worst.tokens == SIZE_OF_OUTPUTS:
            return self._by_rank(comparison) or self._by_factor(comparison)
        steps = (_by_position, _by_expert, self._by_making_faults, self._by_rank, self._by_factor)
        return next(filter(None, (step(comparison) for step in steps)), None)
