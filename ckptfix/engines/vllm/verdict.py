"""Apply the rules: whether a stored model serves on a deployment, and under which flags it would."""

from collections.abc import Container, Iterator
from dataclasses import replace

from ckptfix.engines.deployment import NEWEST_VLLM, Deployment
from ckptfix.engines.gpus import UNKNOWN
from ckptfix.engines.interface import Verdict
from ckptfix.engines.vllm import fitting, memory, sizes, unknowns
from ckptfix.engines.vllm.case import Case
from ckptfix.engines.vllm.kernels import quantizes_activations
from ckptfix.engines.vllm.profile import Profile
from ckptfix.engines.vllm.rule import Rule
from ckptfix.engines.vllm.trial import Trial
from ckptfix.engines.vllm.workaround import Workaround
from ckptfix.findings import Finding, fold
from ckptfix.models.model import PLUGIN_DIALECTS, Model
from ckptfix.models.slots import QKV_ROLES
from ckptfix.remedies import Remedy, by_converting, by_verifying

_TP_DEGREES = (1, 2, 4, 8, 16)
_FIRST_TO_HEED_CACHE_FLAG = 25
_CACHE_FAULTS = ("kv-cache-unsupported", "kv-scales-uncalibrated", "kv-scale-too-small", "kv-scales-missing")


def _on_other_gpus(trial: Trial) -> Iterator[Finding]:
    """Where the GPU is a guess, report what other GPUs would meet, one step less severely."""
    found, gpus = {}, dict[Rule, dict[str, None]]()
    for other in trial.on_each_generation():
        for rule, case in other.met:
            if rule not in trial.rules:
                found[rule] = other.report(rule, case)
                gpus.setdefault(rule, {})[other.deployment.gpu] = None
    for rule, item in found.items():
        message = f"The GPU is a guess; give --gpu. On {', '.join(gpus[rule])}: {item.message}"
        yield replace(item, severity="warning" if item.severity == "error" else "info", message=message)


def _linears(case: Case) -> list[str]:
    modules = [] if case.experts else list(case.module_class.modules)
    if case.traits.role == "qkv_proj":
        return [name.removesuffix(QKV_ROLES[0]) + role for name in modules for role in QKV_ROLES]
    return modules


def _may_apply(workaround: Workaround, item: Finding, deployment: Deployment, ignored: Container[str]) -> bool:
    """ckptfix's own --moe-backend says what to convert for, and --ignore keeps a flag as the user gave it."""
    is_fixed = deployment.moe_backend and deployment.origins.get("moe_backend", "flag") in ("flag", "environment")
    if is_fixed and "--moe-backend" in workaround.flags:
        return False
    return not (item.named_in(ignored) and workaround.overrules_the_user(deployment))


def _as_corrected(item: Finding, workaround: Workaround, is_loud: bool) -> Finding:
    corrected = replace(item, code="flag-corrected", severity="warning" if is_loud else "info")
    return corrected.with_remedy(f"Nothing to do: the printed command serves it {workaround.describe()}.")


def _worked_around(trial: Trial, ignored: Container[str]) -> tuple[Trial, list[Finding]]:
    """Apply workarounds one by one, as each may change what the next must be."""
    corrections = []
    for rule, first in trial.met:
        case = next((case for met, case in trial.met if met is rule and case.traits == first.traits), None)
        workaround = case and trial.workaround(rule, case)
        if case and workaround and _may_apply(workaround, item := trial.report(rule, case), trial.deployment, ignored):
            corrections.append(_as_corrected(item, workaround, workaround.overrules_the_user(trial.deployment)))
            trial = trial.changed_by(workaround)
    return trial, corrections


def _at_larger_tp(trial: Trial) -> Remedy | None:
    for tp in (degree for degree in _TP_DEGREES if degree > trial.deployment.tp):
        larger = _worked_around(trial.on(replace(trial.deployment, tp=tp)), ())[0]
        budget = larger.budget
        if budget and budget.economy() is not None and not larger.rules & set(sizes.PARALLEL):
            needs_converting = any(rule.is_error for rule in larger.rules)
            remedy = by_converting if needs_converting else by_verifying
            return remedy(f"As they are, they fit from TP {tp}:", "--tp", str(tp))
    return None


def _fitted(trial: Trial, ignored: Container[str]) -> tuple[Trial, list[Finding], list[Finding]]:
    """Return the trial under flags that fit its card, what did not fit before, and the corrections made."""
    if (budget := trial.budget) is None:
        return trial, [], []
    if (economy := budget.economy()) is None:
        fix = _at_larger_tp(trial)
        return trial, [fitting.weights_do_not_fit(budget.weight_bytes, budget.granted_bytes, trial.deployment, fix)], []
    findings, corrections = [], []
    for item, workaround in fitting.corrections(budget, economy, ignored):
        findings.append(item)
        if workaround.flags:
            corrections.append(_as_corrected(item, workaround, is_loud=True))
            trial = trial.changed_by(workaround)
    return trial, findings, corrections


def _overruled_codes(trial: Trial) -> Iterator[str]:
    server = trial.server
    if server.asked_dtype:
        yield "dtype-float16"
    if (
        server.choice("--kv-cache-dtype")
        and server.has_plain_cache
        and trial.cases[0].release >= _FIRST_TO_HEED_CACHE_FLAG
    ):
        yield from _CACHE_FAULTS


def judge(profile: Profile, model: Model, deployment: Deployment, ignored: Container[str]) -> Verdict:
    """Apply the family's rules to the model as stored."""
    trial = Trial(profile, model, deployment)
    findings = [*(trial.report(rule, case) for rule, case in trial.met), *unknowns.unknown_settings(deployment)]
    if deployment.origins.get("gpu") == "assumed" or deployment.gpu == UNKNOWN:
        findings += _on_other_gpus(trial)
    corrected, corrections = _worked_around(trial, ignored)
    corrected, unfit, fitted = _fitted(corrected, ignored)
    budget = trial.budget
    experts = sorted((case for case in trial.cases if case.experts), key=lambda case: not case.quantized)
    return Verdict(
        findings=fold([*findings, *unfit]),
        not_checked=tuple(unknowns.not_judged(deployment)),
        kernel=experts[0].kernel if experts and deployment.has_capability else None,
        quantizes_expert_inputs=any(map(quantizes_activations, experts)),
        quantized_linear_inputs=() if model.dialect in PLUGIN_DIALECTS else deployment.input_formats,
        quantizes_kv_cache=trial.server.has_fp8_cache,
        overruled_codes=tuple(_overruled_codes(trial)),
        unfit_matrices=tuple(name for rule, case in trial.met if rule.avoided_in_bf16 for name in _linears(case)),
        config_repairs={key: value for rule, case in trial.met for key, value in rule.config_repair(case).items()},
        memory=budget.summary() if budget else memory.on_unknown_card(trial.server, trial.weight_bytes),
        workaround=corrected.deployment if corrections or fitted else None,
        corrections=fold([*corrections, *fitted]),
    )


def working_tp_degrees(profile: Profile, model: Model, deployment: Deployment) -> list[int]:
    """Return the TP degrees, up to 16, that the stored sizes allow. What fails at any degree is not counted."""
    deployment = replace(deployment, vllm=deployment.vllm or NEWEST_VLLM)
    trials = {tp: _worked_around(Trial(profile, model, replace(deployment, tp=tp)), ())[0] for tp in _TP_DEGREES}
    unrelated = trials[1].rules - set(sizes.RULES)
    return [tp for tp, trial in trials.items() if not any(rule.is_error for rule in trial.rules - unrelated)]
