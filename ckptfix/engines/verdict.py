"""Whether a stored model serves on a deployment."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ckptfix.engines import faults, loading, sizes
from ckptfix.engines.case import GENERATIONS, NEWEST, OLDEST, PLUGIN_LAYOUTS, Case, nearest_release
from ckptfix.engines.deployment import NEWEST_VLLM, Deployment
from ckptfix.engines.kernels import BACKENDS, choose_kernel, quantizes_activations
from ckptfix.engines.parts import Part, parts_of
from ckptfix.engines.rule import Rule
from ckptfix.findings import Finding, finding, fold
from ckptfix.models.model import Model

__all__ = ["PLUGIN_LAYOUTS", "Verdict", "judge", "kv_cache_dtype", "serve_command", "working_tp_degrees"]

RULES = (*loading.RULES, *sizes.RULES, *faults.RULES)
_LOADS_KV_SCALES = ("modelopt", "compressed-tensors", *PLUGIN_LAYOUTS)


@dataclass(frozen=True)
class Verdict:
    findings: tuple[Finding, ...] = ()
    kernel: str | None = None
    """The MoE kernel that vLLM would choose, by its --moe-backend name."""
    quantizes_activations: bool = False
    avoiding: Deployment | None = None
    """The deployment with the flags that avoid the engine faults found, where some do."""


@dataclass(frozen=True)
class _Trial:
    """A model's parts on one deployment, and the rules that they meet there."""

    model: Model
    parts: list[Part]
    deployment: Deployment

    def changed(self, **settings: str | int) -> "_Trial":
        return replace(self, deployment=replace(self.deployment, **settings))  # type: ignore[arg-type]

    def cases(self) -> list[Case]:
        cases = [Case(self.model, self.deployment, part) for part in self.parts]
        return [replace(case, kernel=choose_kernel(case)) if case.experts else case for case in cases]

    def met(self) -> list[tuple[Rule, Case]]:
        cases = self.cases()
        return [(rule, case) for rule in RULES for case in cases if rule.applies(case)]

    def rules(self) -> set[Rule]:
        return {rule for rule, _ in self.met()}

    def has_way_round(self, rule: Rule) -> bool:
        """Whether the rule's backend clears it here, and brings no new trouble."""
        return rule.workaround is not None and self.changed(moe_backend=rule.workaround).rules() <= self.rules() - {
            rule
        }

    def report(self, rule: Rule, case: Case) -> Finding:
        return rule.report(case, self.has_way_round(rule))


def _unknown_settings(deployment: Deployment) -> Iterator[Finding]:
    if deployment.moe_backend not in (None, *BACKENDS):
        yield finding("backend-unknown", f"--moe-backend {deployment.moe_backend}")
    if deployment.release != (0, nearest := nearest_release(deployment)):
        detail = f"ckptfix knows vLLM 0.{OLDEST} to 0.{NEWEST}, and judges {deployment.vllm} as 0.{nearest}."
        yield finding("vllm-unknown", "--vllm", detail)


def _on_other_gpus(trial: _Trial) -> Iterator[Finding]:
    """Where the GPU is a guess, what other GPUs would meet, one step less severe."""
    known, found = trial.rules(), {}
    gpus: dict[Rule, dict[str, None]] = {}
    for other in (trial.changed(gpu=f"sm{sm}") for sm in GENERATIONS):
        for rule, case in other.met():
            if rule not in known:
                found[rule] = other.report(rule, case)
                gpus.setdefault(rule, {})[other.deployment.gpu] = None
    for rule, item in found.items():
        message = f"The GPU is a guess; give --gpu. On {', '.join(gpus[rule])}: {item.message}"
        yield replace(item, severity="warning" if item.severity == "error" else "info", message=message)


def judge(model: Model, deployment: Deployment) -> Verdict:
    """`model` is as stored, padding included. No value is read."""
    if deployment.vllm is None:
        return Verdict()
    trial = _Trial(model, parts_of(model), deployment)
    met = trial.met()
    findings = [*(trial.report(rule, case) for rule, case in met), *_unknown_settings(deployment)]
    if deployment.origins.get("gpu") == "assumed":
        findings += _on_other_gpus(trial)
    # A backend that the user named is theirs to change.
    ways = [rule.workaround for rule, _ in met if not deployment.moe_backend and trial.has_way_round(rule)]
    experts = sorted((case for case in trial.cases() if case.experts), key=lambda case: not case.quantized)
    return Verdict(
        fold(findings),
        kernel=experts[0].kernel if experts else None,
        quantizes_activations=any(map(quantizes_activations, experts)),
        avoiding=replace(deployment, moe_backend=ways[0]) if ways else None,
    )


def working_tp_degrees(model: Model, deployment: Deployment) -> list[int]:
    """The TP degrees, up to 16, at which the stored sizes can be split. What fails at any degree is not counted."""
    trial = _Trial(model, parts_of(model), replace(deployment, vllm=deployment.vllm or NEWEST_VLLM))
    met = {tp: trial.changed(tp=tp).rules() for tp in (1, 2, 4, 8, 16)}
    unrelated = met[1] - set(sizes.RULES)
    return [tp for tp, rules in met.items() if all(rule.severity == "warning" for rule in rules - unrelated)]


def kv_cache_dtype(model: Model) -> str | None:
    """The --kv-cache-dtype to serve with. A format that is not judged is overridden, since vLLM would obey it."""
    if model.kv_cache is None or model.dialect not in _LOADS_KV_SCALES:
        return None
    return "fp8" if model.kv_cache == "fp8" else "bfloat16"


def serve_command(path: str, model: Model, deployment: Deployment) -> list[str]:
    command = ["vllm", "serve", f"./{path}" if path.startswith("-") else path]
    command += ["--tensor-parallel-size", str(deployment.tp)] * (deployment.tp > 1)
    command += ["--data-parallel-size", str(deployment.dp)] * (deployment.dp > 1)
    command += ["--enable-expert-parallel"] * deployment.ep
    command += ["--moe-backend", deployment.moe_backend] if deployment.moe_backend else []
    if cache := kv_cache_dtype(model):
        command += ["--kv-cache-dtype", cache]
    return command
