"""vLLM behind the engine interface."""

from collections.abc import Sequence

from ckptfix.engines.deployment import Deployment
from ckptfix.engines.interface import CheckpointTraits, Engine, Requirements, RuleDescription, Suspect, Verdict
from ckptfix.engines.vllm import suspects, verdict
from ckptfix.engines.vllm.profiles import PROFILES
from ckptfix.engines.vllm.requirements import requirements_of
from ckptfix.findings import finding
from ckptfix.models.architecture import Family
from ckptfix.models.model import Model
from ckptfix.remedies import as_argument


class Vllm(Engine):
    """The releases in `releases.py`, for the families in `profiles/`."""

    def is_named_in(self, deployment: Deployment) -> bool:
        return deployment.vllm is not None

    def supports(self, family: Family) -> bool:
        return family.name in PROFILES and not family.is_inferred

    def judge(self, model: Model, deployment: Deployment) -> Verdict:
        family = model.architecture.family
        if not self.is_named_in(deployment):
            return Verdict(is_supported=self.supports(family))
        wrapper, profile = model.architecture.wrapper, PROFILES.get(family.name)
        if profile is None or not self.supports(family) or (wrapper and wrapper.model_class not in profile.wrappers):
            title = (wrapper.model_class[:60] if wrapper else "") or family.title
            detail = f"ckptfix does not know how vLLM loads {title}, and has not judged whether it serves."
            item = finding("engine-not-judged", "model_type", detail, rule="engine-not-judged")
            left_open = "whether the engine serves it: ckptfix has no profile for this family"
            return Verdict(findings=(item,), not_checked=(left_open,), is_supported=False)
        return verdict.judge(profile, model, deployment)

    def requirements(self, family: Family, deployment: Deployment) -> Requirements:
        return requirements_of(PROFILES[family.name].loader, deployment)

    def working_tp_degrees(self, model: Model, deployment: Deployment) -> list[int]:
        family = model.architecture.family
        return verdict.working_tp_degrees(PROFILES[family.name], model, deployment) if self.supports(family) else []

    def serve_flags(self, model: Model, deployment: Deployment) -> list[str]:
        flags = []
        if deployment.tp > 1:
            flags += ["--tensor-parallel-size", str(deployment.tp)]
        if deployment.dp > 1:
            flags += ["--data-parallel-size", str(deployment.dp)]
        if deployment.ep:
            flags.append("--enable-expert-parallel")
        if deployment.moe_backend:
            flags += ["--moe-backend", deployment.moe_backend]
        if cache := verdict.kv_cache_dtype(model):
            flags += ["--kv-cache-dtype", cache]
        if PROFILES[model.architecture.family.name].needs_remote_code(model.architecture):
            flags.append("--trust-remote-code")
        return flags

    def serve_command(self, path: str, flags: Sequence[str]) -> list[str]:
        return ["vllm", "serve", as_argument(path), *flags]

    def describe_rules(self) -> list[RuleDescription]:
        rules = dict.fromkeys(rule for profile in PROFILES.values() for rule in profile.rules)
        return [rule.describe() for rule in rules]

    def likely_fault(self, traits: CheckpointTraits, deployment: Deployment, gpu_is_known: bool) -> Suspect:
        return suspects.likely_fault(traits, deployment, gpu_is_known)

    def why_biases_are_dropped(self, traits: CheckpointTraits) -> Suspect:
        return suspects.why_biases_are_dropped(traits)
