"""Apply the rules: whether a stored model serves on a deployment."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ckptfix.engines.deployment import NEWEST_VLLM, Deployment
from ckptfix.engines.interface import Verdict
from ckptfix.engines.modules import ModuleClass, module_classes
from ckptfix.engines.vllm import sizes
from ckptfix.engines.vllm.case import Case
from ckptfix.engines.vllm.kernels import BACKENDS, choose_kernel, quantizes_activations
from ckptfix.engines.vllm.profile import Profile
from ckptfix.engines.vllm.releases import GENERATIONS, NEWEST, OLDEST, nearest_release
from ckptfix.engines.vllm.rule import Rule
from ckptfix.findings import Finding, finding, fold
from ckptfix.models.model import PLUGIN_DIALECTS, Model
from ckptfix.models.slots import QKV_ROLES

_LOADS_KV_SCALES = ("modelopt", "compressed-tensors", "fp8", *PLUGIN_DIALECTS)


@dataclass(frozen=True)
class _Trial:
    """A model's modules on one deployment, and the rules that they meet there."""

    profile: Profile
    model: Model
    module_classes: list[ModuleClass]
    deployment: Deployment

    def on(self, deployment: Deployment) -> "_Trial":
        return replace(self, deployment=deployment)

    def cases(self) -> list[Case]:
        cases = [Case(self.model, self.deployment, self.profile.loader, modules) for modules in self.module_classes]
        return [replace(case, kernel=choose_kernel(case)) if case.experts else case for case in cases]

    def met(self) -> list[tuple[Rule, Case]]:
        cases = self.cases()
        return [(rule, case) for rule in self.profile.rules for case in cases if rule.applies(case)]

    def rules(self) -> set[Rule]:
        return {rule for rule, _ in self.met()}

    def workaround_works(self, rule: Rule) -> bool:
        """Whether the rule's backend clears it here, and brings no new trouble."""
        if rule.workaround is None:
            return False
        with_backend = self.on(replace(self.deployment, moe_backend=rule.workaround))
        return with_backend.rules() <= self.rules() - {rule}

    def report(self, rule: Rule, case: Case) -> Finding:
        return rule.report(case, self.workaround_works(rule))


def _unknown_settings(deployment: Deployment) -> Iterator[Finding]:
    if deployment.moe_backend not in (None, *BACKENDS):
        yield finding("backend-unknown", f"--moe-backend {deployment.moe_backend}", rule="backend-unknown")
    if deployment.release != (0, nearest := nearest_release(deployment)):
        detail = f"ckptfix knows vLLM 0.{OLDEST} to 0.{NEWEST}, and judges {deployment.vllm} as 0.{nearest}."
        yield finding("vllm-unknown", "--vllm", detail, rule="vllm-unknown")


def _on_other_gpus(trial: _Trial) -> Iterator[Finding]:
    """Where the GPU is a guess, report what other GPUs would meet, one step less severely."""
    known, found = trial.rules(), {}
    gpus: dict[Rule, dict[str, None]] = {}
    for sm in GENERATIONS:
        other = trial.on(replace(trial.deployment, gpu=f"sm{sm}"))
        for rule, case in other.met():
            if rule not in known:
                found[rule] = other.report(rule, case)
                gpus.setdefault(rule, {})[other.deployment.gpu] = None
    for rule, item in found.items():
        message = f"The GPU is a guess; give --gpu. On {', '.join(gpus[rule])}: {item.message}"
        yield replace(item, severity="warning" if item.severity == "error" else "info", message=message)


def kv_cache_dtype(model: Model) -> str | None:
    """Return the --kv-cache-dtype to serve with. A format that is not judged is overridden, as vLLM would obey it."""
    if model.kv_cache is None or model.dialect not in _LOADS_KV_SCALES:
        return None
    return "fp8" if model.kv_cache == "fp8" else "bfloat16"


def _linears(case: Case) -> list[str]:
    modules = [] if case.experts else list(case.module_class.modules)
    if case.traits.role == "qkv_proj":
        return [name.removesuffix(QKV_ROLES[0]) + role for name in modules for role in QKV_ROLES]
    return modules


def judge(profile: Profile, model: Model, deployment: Deployment) -> Verdict:
    """Apply the family's rules to the model as stored."""
    trial = _Trial(profile, model, module_classes(model), deployment)
    met = trial.met()
    findings = [*(trial.report(rule, case) for rule, case in met), *_unknown_settings(deployment)]
    if deployment.origins.get("gpu") == "assumed":
        findings += _on_other_gpus(trial)
    # A backend that the user named is theirs to change.
    backends = [rule.workaround for rule, _ in met if not deployment.moe_backend and trial.workaround_works(rule)]
    experts = sorted((case for case in trial.cases() if case.experts), key=lambda case: not case.quantized)
    return Verdict(
        findings=fold(findings),
        kernel=experts[0].kernel if experts else None,
        quantizes_expert_inputs=any(map(quantizes_activations, experts)),
        quantized_linear_inputs=() if model.dialect in PLUGIN_DIALECTS else deployment.input_formats,
        quantizes_kv_cache=kv_cache_dtype(model) == "fp8",
        unfit_matrices=tuple(name for rule, case in met if rule.avoided_in_bf16 for name in _linears(case)),
        workaround=replace(deployment, moe_backend=backends[0]) if backends else None,
    )


def working_tp_degrees(profile: Profile, model: Model, deployment: Deployment) -> list[int]:
    """Return the TP degrees, up to 16, that the stored sizes allow. What fails at any degree is not counted."""
    deployment = replace(deployment, vllm=deployment.vllm or NEWEST_VLLM)
    trial = _Trial(profile, model, module_classes(model), deployment)
    met = {tp: trial.on(replace(deployment, tp=tp)).rules() for tp in (1, 2, 4, 8, 16)}
    unrelated = met[1] - set(sizes.RULES)
    return [tp for tp, rules in met.items() if all(rule.severity == "warning" for rule in rules - unrelated)]
