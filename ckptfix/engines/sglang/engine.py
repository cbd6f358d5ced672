"""SGLang, for the families in `profiles/`. Their multimodal wrappers are not judged."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from ckptfix.engines import flags
from ckptfix.engines.common_faults import common_rules
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.engine import HOLD_MODULE, Engine, Profile
from ckptfix.engines.memory import Budget, weight_bytes
from ckptfix.engines.refusals import refusals
from ckptfix.engines.requirements import HUMMING, MARLIN, NVFP4_GROUP, Requirements
from ckptfix.engines.rules import Case, Rule
from ckptfix.engines.settings import EngineSettings
from ckptfix.engines.sglang import settings, sizes
from ckptfix.engines.sglang.flags import (
    COMMAND_LINE,
    CUTLASS,
    EP_SIZE,
    FLASHINFER_MXFP4,
    MARLIN_RUNNER,
    OVERRIDES,
    RUNNER,
    TRITON,
    TRTLLM,
    attention_replicas,
    config_dtype,
    on_runner,
)
from ckptfix.engines.sglang.memory import MEMORY_RULES, SglangBudget, held_bytes
from ckptfix.engines.sglang.profiles import gpt_oss, nemotron_h
from ckptfix.models.model import Model
from ckptfix.storage.documents import Document, section

_PLUGINS = "SGLANG_PLUGINS"
_OBEYS_CACHE_LABEL = ("modelopt", "compressed-tensors")
_FOR_EVERY_FAMILY = (*settings.RULES, *refusals("sglang", RUNNER, on_runner), *common_rules("sglang"), *sizes.RULES)
_PROFILES = {profile.family: profile for profile in (gpt_oss.PROFILE, nemotron_h.PROFILE)}


def _expert_parallel_size(deployment: Deployment) -> int:
    """Return among how many ranks the experts are dealt out. SGLang's DP makes replicas, which share nothing."""
    if flags.choice(deployment.engine_flags, "--moe-a2a-backend"):
        return deployment.tp
    return max(1, flags.count(deployment.engine_flags, EP_SIZE) or (deployment.tp if deployment.ep else 1))


def _overridden_config(model: Model, deployment: Deployment) -> Document:
    with suppress(ValueError, RecursionError):  # A rule reports that.
        return model.config | section(json.loads(flags.value_of(deployment.engine_flags, OVERRIDES) or "{}"))
    return model.config


class Sglang(Engine):
    """What `sglang serve` does with a checkpoint."""

    name = "sglang"
    command_line = COMMAND_LINE
    variables = (settings.ALLOWS_LONG_CONTEXT, sizes.FORCES_FP8_MARLIN)
    profiles = _PROFILES
    backends = (TRITON, MARLIN_RUNNER, CUTLASS, TRTLLM, FLASHINFER_MXFP4, "humming")
    memory_rules = MEMORY_RULES

    def parallel_mode(self, deployment: Deployment) -> str:
        return super().parallel_mode(replace(deployment, dp=1, ep=_expert_parallel_size(deployment) > 1))

    def expert_ranks(self, deployment: Deployment) -> int:
        return max(1, deployment.tp // _expert_parallel_size(deployment))

    def settings(self, model: Model, deployment: Deployment, profile: Profile) -> EngineSettings:
        given = deployment.engine_flags
        config = _overridden_config(model, deployment)
        attention_ranks = max(1, deployment.tp // attention_replicas(deployment))
        ranks = {"experts": self.expert_ranks(deployment), "latent": 1, "router": 1}
        ranks |= dict.fromkeys(("attention", "mamba", "embedding"), attention_ranks)
        if flags.choice(given, "--moe-a2a-backend") == "deepep":
            ranks["shared experts"] = 1
        declares_fp8_cache = model.kv_cache == "fp8" and model.dialect in _OBEYS_CACHE_LABEL
        return EngineSettings(
            model=model,
            deployment=deployment,
            loader=profile.loader,
            release=self.nearest_release(deployment),
            config=config,
            ranks=ranks,
            expert_parallel_size=_expert_parallel_size(deployment),
            kv_cache_dtype=flags.choice(given, "--kv-cache-dtype") or ("fp8_e4m3" if declares_fp8_cache else None),
            mamba_state_dtype=flags.choice(given, "--mamba-ssm-dtype") or str(config.get("mamba_ssm_dtype", "float32")),
            asked_length=flags.count(given, "--context-length"),
            default_length=2048,
        )

    def rules(self, profile: Profile) -> tuple[Rule, ...]:
        return (*_FOR_EVERY_FAMILY, *profile.faults)

    def unjudged_flags(self, case: Case) -> Iterator[str]:
        return settings.unjudged_flags(case)

    def budget(self, settings: EngineSettings, cases: list[Case]) -> Budget:
        return SglangBudget(settings, weight_bytes(settings, cases, held_bytes))

    def requirements(self, profile: Profile, deployment: Deployment) -> Requirements:
        return Requirements(
            targets=profile.targets,
            marlin=MARLIN,
            humming=HUMMING,
            intermediate_ranks=1,
            loads_quantized_lm_head=profile.loader.takes_quantized_lm_head,
            loads_modelopt_experts=profile.loader.takes_modelopt_experts,
            splits_zero_points=True,
            nvfp4_group=NVFP4_GROUP,
            nvfp4_width=MARLIN.tile,
            mxfp4_width=MARLIN.tile,
            modelopt_share=NVFP4_GROUP,
            integer_width=MARLIN.wide_tile,
            integer_shares={group: max(group, MARLIN.tile) for group in MARLIN.groups},
            integer_row=MARLIN.tile,
        )

    def needed_flags(self, model: Model, deployment: Deployment) -> Mapping[str, str | None]:
        tp = str(deployment.tp) if deployment.tp > 1 else None
        # Where the config has no dtype, or float32, SGLang takes float16. For MXFP4 it always takes bfloat16.
        is_open = config_dtype(_overridden_config(model, deployment)) in (None, "float32") and model.dialect != "mxfp4"
        return {
            "--tp-size": tp,
            "--dp-size": str(deployment.dp) if deployment.dp > 1 else None,
            EP_SIZE: tp if deployment.ep else None,
            RUNNER: deployment.moe_backend,
            "--dtype": "bfloat16" if is_open else None,
        }

    def holding(self, deployment: Deployment) -> tuple[list[str], dict[str, str]]:
        """Its own warm-up comes through the port, and would be held too. The probe warms it as well."""
        warmups = filter(None, (HOLD_MODULE, flags.value_of(deployment.engine_flags, "--warmups")))
        allowed = os.environ.get(_PLUGINS)
        env = {_PLUGINS: f"{allowed},{HOLD_MODULE}"} if allowed else {}
        return ["--warmups", ",".join(warmups), "--skip-server-warmup"], env
