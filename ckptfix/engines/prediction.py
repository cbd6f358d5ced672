"""From the table of evidence and the known faults: whether a stored model serves, and under which flags it would."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from ckptfix.engines import flags
from ckptfix.engines.deployment import Deployment, Workaround
from ckptfix.engines.engine import Engine, Profile
from ckptfix.engines.evidence import AUTO, Cell, Table
from ckptfix.engines.flags import EngineFlags
from ckptfix.engines.gpus import GENERATIONS, UNKNOWN
from ckptfix.engines.layouts import layouts_of
from ckptfix.engines.memory import Budget, Memory
from ckptfix.engines.modules import module_classes
from ckptfix.engines.registry import engine_for
from ckptfix.engines.rules import Case, Rule
from ckptfix.engines.settings import EngineSettings
from ckptfix.engines.unknowns import check_unknowns, lacks_layout
from ckptfix.findings import Finding, finding, fold
from ckptfix.models.architecture import QKV_ROLES
from ckptfix.models.model import PLUGIN_DIALECTS, Model
from ckptfix.remedies import Remedy, by_converting, by_verifying
from ckptfix.storage.documents import Document, section

_TP_DEGREES = (1, 2, 4, 8, 16)


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What an engine would do with one stored model on one deployment."""

    findings: tuple[Finding, ...] = ()
    not_checked: tuple[str, ...] = ()
    is_supported: bool = True
    """False where the engine has no profile for the family, so that nothing was judged and no command is given."""
    basis: str | None = None
    """What says that it serves, where no fault is found: `measured` or `source`. None where nothing does."""
    lacks_layout: bool = False
    """Whether some of the model's modules have a layout that the table of evidence lacks."""
    kernel: str | None = None
    """The MoE kernel that the engine would choose, by the name of its backend."""
    quantizes_expert_inputs: bool = False
    quantized_linear_inputs: tuple[str, ...] = ()
    """The formats in which the other linear layers' kernels read their input scales."""
    quantizes_kv_cache: bool = False
    unfit_matrices: tuple[str, ...] = ()
    """The quantized linear layers that have an error here, and would have none in bf16."""
    config_repairs: Document = field(default_factory=dict)
    """Settings that mean what the config's own do, in a form that the engine reads."""
    overruled_codes: tuple[str, ...] = ()
    """The faults of the files that the engine's flags make harmless."""
    memory: Memory | None = None
    workaround: Deployment | None = None
    """The deployment with the flags that avoid the engine faults found, where some do."""
    corrections: tuple[Finding, ...] = ()
    """What the workaround changes, and why."""


