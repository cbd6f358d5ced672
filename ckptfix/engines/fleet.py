"""Judge one model on each kind of GPU in a deployment, both as asked and under the flags that correct it."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from ckptfix.engines.deployment import Deployment
from ckptfix.engines.engine import Engine
from ckptfix.engines.flags import EngineFlags
from ckptfix.engines.memory import Memory
from ckptfix.engines.prediction import Verdict, judge, on_other_gpus
from ckptfix.engines.registry import ENGINES, engine_for
from ckptfix.engines.resolution import installed_version, present_card
from ckptfix.findings import Finding, errors, failures, finding
from ckptfix.models.model import Model
from ckptfix.remedies import by_verifying, flag_name
from ckptfix.secrecy import shown_command
from ckptfix.storage.sources import Place


@dataclass(frozen=True, kw_only=True)
class Launch:
    """How a checkpoint is served on one kind of GPU."""

    gpu: str
    ok: bool | None
    """None where no fault was found, and no evidence says that it serves."""
    basis: str | None = None
    """What `ok` rests on: `trial`, `measured`, `source` or `reported`. None where it is not judged."""
    kernel: str | None
    serve: list[str]
    """With its secrets hidden."""
    serve_env: dict[str, str]
    memory: Memory | None
    command: list[str] = field(repr=False, metadata={"json": False})
    """As it is run."""
    engine_flags: EngineFlags = field(repr=False, metadata={"json": False})


@dataclass(frozen=True)
class GpuVerdict:
    """The engine's verdict on one kind of GPU."""

    deployment: Deployment
    verdict: Verdict


@dataclass(frozen=True)
class Fleet:
    """A model, and the verdict on it for each GPU."""

    model: Model
    asked: Deployment
    cards: tuple[GpuVerdict, ...]
    ignored: Container[str]

    @classmethod
    def judge(cls, model: Model, deployment: Deployment, ignored: Container[str] = ()) -> Fleet:
        """Judge the model on the deployment as it is given."""
        cards = (GpuVerdict(card, judge(model, card, ignored)) for card in deployment.on_each_gpu())
        return cls(model, deployment, tuple(cards), ignored)

    @property
    def engine(self) -> Engine:
        return engine_for(self.asked)

    @property
    def deployment(self) -> Deployment:
        """With the backend that was chosen, where there is one GPU to choose for."""
        return self.cards[0].deployment if len(self.cards) == 1 else self.asked

    def _corrected(self, card: GpuVerdict) -> GpuVerdict:
        if (deployment := card.verdict.workaround) is None:
            return card
        verdict = judge(self.model, deployment, self.ignored)
        findings = (*verdict.findings, *card.verdict.corrections)
        return GpuVerdict(deployment, replace(verdict, findings=findings, corrections=card.verdict.corrections))

    def corrected(self, is_wanted: Callable[[GpuVerdict], bool] = lambda card: True) -> Fleet:
        """Return the fleet under its workarounds: on every GPU, or on those that are wanted."""
        return replace(self, cards=tuple(self._corrected(card) if is_wanted(card) else card for card in self.cards))

    def findings_of(self, check: Callable[[GpuVerdict], Iterable[Finding]]) -> list[Finding]:
        """Gather each GPU's findings. One that not every GPU has begins with the names of those that do."""
        cards: dict[Finding, list[str]] = {}
        for card in self.cards:
            for item in dict.fromkeys(check(card)):
                cards.setdefault(item, []).append(card.deployment.card.name)
        return [
            item if len(names) == len(self.cards) else replace(item, message=f"On {', '.join(names)}: {item.message}")
            for item, names in cards.items()
        ]

    @cached_property
    def verdict(self) -> Verdict:
        """All the GPUs' verdicts as one: what any of them meets, the fleet meets."""
        verdicts = [card.verdict for card in self.cards]
        return replace(
            verdicts[0],
            findings=tuple(self.findings_of(lambda card: card.verdict.findings)),
            quantizes_expert_inputs=any(verdict.quantizes_expert_inputs for verdict in verdicts),
            quantized_linear_inputs=max((verdict.quantized_linear_inputs for verdict in verdicts), key=len),
            quantizes_kv_cache=any(verdict.quantizes_kv_cache for verdict in verdicts),
            lacks_layout=any(verdict.lacks_layout for verdict in verdicts),
            unfit_matrices=tuple(name for verdict in verdicts for name in verdict.unfit_matrices),
        )

    def findings_to_report(self) -> list[Finding]:
        """Add what other GPUs would meet, where the GPU is a guess. That is never an error, so plans do without it."""
        return [*self.verdict.findings, *self.findings_of(lambda card: on_other_gpus(self.model, card.deployment))]

    def overruled_by_commands(self) -> set[str]:
        """Return the codes of the files' faults that every GPU's serve command makes harmless."""
        codes = []
        for card in map(self._corrected, self.cards):
            printed = self.engine.serve_flags(self.model, card.deployment, Place("."))
            as_printed = replace(card.deployment, engine_flags=printed)
            codes.append(set(judge(self.model, as_printed).overruled_codes))
        return set.intersection(*codes)

    def _launch(self, card: GpuVerdict, place: Place) -> Launch:
        corrected = self._corrected(card)
        engine_flags = self.engine.serve_flags(self.model, corrected.deployment, place)
        command = self.engine.serve_command(place, engine_flags)
        faults = failures(card.verdict.findings, self.ignored)
        basis = faults[0].evidence if faults else card.verdict.basis
        return Launch(
            gpu=card.deployment.card.name,
            ok=not faults if basis else None,
            basis=basis,
            kernel=card.verdict.kernel,
            serve=shown_command(command),
            serve_env=dict(corrected.deployment.engine_env),
            memory=corrected.verdict.memory,
            command=command,
            engine_flags=engine_flags,
        )

    def launches(self, place: Place) -> tuple[Launch, ...]:
        """Return each GPU's verdict, with its corrected command and what that needs of memory."""
        return tuple(self._launch(card, place) for card in self.cards)


