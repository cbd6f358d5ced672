"""SGLang behind the engine interface."""

import os
from collections.abc import Mapping
from typing import Any

from ckptfix.engines import flags
from ckptfix.engines.base import BaseEngine
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.flags import EngineFlags
from ckptfix.engines.interface import HOLD_MODULE, CheckpointTraits, Requirements, RuleDescription, Suspect
from ckptfix.engines.kernel_sizes import HUMMING, MARLIN, NVFP4_GROUP
from ckptfix.engines.sglang import memory
from ckptfix.engines.sglang.flags import EP_SIZE, GRAMMAR, OVERRIDES, RUNNER
from ckptfix.engines.sglang.profile import SglangProfile
from ckptfix.engines.sglang.profiles import PROFILES
from ckptfix.engines.sglang.rule import RELEASE
from ckptfix.engines.sglang.runners import RUNNERS, TRITON
from ckptfix.engines.sglang.server import SglangServer, expert_ranks
from ckptfix.engines.sglang.settings import ALLOWS_LONG_CONTEXT
from ckptfix.engines.sglang.sizes import FORCES_FP8_MARLIN
from ckptfix.engines.sglang.trial import SglangTrial
from ckptfix.models.architecture import Family
from ckptfix.models.model import Model
from ckptfix.remedies import Remedy, by_converting, by_verifying

_PLUGINS = "SGLANG_PLUGINS"


class Sglang(BaseEngine):
    """One release, for the families in `profiles/`. Their multimodal wrappers are not judged."""

    name = "sglang"
    variables = (ALLOWS_LONG_CONTEXT, FORCES_FP8_MARLIN)
    tokenizer_flag = "--tokenizer-path"
    grammar = GRAMMAR
    oldest = newest = RELEASE
    backends = RUNNERS
    kernel_flags = ("--attention-backend", "--fp4-gemm-backend", "--moe-a2a-backend")
    weights_rule = memory.WEIGHTS
    overrides_flag = OVERRIDES
    default_port = 30000
    unprobed_flags = ("--ssl-certfile", "--grpc-mode")

    def supports(self, family: Family) -> bool:
        return family.name in PROFILES and not family.is_inferred

    def _profile(self, model: Model) -> SglangProfile | None:
        architecture = model.architecture
        return (
            PROFILES[architecture.family.name]
            if self.supports(architecture.family) and not architecture.wrapper
            else None
        )

    def trial(self, model: Model, deployment: Deployment) -> SglangTrial | None:
        profile = self._profile(model)
        return SglangTrial(model, deployment, profile) if profile else None

    def requirements(self, family: Family, deployment: Deployment) -> Requirements:
        profile = PROFILES[family.name]
        return Requirements(
            targets=profile.targets,
            marlin=MARLIN,
            humming=HUMMING,
            intermediate_ranks=1,
            loads_quantized_lm_head=profile.takes_quantized_linears,
            loads_modelopt_experts=profile.takes_quantized_linears,
            splits_zero_points=True,
            nvfp4_group=NVFP4_GROUP,
            nvfp4_width=MARLIN.tile,
            mxfp4_width=MARLIN.tile,
            modelopt_share=NVFP4_GROUP,
            integer_width=MARLIN.wide_tile,
            integer_shares={group: max(group, MARLIN.tile) for group in MARLIN.groups},
            integer_row=MARLIN.tile,
        )

    def expert_ranks(self, deployment: Deployment) -> int:
        return expert_ranks(deployment)

    def later_releases(self, deployment: Deployment) -> list[Deployment]:
        return []

    def settings_in(self, given: EngineFlags) -> dict[str, tuple[str, Any]]:
        size = flags.count(given, EP_SIZE)
        return super().settings_in(given) | {"ep": (EP_SIZE, None if size is None else size > 1)}

    def runs_unasked_code(self, model: Model, deployment: Deployment) -> bool:
        return False

    def needed_flags(self, model: Model, deployment: Deployment) -> Mapping[str, str | None]:
        tp = str(deployment.tp) if deployment.tp > 1 else None
        # Where the config has no dtype, or float32, SGLang takes float16. For MXFP4 it always takes bfloat16.
        is_open = SglangServer(model, deployment).config_dtype in (None, "float32") and model.dialect != "mxfp4"
        return {
            "--tp-size": tp,
            "--dp-size": str(deployment.dp) if deployment.dp > 1 else None,
            EP_SIZE: tp if deployment.ep else None,
            RUNNER: deployment.moe_backend,
            "--dtype": "bfloat16" if is_open else None,
        }

    def suggested_flags(self, model: Model, deployment: Deployment) -> list[str]:
        profile = self._profile(model)
        if not (profile and model.architecture.expert_groups):  # A family's older, dense models write other formats.
            return []
        parsers = {"--reasoning-parser": profile.reasoning_parser, "--tool-call-parser": profile.tool_parser}
        return [word for flag in parsers.items() if not flags.has(deployment.engine_flags, flag[0]) for word in flag]

    def obstacle_to_probing(self, given: EngineFlags) -> str | None:
        if flags.count(given, "--node-rank"):
            return "only the node of rank 0 answers requests"
        return super().obstacle_to_probing(given)

    def holding(self, deployment: Deployment) -> tuple[list[str], dict[str, str]]:
        """Its own warm-up comes through the port, and would be held too. The probe warms it as well."""
        warmups = filter(None, (HOLD_MODULE, flags.value_of(deployment.engine_flags, "--warmups")))
        allowed = os.environ.get(_PLUGINS)
        env = {_PLUGINS: f"{allowed},{HOLD_MODULE}"} if allowed else {}
        return ["--warmups", ",".join(warmups), "--skip-server-warmup"], env

    def describe_rules(self) -> list[RuleDescription]:
        rules = dict.fromkeys(rule for profile in PROFILES.values() for rule in profile.rules)
        return [*(rule.describe() for rule in rules), *memory.DESCRIPTIONS]

    def likely_fault(self, traits: CheckpointTraits, deployment: Deployment, gpu_is_known: bool) -> Suspect:
        profile = PROFILES.get(traits.family)
        if profile and (suspect := profile.suspect(traits)):
            return suspect
        if traits.worst_input_scale and (traits.fp8_inputs or "nvfp4" in deployment.input_formats or not gpu_is_known):
            cause = f"Likely cause: {traits.worst_input_scale} is too small, so a kernel that rounds its inputs clips."
            return Suspect(cause, by_converting("Drop the input scales:", "--weight-only"))
        remedy = by_verifying("Check that it serves this checkpoint. For known faults:")
        return Suspect("No fault that ckptfix knows for this kind of checkpoint fits.", remedy)

    def why_biases_are_dropped(self, traits: CheckpointTraits) -> Suspect:
        remedy = Remedy(f"Serve with {RUNNER} {TRITON}.")
        return Suspect("SGLang's FlashInfer runners do that.", remedy, "source", "sglang-flashinfer-drops-biases")