@dataclass(frozen=True)
class Prediction:
    """One stored model on one deployment: its kernels, the rules that it meets, and its memory."""

    engine: Engine
    profile: Profile
    model: Model
    deployment: Deployment

    def on(self, deployment: Deployment) -> Prediction:
        """Return the same model on another deployment."""
        return replace(self, deployment=deployment)

    def changed_by(self, workaround: Workaround) -> Prediction:
        """Return the same model under other flags."""
        return self.on(workaround.applied_to(self.deployment))

    def on_each_generation(self) -> list[Prediction]:
        """Return the same model on each kind of NVIDIA GPU that the engines tell apart."""
        return [self.on(replace(self.deployment, gpu=f"sm{sm}")) for sm in GENERATIONS]

    @cached_property
    def settings(self) -> EngineSettings:
        return self.engine.settings(self.model, self.deployment, self.profile)

    def _with_evidence(self, case: Case) -> Case:
        engine, deployment = self.engine, self.deployment
        table = Table(engine.name, self.profile.family)
        cell = Cell(case.release, case.generation, engine.parallel_mode(deployment), AUTO)
        cells = dict.fromkeys(layouts_of(case), cell)
        backend = deployment.moe_backend if case.experts else None
        if backend in engine.backends:  # It bears on the experts' format alone, which comes first.
            cells[next(iter(cells))] = cell._replace(backend=str(backend))
        outcomes = {layout: table.outcome(layout, own) for layout, own in cells.items()}

        refused = [layout for layout, outcome in outcomes.items() if outcome and not outcome.loads]
        was_tried = all(table.was_tried(layout, cells[layout]) for layout in refused[:1] or cells)
        loads_from = table.next_to_load(refused[0], cells[refused[0]], engine.releases) if refused else None
        case = replace(case, outcomes=outcomes, was_tried=was_tried and deployment.release == case.release)
        kernel = backend if backend and backend not in engine.backends else case.outcome.kernel
        return replace(case, loads_from=loads_from, kernel=kernel if case.experts else None)

    @cached_property
    def cases(self) -> list[Case]:
        return [self._with_evidence(Case(self.settings, modules)) for modules in module_classes(self.model)]

    @cached_property
    def budget(self) -> Budget:
        return self.engine.budget(self.settings, self.cases)

    @cached_property
    def memory(self) -> Memory:
        return self.budget.summary()

    @cached_property
    def met(self) -> list[tuple[Rule, Case]]:
        """On a GPU that ckptfix does not know, only the rules that hold on every other."""
        rules = [rule for rule in self.engine.rules(self.profile) if self.deployment.release in rule.releases]
        met = [(rule, case) for rule in rules for case in self.cases if rule.when(case)]
        if self.deployment.has_capability:
            return met
        everywhere = set.intersection(*(other.rules for other in self.on_each_generation()))
        return [(rule, case) for rule, case in met if rule in everywhere]

    @cached_property
    def rules(self) -> set[Rule]:
        return {rule for rule, _ in self.met}

    def workaround(self, rule: Rule, case: Case) -> Workaround | None:
        """Return what clears the rule for the case, with what clears any that it brings, if that leaves none."""
        if (workaround := rule.workaround_for(case)) is None:
            return None
        for brought, other in self.changed_by(workaround).met:
            if brought not in self.rules:
                workaround |= brought.workaround_for(other) or Workaround()
        changed = self.changed_by(workaround)
        is_cleared = not any(left is rule and other.traits == case.traits for left, other in changed.met)
        return workaround if is_cleared and changed.rules <= self.rules else None

    def report(self, rule: Rule, case: Case) -> Finding:
        """Make the finding for a rule that is met here."""
        return rule.report(case, self.workaround(rule, case))


def _linears(case: Case) -> list[str]:
    modules = [] if case.experts else list(case.module_class.modules)
    if case.traits.role == "qkv_proj":
        return [name.removesuffix(QKV_ROLES[0]) + role for name in modules for role in QKV_ROLES]
    return modules


def _may_apply(workaround: Workaround, item: Finding, deployment: Deployment, ignored: Container[str]) -> bool:
    """ckptfix's own --moe-backend says what to convert for, and --ignore keeps a flag as the user gave it."""
    is_fixed = deployment.moe_backend and deployment.origins.get("moe_backend", "flag") in ("flag", "environment")
    if is_fixed and workaround.backend_flag:
        return False
    return not (item.named_in(ignored) and workaround.overrules_the_user(deployment))


def _as_corrected(item: Finding, workaround: Workaround, is_loud: bool) -> Finding:
    corrected = replace(item, code="flag-corrected", severity="warning" if is_loud else "info")
    return corrected.with_remedy(f"Nothing to do: the printed command serves it {workaround.describe()}.")


def _worked_around(prediction: Prediction, ignored: Container[str]) -> tuple[Prediction, list[Finding]]:
    """Apply workarounds one by one, as each may change what the next must be."""
    corrections = []
    for rule, first in prediction.met:
        case = next((case for met, case in prediction.met if met is rule and case.traits == first.traits), None)
        if case is None or (workaround := prediction.workaround(rule, case)) is None:
            continue
        item = rule.report(case, workaround)
        if _may_apply(workaround, item, prediction.deployment, ignored):
            corrections.append(_as_corrected(item, workaround, workaround.overrules_the_user(prediction.deployment)))
            prediction = prediction.changed_by(workaround)
    return prediction, corrections


