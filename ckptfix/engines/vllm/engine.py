"""vLLM behind the engine interface."""

import os
from collections.abc import Mapping

from ckptfix.engines import flags
from ckptfix.engines.base import BaseEngine
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.interface import HOLD_MODULE, CheckpointTraits, Requirements, RuleDescription, Suspect
from ckptfix.engines.vllm import fitting, suspects
from ckptfix.engines.vllm.flags import GRAMMAR
from ckptfix.engines.vllm.kernels import BACKENDS
from ckptfix.engines.vllm.linear_kernels import DISABLED_KERNELS
from ckptfix.engines.vllm.profile import Profile
from ckptfix.engines.vllm.profiles import PROFILES
from ckptfix.engines.vllm.releases import NEWEST, OLDEST, nearest_release, since
from ckptfix.engines.vllm.requirements import requirements_of
from ckptfix.engines.vllm.server import declared_cache_flag
from ckptfix.engines.vllm.settings import ALLOWS_LONG_CONTEXT, PLUGINS
from ckptfix.engines.vllm.trial import VllmTrial
from ckptfix.models.architecture import Family
from ckptfix.models.model import Model

_DEFAULT_LOGPROBS = 20
_RUST_FRONTEND = "VLLM_USE_RUST_FRONTEND"


class Vllm(BaseEngine):
    """The releases in `releases.py`, for the families in `profiles/`."""

    name = "vllm"
    variables = (DISABLED_KERNELS, PLUGINS, ALLOWS_LONG_CONTEXT)
    tokenizer_flag = "--tokenizer"
    grammar = GRAMMAR
    oldest, newest = (0, OLDEST), (0, NEWEST)
    backends = BACKENDS
    kernel_flags = ("--attention-backend", "--linear-backend", "--all2all-backend")
    weights_rule = fitting.WEIGHTS
    overrides_flag = "--hf-overrides"
    key_variable = "VLLM_API_KEY"
    default_port = 8000
    unprobed_flags = ("--uds", "--ssl-certfile", "--headless", "--grpc")

    def supports(self, family: Family) -> bool:
        return family.name in PROFILES and not family.is_inferred

    def _profile(self, model: Model) -> Profile | None:
        family, wrapper = model.architecture.family, model.architecture.wrapper
        profile = PROFILES[family.name] if self.supports(family) else None
        return None if profile and wrapper and wrapper.model_class not in profile.wrappers else profile

    def trial(self, model: Model, deployment: Deployment) -> VllmTrial | None:
        profile = self._profile(model)
        return VllmTrial(model, deployment, profile) if profile else None

    def requirements(self, family: Family, deployment: Deployment) -> Requirements:
        return requirements_of(PROFILES[family.name].loader, deployment)

    def expert_ranks(self, deployment: Deployment) -> int:
        return deployment.expert_ranks

    def later_releases(self, deployment: Deployment) -> list[Deployment]:
        later = since(nearest_release(deployment) + 1) if deployment.has_engine else ()
        return [deployment.on_engine(self.name, f"0.{release}.0") for release in later]

    def runs_unasked_code(self, model: Model, deployment: Deployment) -> bool:
        profile, is_asked = self._profile(model), flags.has(deployment.engine_flags, "--trust-remote-code")
        return profile is not None and profile.needs_remote_code(model.architecture) and not is_asked

    def needed_flags(self, model: Model, deployment: Deployment) -> Mapping[str, str | None]:
        names = GRAMMAR.setting_flags
        needed = {
            names["tp"]: str(deployment.tp) if deployment.tp > 1 else None,
            names["dp"]: str(deployment.dp) if deployment.dp > 1 else None,
            names["ep"]: flags.ON if deployment.ep else None,
            names["moe_backend"]: deployment.moe_backend,
        }
        if profile := self._profile(model):
            is_float16 = "float16" in (model.config.get("dtype"), model.config.get("torch_dtype"))
            needed["--dtype"] = "bfloat16" if is_float16 and model.architecture.family.overflows_float16 else None
            needed["--kv-cache-dtype"] = declared_cache_flag(profile.loader, model, deployment)
            needed["--trust-remote-code"] = flags.ON if profile.needs_remote_code(model.architecture) else None
        return needed

    def suggested_flags(self, model: Model, deployment: Deployment) -> list[str]:
        profile, given, suggested = self._profile(model), deployment.engine_flags, []
        if not (profile and model.architecture.expert_groups):  # A family's older, dense models write other formats.
            return []
        if not flags.has(given, "--reasoning-parser"):
            suggested += ["--reasoning-parser", profile.reasoning_parser]
        if not flags.has(given, "--tool-call-parser"):
            suggested += ["--tool-call-parser", profile.tool_parser]
            suggested += [] if flags.has(given, "--enable-auto-tool-choice") else ["--enable-auto-tool-choice"]
        return suggested

    def obstacle_to_probing(self, given: flags.EngineFlags) -> str | None:
        if flags.count(given, "--max-logprobs") in range(_DEFAULT_LOGPROBS):
            return f"it needs {_DEFAULT_LOGPROBS} log-probabilities for each token, and --max-logprobs allows fewer"
        return super().obstacle_to_probing(given)

    def holding(self, deployment: Deployment) -> tuple[list[str], dict[str, str]]:
        if os.environ.get(_RUST_FRONTEND) == "1":  # It takes no middleware, and the user has asked for it.
            return [], {}
        return ["--middleware", f"{HOLD_MODULE}.HoldClients"], {_RUST_FRONTEND: "0"}

    def describe_rules(self) -> list[RuleDescription]:
        rules = dict.fromkeys(rule for profile in PROFILES.values() for rule in profile.rules)
        return [*(rule.describe() for rule in rules), *fitting.DESCRIPTIONS]

    def likely_fault(self, traits: CheckpointTraits, deployment: Deployment, gpu_is_known: bool) -> Suspect:
        return suspects.likely_fault(traits, deployment, gpu_is_known)

    def why_biases_are_dropped(self, traits: CheckpointTraits) -> Suspect:
        return suspects.why_biases_are_dropped(traits)
