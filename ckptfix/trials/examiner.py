"""Turn a recording of the engine into a verdict on each module."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from ckptfix.context import Team
from ckptfix.engines import flags
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.registry import engine_for
from ckptfix.forward.isolated import Module
from ckptfix.forward.runner import computing
from ckptfix.reports import NOT_MEASURABLE
from ckptfix.reports.trial import TrialModule
from ckptfix.trials.answers import Answer, compute_answers, relative_errors
from ckptfix.trials.comparison import BF16_LIMIT, MOST_LABELLED, ModuleComparison
from ckptfix.trials.cut import Cut
from ckptfix.trials.diagnosis import SHORT_WINDOW, Diagnoser
from ckptfix.trials.inputs import TrialInputs, key_of
from ckptfix.trials.recording import Recorded, Recording

_PLAIN_CACHES = ("bf16", "bfloat16", "float16")
_GROSS_ERROR = 0.2
_DIAGNOSED_OF_A_KIND = 3


@dataclass(frozen=True)
class Examiner:
    """Our side of a trial. It is computed once, for any number of runs."""

    cut: Cut
    inputs: TrialInputs
    deployment: Deployment
    team: Team
    answers: dict[Module, Answer]

    @classmethod
    def with_answers(cls, cut: Cut, inputs: TrialInputs, deployment: Deployment, team: Team) -> "Examiner":
        """Run our own modules on the inputs."""
        cache = flags.choice(deployment.engine_flags, "--kv-cache-dtype") or cut.model.kv_cache
        answers = compute_answers(cut.model, inputs, cache not in (None, *_PLAIN_CACHES), team)
        return cls(cut, inputs, deployment, team, answers)

    @cached_property
    def _diagnoser(self) -> Diagnoser:
        deployment = self.deployment
        return Diagnoser(self.cut.model, self.inputs, deployment.tp, deployment.tp if deployment.ep else 1, self.team)

    @property
    def is_quantized_on_loading(self) -> bool:
        is_dense = all(matrix.is_dense for matrix in self.cut.model.matrices.values())
        return is_dense and bool(flags.choice(self.deployment.engine_flags, "--quantization"))

    @property
    def _has_other_positions(self) -> bool:
        return engine_for(self.deployment).command_line.overrides_rope(self.deployment.engine_flags)

    def _by_rank(self, module: Module, recorded: Recorded) -> list[torch.Tensor]:
        """Return the outputs of each rank that has them all, less any padding."""
        rows, width = self.answers[module].exact.shape
        long, short = recorded.outputs["long"], recorded.outputs["short"]
        # Under data parallelism, the two prompts may have gone to different replicas.
        pairs = zip((long[rank] for rank in sorted(long)), (short[rank] for rank in sorted(short)), strict=False)
        joined = (torch.cat(pair)[:, :width].float() for pair in pairs)
        return [outputs for outputs in joined if outputs.shape == (rows, width)]

    def comparison(self, module: Module, recording: Recording) -> ModuleComparison | None:
        """Return None where the engine has no module that took these inputs on every rank."""
        by_rank = self._by_rank(module, recording.modules.get(key_of(module), Recorded()))
        if len(by_rank) < (1 if module.layer is None else self.deployment.tp):
            return None
        comparison = ModuleComparison(
            module=module,
            answer=self.answers[module],
            by_rank=by_rank,
            lengths=self.inputs.lengths,
            has_no_ties=module in self.inputs.has_no_ties,
            least_limit=MOST_LABELLED if self.is_quantized_on_loading else BF16_LIMIT,
        )
        # Some kernels for 4-bit weights take 8-bit inputs, whatever the checkpoint says.
        is_quantized = not all(matrix.is_dense for matrix in self.cut.model.select(module.matrices))
        return (
            replace(comparison, may_round_unlabelled=True) if is_quantized and comparison.worst.is_over else comparison
        )

    def _is_cut_elsewhere(self, comparison: ModuleComparison, recording: Recording) -> bool:
        """In a family that ckptfix does not know, the engine may do inside a module what transformers does outside.

        That shows as a module that is far off for every token, in layers whose logits for real text are right.
        """
        logits = recording.modules.get("head", Recorded()).outputs["text"]
        if not (self.cut.model.architecture.family.is_inferred and logits):
            return False
        wanted = self.inputs.text_logits[None]
        found = logits[min(logits)][:, : wanted.shape[1]].float()
        has_right_logits = found.shape == wanted.shape and relative_errors(found, wanted)[0] < BF16_LIMIT
        return bool(has_right_logits and comparison.errors.clamp_max(1e9).quantile(0.1) > _GROSS_ERROR)

    def _is_excused(self, comparison: ModuleComparison) -> bool:
        """Attention cannot match ours where the engine's flags give it other positions."""
        is_moved = comparison.module.kind == "attention" and self._has_other_positions
        return bool(is_moved and comparison.found.isfinite().all() and comparison.worst.is_over)

    def _unreached(self, comparison: ModuleComparison) -> tuple[int, ...]:
        slots = self.cut.model.architecture.matrices
        experts = {expert for name in comparison.module.matrices if (expert := slots[name].expert) is not None}
        return tuple(sorted(experts - comparison.expert_rows.keys()))

    def _verdict(
        self, comparison: ModuleComparison, recorded: Recorded, earlier: list[TrialModule], diagnoses: bool
    ) -> TrialModule:
        """Making faults takes time, and is done only for the first few modules of a kind."""
        shorter = self._diagnoser.with_shorter_window(comparison)
        comparison = shorter or comparison
        check, diagnosis = comparison.worst, SHORT_WINDOW if shorter else None
        if check.is_over:
            is_early = sum(not verdict.ok for verdict in earlier) < _DIAGNOSED_OF_A_KIND
            diagnosis = self._diagnoser.diagnose(comparison) if diagnoses and is_early else None
        elif len(earlier) < _DIAGNOSED_OF_A_KIND:
            check, diagnosis = self._diagnoser.hidden_by_noise(comparison) or (check, diagnosis)
        return TrialModule(
            name=self.cut.model.architecture.stored_name(comparison.module.name),
            kind=comparison.module.kind,
            kernel=recorded.kernel,
            arithmetic=comparison.arithmetic,
            error=min(check.error, NOT_MEASURABLE),
            limit=check.limit,
            ok=not check.is_over,
            tokens=check.tokens,
            median_error=min(float(comparison.errors.median()), NOT_MEASURABLE),
            diagnosis=diagnosis,
            unreached_experts=self._unreached(comparison),
            seconds=recorded.seconds,
        )

    def examine(self, recording: Recording, diagnoses: bool) -> tuple[list[TrialModule], list[str]]:
        """Return the verdicts, and the names of the modules that could not be compared."""
        verdicts: list[TrialModule] = []
        compared = set()
        with computing(self.team):
            for module in self.inputs.rows:
                comparison = self.comparison(module, recording)
                if comparison is None or self._is_cut_elsewhere(comparison, recording) or self._is_excused(comparison):
                    continue
                earlier = [verdict for verdict in verdicts if verdict.kind == module.kind]
                verdicts.append(self._verdict(comparison, recording.modules[key_of(module)], earlier, diagnoses))
                compared.add(module.name)
        wanted = [module.name for layer in sorted(self.cut.compared) for module in self.inputs.layers[layer]]
        left = (name for name in (*wanted, "lm_head") if name not in compared)
        return verdicts, list(map(self.cut.model.architecture.stored_name, left))