def _at_larger_tp(prediction: Prediction) -> Remedy | None:
    for tp in (degree for degree in _TP_DEGREES if degree > prediction.deployment.tp):
        larger = _worked_around(prediction.on(replace(prediction.deployment, tp=tp)), ())[0]
        if larger.memory.fits and not any(rule.code == "parallel-impossible" for rule in larger.rules):
            needs_converting = any(rule.is_error for rule in larger.rules)
            remedy = by_converting if needs_converting else by_verifying
            return remedy(f"As they are, they fit from TP {tp}:", tp=tp)
    return None


def _fitted(prediction: Prediction, ignored: Container[str]) -> tuple[Prediction, list[Finding], list[Finding]]:
    """Return the prediction under flags that fit its GPU, what did not fit before, and the corrections made."""
    if prediction.memory.fits is None:
        return prediction, [], []
    if not prediction.memory.fits:
        sizes = prediction.memory.weight_bytes, prediction.budget.granted_bytes
        too_large = prediction.engine.memory_rules[0].of_weights(
            *sizes, prediction.deployment, _at_larger_tp(prediction)
        )
        return prediction, [too_large], []
    findings, corrections = [], []
    for item, workaround in prediction.budget.shortages(ignored):
        findings.append(item)
        if workaround.flags:
            corrections.append(_as_corrected(item, workaround, is_loud=True))
            prediction = prediction.changed_by(workaround)
    return prediction, findings, corrections


def _by_rules(prediction: Prediction, ignored: Container[str]) -> Verdict:
    """Apply the family's rules to the model as stored."""
    model, deployment = prediction.model, prediction.deployment
    findings = [prediction.report(rule, case) for rule, case in prediction.met]
    corrected, corrections = _worked_around(prediction, ignored)
    corrected, unfit, fitted = _fitted(corrected, ignored)
    experts = sorted((case for case in prediction.cases if case.experts), key=lambda case: not case.quantized)
    unknowns = list(check_unknowns(prediction.engine, prediction.cases))
    basis = "measured" if all(case.was_tried for case in prediction.cases) else "source"
    return Verdict(
        findings=fold([*findings, *unfit, *unknowns]),
        basis=None if unknowns else basis,
        lacks_layout=lacks_layout(prediction.cases),
        kernel=experts[0].kernel if experts and deployment.has_capability else None,
        quantizes_expert_inputs=any(case.rounds_inputs for case in experts),
        quantized_linear_inputs=() if model.dialect in PLUGIN_DIALECTS else deployment.input_formats,
        quantizes_kv_cache=prediction.settings.has_fp8_cache,
        overruled_codes=tuple(prediction.engine.harmless_codes(prediction.settings, prediction.profile)),
        unfit_matrices=tuple(
            name for rule, case in prediction.met if rule.dequantizes(case) for name in _linears(case)
        ),
        config_repairs={key: value for rule, case in prediction.met for key, value in rule.config_repair(case).items()},
        memory=prediction.memory,
        workaround=corrected.deployment if corrections or fitted else None,
        corrections=fold([*corrections, *fitted]),
    )


def _without_profile(engine: Engine, model: Model, deployment: Deployment) -> Verdict:
    """Only the stored size is known, which the weights take at least."""
    wrapper = model.architecture.wrapper
    title = (wrapper.model_class[:60] if wrapper else "") or model.architecture.family.title
    detail = f"ckptfix does not know how {deployment.engine_title} loads {title}, and has not judged whether it serves."
    findings = [finding("engine-not-judged", "model_type", detail, rule="engine-not-judged")]

    matrices = (model.matrices[slot.name] for slot in model.slots() if not slot.is_mtp)
    stored = sum(min(matrix.codes.nbytes, 2 * matrix.shape[0] * matrix.shape[1]) for matrix in matrices)
    stages = max(1, flags.count(deployment.engine_flags, "--pipeline-parallel-size") or 1)
    share = stored // (deployment.gpus * stages)
    size = deployment.card.memory
    fits = None
    if size and share > size and not flags.has(deployment.engine_flags, "--cpu-offload-gb"):
        findings.insert(0, engine.memory_rules[0].of_weights(share, size, deployment, None))
        fits = False
    # Engines round activations wherever the GPU can, and keep the producer's KV cache unless a flag names another.
    expert_inputs = {matrix.activations for matrix in model.served_experts()}
    cache = flags.choice(deployment.engine_flags, "--kv-cache-dtype") or model.kv_cache or ""
    return Verdict(
        findings=tuple(findings),
        quantizes_expert_inputs=not deployment.moe_backend and not expert_inputs.isdisjoint(deployment.input_formats),
        quantized_linear_inputs=deployment.input_formats,
        quantizes_kv_cache=cache.startswith("fp8"),
        not_checked=("whether the engine serves it: ckptfix has no profile for this family",),
        is_supported=False,
        memory=Memory(fits=fits, weight_bytes=share, gpu_bytes=size),
    )


