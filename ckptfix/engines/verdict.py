"""Apply an engine's rules: whether a stored model serves on a deployment, and under which flags it would."""

from collections.abc import Container, Iterator
from dataclasses import replace

from ckptfix.engines.case import AnyCase, Case
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.gpus import UNKNOWN
from ckptfix.engines.interface import Verdict
from ckptfix.engines.rule import Rule
from ckptfix.engines.trial import Trial
from ckptfix.engines.workaround import Workaround
from ckptfix.findings import Finding, fold
from ckptfix.models.model import PLUGIN_DIALECTS
from ckptfix.models.slots import QKV_ROLES
from ckptfix.remedies import Remedy, by_converting, by_verifying

_TP_DEGREES = (1, 2, 4, 8, 16)


def _on_other_gpus(trial: Trial[AnyCase]) -> Iterator[Finding]:
    """Where the GPU is a guess, report what other GPUs would meet, one step less severely."""
    found, gpus = {}, dict[Rule[AnyCase], dict[str, None]]()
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
    if is_fixed and workaround.backend_flag:
        return False
    return not (item.named_in(ignored) and workaround.overrules_the_user(deployment))


def _as_corrected(item: Finding, workaround: Workaround, is_loud: bool) -> Finding:
    corrected = replace(item, code="flag-corrected", severity="warning" if is_loud else "info")
    return corrected.with_remedy(f"Nothing to do: the printed command serves it {workaround.describe()}.")


def _worked_around(trial: Trial[AnyCase], ignored: Container[str]) -> tuple[Trial[AnyCase], list[Finding]]:
    """Apply workarounds one by one, as each may change what the next must be."""
    corrections = []
    for rule, first in trial.met:
        case = next((case for met, case in trial.met if met is rule and case.traits == first.traits), None)
        workaround = case and trial.workaround(rule, case)
        if case and workaround and _may_apply(workaround, item := trial.report(rule, case), trial.deployment, ignored):
            corrections.append(_as_corrected(item, workaround, workaround.overrules_the_user(trial.deployment)))
            trial = trial.changed_by(workaround)
    return trial, corrections


def _at_larger_tp(trial: Trial[AnyCase]) -> Remedy | None:
    for tp in (degree for degree in _TP_DEGREES if degree > trial.deployment.tp):
        larger = _worked_around(trial.on(replace(trial.deployment, tp=tp)), ())[0]
        if larger.memory.fits and not any(rule.code == "parallel-impossible" for rule in larger.rules):
            needs_converting = any(rule.is_error for rule in larger.rules)
            remedy = by_converting if needs_converting else by_verifying
            return remedy(f"As they are, they fit from TP {tp}:", "--tp", str(tp))
    return None


def _fitted(trial: Trial[AnyCase], ignored: Container[str]) -> tuple[Trial[AnyCase], list[Finding], list[Finding]]:
    """Return the trial under flags that fit its card, what did not fit before, and the corrections made."""
    if (fits := trial.memory.fits) is None:
        return trial, [], []
    if not fits:
        return trial, [trial.weights_do_not_fit(_at_larger_tp(trial))], []
    findings, corrections = [], []
    for item, workaround in trial.shortages(ignored):
        findings.append(item)
        if workaround.flags:
            corrections.append(_as_corrected(item, workaround, is_loud=True))
            trial = trial.changed_by(workaround)
    return trial, findings, corrections


def judge(trial: Trial[AnyCase], ignored: Container[str]) -> Verdict:
    """Apply the family's rules to the model as stored."""
    model, deployment = trial.model, trial.deployment
    findings = [trial.report(rule, case) for rule, case in trial.met]
    if deployment.origins.get("gpu") == "assumed" or deployment.gpu == UNKNOWN:
        findings += _on_other_gpus(trial)
    corrected, corrections = _worked_around(trial, ignored)
    corrected, unfit, fitted = _fitted(corrected, ignored)
    experts = sorted((case for case in trial.cases if case.experts), key=lambda case: not case.quantized)
    return Verdict(
        findings=fold([*findings, *unfit]),
        kernel=experts[0].kernel if experts and deployment.has_capability else None,
        quantizes_expert_inputs=any(map(trial.quantizes_inputs, experts)),
        quantized_linear_inputs=() if model.dialect in PLUGIN_DIALECTS else deployment.input_formats,
        quantizes_kv_cache=trial.server.has_fp8_cache,
        overruled_codes=tuple(trial.overruled_codes()),
        unfit_matrices=tuple(name for rule, case in trial.met if rule.avoided_in_bf16 for name in _linears(case)),
        config_repairs={key: value for rule, case in trial.met for key, value in rule.config_repair(case).items()},
        memory=trial.memory,
        workaround=corrected.deployment if corrections or fitted else None,
        corrections=fold([*corrections, *fitted]),
    )


def working_tp_degrees(trial: Trial[AnyCase]) -> list[int]:
    """Return the TP degrees, up to 16, that the stored sizes allow. What fails at any degree is not counted."""
    trials = {tp: _worked_around(trial.on(replace(trial.deployment, tp=tp)), ())[0] for tp in _TP_DEGREES}
    unrelated = {rule for rule in trials[1].rules if rule.code not in ("parallel-impossible", "kernel-size")}
    return [tp for tp, other in trials.items() if not any(rule.is_error for rule in other.rules - unrelated)]
