"""vLLM behind the engine interface."""

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

from ckptfix.engines.deployment import Deployment, EngineFlag
from ckptfix.engines.interface import (
    CheckpointTraits,
    Endpoint,
    Engine,
    Memory,
    Requirements,
    RuleDescription,
    Suspect,
    Verdict,
)
from ckptfix.engines.vllm import command, fitting, flags, suspects, verdict
from ckptfix.engines.vllm.linear_kernels import DISABLED_KERNELS
from ckptfix.engines.vllm.profile import Profile
from ckptfix.engines.vllm.profiles import PROFILES
from ckptfix.engines.vllm.releases import nearest_release, since
from ckptfix.engines.vllm.requirements import requirements_of
from ckptfix.engines.vllm.settings import ALLOWS_LONG_CONTEXT, PLUGINS
from ckptfix.engines.vllm.workaround import dropping, setting
from ckptfix.findings import finding
from ckptfix.models.architecture import Family
from ckptfix.models.model import Model
from ckptfix.remedies import Flags, as_argument, flags_of
from ckptfix.storage.sources import Place


def _not_judged(model: Model, deployment: Deployment) -> Verdict:
    """Only the stored size is known, which the weights take at least."""
    wrapper, card = model.architecture.wrapper, deployment.card
    title = (wrapper.model_class[:60] if wrapper else "") or model.architecture.family.title
    detail = f"ckptfix does not know how vLLM loads {title}, and has not judged whether it serves."
    findings = [finding("engine-not-judged", "model_type", detail, rule="engine-not-judged")]
    matrices = (model.matrices[slot.name] for slot in model.slots() if not slot.is_mtp)
    stored = sum(min(matrix.codes.nbytes, 2 * matrix.shape[0] * matrix.shape[1]) for matrix in matrices)
    share = stored // (deployment.gpus * max(1, flags.count(deployment.engine_flags, "--pipeline-parallel-size") or 1))
    fits = None
    if card.memory and share > card.memory and not flags.has(deployment.engine_flags, "--cpu-offload-gb"):
        findings.insert(0, fitting.weights_do_not_fit(share, card.memory, deployment, None))
        fits = False
    return Verdict(
        findings=tuple(findings),
        not_checked=("whether the engine serves it: ckptfix has no profile for this family",),
        is_supported=False,
        memory=Memory(fits=fits, weight_bytes=share, gpu_bytes=card.memory),
    )


class Vllm(Engine):
    """The releases in `releases.py`, for the families in `profiles/`."""

    variables = (DISABLED_KERNELS, PLUGINS, ALLOWS_LONG_CONTEXT)

    def is_named_in(self, deployment: Deployment) -> bool:
        return deployment.vllm is not None

    def supports(self, family: Family) -> bool:
        return family.name in PROFILES and not family.is_inferred

    def _profile(self, model: Model) -> Profile | None:
        family, wrapper = model.architecture.family, model.architecture.wrapper
        profile = PROFILES[family.name] if self.supports(family) else None
        return None if profile and wrapper and wrapper.model_class not in profile.wrappers else profile

    def judge(self, model: Model, deployment: Deployment, ignored: Container[str] = ()) -> Verdict:
        if not self.is_named_in(deployment):
            return Verdict(is_supported=self.supports(model.architecture.family))
        profile = self._profile(model)
        return verdict.judge(profile, model, deployment, ignored) if profile else _not_judged(model, deployment)

    def requirements(self, family: Family, deployment: Deployment) -> Requirements:
        return requirements_of(PROFILES[family.name].loader, deployment)

    def working_tp_degrees(self, model: Model, deployment: Deployment) -> list[int]:
        family = model.architecture.family
        return verdict.working_tp_degrees(PROFILES[family.name], model, deployment) if self.supports(family) else []

    def later_releases(self, deployment: Deployment) -> list[Deployment]:
        later = since(nearest_release(deployment) + 1) if self.is_named_in(deployment) else ()
        return [replace(deployment, vllm=f"0.{release}.0") for release in later]

    def without_backend(self, deployment: Deployment) -> Deployment:
        return dropping("--moe-backend").applied_to(deployment)

    def with_tp(self, deployment: Deployment, tp: int) -> Deployment:
        return setting(flags.SETTING_FLAGS["tp"], tp).applied_to(replace(deployment, tp=tp))

    def read_flags(self, words: Sequence[str]) -> tuple[EngineFlag, ...]:
        return flags.read_flags(words)

    def settings_in(self, given: tuple[EngineFlag, ...]) -> dict[str, tuple[str, Any]]:
        return {setting: (name, flags.value_of(given, name)) for setting, name in flags.SETTING_FLAGS.items()}

    def flags_by_option(self, deployment: Deployment) -> Flags:
        options = {name: next(iter(flags_of(**{setting: True}))) for setting, name in flags.SETTING_FLAGS.items()}
        grouped: dict[str, tuple[str, ...]] = {}
        for flag in deployment.engine_flags:
            option = options.get(flag.name, flag.name)
            grouped[option] = (*grouped.get(option, ()), *flag.words)
        return grouped

    def revision(self, given: tuple[EngineFlag, ...]) -> str | None:
        return flags.value_of(given, "--revision")

    def brings_tokenizer(self, deployment: Deployment) -> bool:
        return any(flags.has(deployment.engine_flags, name) for name in ("--tokenizer", "--skip-tokenizer-init"))

    def brings_chat_template(self, deployment: Deployment) -> bool:
        return self.brings_tokenizer(deployment) or flags.has(deployment.engine_flags, "--chat-template")

    def runs_unasked_code(self, model: Model, deployment: Deployment) -> bool:
        profile, is_asked = self._profile(model), flags.has(deployment.engine_flags, "--trust-remote-code")
        return profile is not None and profile.needs_remote_code(model.architecture) and not is_asked

    def serve_command(self, model: Model, deployment: Deployment, place: Place) -> list[str]:
        return command.serve_command(self._profile(model), model, deployment, place)

    def naming_flags(self, deployment: Deployment, name: str) -> list[str]:
        is_named = flags.has(deployment.engine_flags, "--served-model-name")
        return [] if is_named else ["--served-model-name", as_argument(name)]

    def suggested_flags(self, model: Model, deployment: Deployment) -> list[str]:
        profile = self._profile(model)
        return command.suggested_flags(profile, model, deployment) if profile else []

    def endpoint(self, deployment: Deployment) -> Endpoint:
        return command.endpoint(deployment)

    def describe_rules(self) -> list[RuleDescription]:
        rules = dict.fromkeys(rule for profile in PROFILES.values() for rule in profile.rules)
        return [*(rule.describe() for rule in rules), *fitting.DESCRIPTIONS]

    def likely_fault(self, traits: CheckpointTraits, deployment: Deployment, gpu_is_known: bool) -> Suspect:
        return suspects.likely_fault(traits, deployment, gpu_is_known)

    def why_biases_are_dropped(self, traits: CheckpointTraits) -> Suspect:
        return suspects.why_biases_are_dropped(traits)