def _flags_that_never_serve(model: Model, given: EngineFlags) -> Iterator[Finding]:
    """These hold for any family."""
    if flags.choice(given, "--load-format") == "dummy":
        yield finding("weights-not-loaded", "--load-format dummy", evidence="source", rule="weights-not-loaded")
    has_adapters = flags.has(given, "--enable-lora") or flags.has(given, "--lora-paths")
    original_hidden = section(model.record, "original").get("hidden_size")
    if has_adapters and original_hidden not in (None, model.config.get("hidden_size")):
        yield finding("adapters-do-not-fit", "--enable-lora", evidence="source", rule="adapters-do-not-fit")


def judge(model: Model, deployment: Deployment, ignored: Container[str] = ()) -> Verdict:
    """Say whether the model, as stored, serves on one kind of GPU. No `ignored` code or rule changes a user's flag."""
    engine = engine_for(deployment)
    if not deployment.has_engine:
        return Verdict(is_supported=engine.supports(model.architecture.family))
    if profile := engine.profile_of(model):
        verdict = _by_rules(Prediction(engine, profile, model, deployment), ignored)
    else:
        verdict = _without_profile(engine, model, deployment)
    return replace(
        verdict,
        findings=fold([*verdict.findings, *_flags_that_never_serve(model, deployment.engine_flags)]),
        not_checked=(*verdict.not_checked, *engine.command_line.describe_unjudged(deployment.engine_flags)),
    )


def on_other_gpus(model: Model, deployment: Deployment) -> Iterator[Finding]:
    """Where the GPU is a guess, report what other GPUs would meet, one step less severely."""
    engine = engine_for(deployment)
    profile = engine.profile_of(model)
    is_guess = deployment.origins.get("gpu") == "assumed" or deployment.gpu == UNKNOWN
    if not (is_guess and profile and deployment.has_engine):
        return
    here = Prediction(engine, profile, model, deployment)
    found = {}
    gpus: dict[Rule, dict[str, None]] = {}
    for other in here.on_each_generation():
        for rule, case in other.met:
            if rule not in here.rules:
                found[rule] = other.report(rule, case)
                gpus.setdefault(rule, {})[other.deployment.gpu] = None
    for rule, item in found.items():
        message = f"The GPU is a guess; give --gpu. On {', '.join(gpus[rule])}: {item.message}"
        yield replace(item, severity="warning" if item.severity == "error" else "info", message=message)


def working_tp_degrees(model: Model, deployment: Deployment) -> list[int]:
    """Return the TP degrees, up to 16, that the stored sizes allow. What fails at any degree is not counted."""
    engine = engine_for(deployment)
    if (profile := engine.profile_of(model)) is None:
        return []
    if not deployment.has_engine:
        deployment = deployment.on_engine(engine.name)
    rules = {}
    for tp in _TP_DEGREES:
        corrected, _ = _worked_around(Prediction(engine, profile, model, replace(deployment, tp=tp)), ())
        rules[tp] = corrected.rules
    unrelated = {rule for rule in rules[1] if rule.code not in ("parallel-impossible", "kernel-size")}
    return [tp for tp in _TP_DEGREES if not any(rule.is_error for rule in rules[tp] - unrelated)]