def _other_engine(asked: Deployment) -> Deployment | None:
    """Return the deployment on the engine that is installed here, unless that is the one recorded."""
    if asked.engine is None or asked.origins.get(asked.engine) != "recorded":
        return None
    if version := installed_version(asked.engine):
        return None if version == asked.engine_version else asked.on_engine(asked.engine, version)
    plain = replace(asked.without_engine_flags(), moe_backend=None)
    return next((plain.on_engine(name, version) for name in ENGINES if (version := installed_version(name))), None)


def check_this_machine(fleet: Fleet) -> Iterator[Finding]:
    """Warn where the verdict is for what the manifest records, and the engine or GPU that is here would fail."""
    asked = here = fleet.asked
    if asked.engine is None:
        return
    found = []
    options: dict[str, str | None] = {}
    if other := _other_engine(asked):
        here = other
        found.append(f"{other.engine_title} {other.engine_version}")
        options[str(other.engine)] = other.engine_version
    card = present_card(asked.gpus) if asked.origins.get("gpu") == "recorded" else None
    if card and card.name not in {known.name for known in asked.cards}:
        backend = asked.moe_backend if card.gpu == asked.gpu else None
        here = replace(here, gpu=card.gpu, cards=(card,), moe_backend=backend)
        found.append(f"the GPU {card.name}")
        options["gpu"] = card.name
    if not found:
        return

    # The workarounds that convert printed for these GPUs are in the user's command already.
    known = {item.rule for card in fleet.cards if card.deployment.gpu == here.gpu for item in card.verdict.corrections}
    if faults := [item for item in errors(Fleet.judge(fleet.model, here).verdict.findings) if item.rule not in known]:
        detail = f"This machine has {' and '.join(found)}, which it was not converted for. Here: {faults[0].message}"
        dropped = ["gpu_memory"] if here.engine == asked.engine else ["gpu_memory", asked.engine, "moe_backend"]
        fix = by_verifying("For the verdict and its fix here, run:", **options, **dict.fromkeys(dropped))
        yield finding("deployment-differs", map(flag_name, options), detail, fix=fix)
