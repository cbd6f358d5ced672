"""vLLM, for the families in `profiles/`."""

import os
from collections.abc import Iterator, Mapping
from math import lcm

from ckptfix.engines import flags
from ckptfix.engines.common_faults import common_rules
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.engine import HOLD_MODULE, Engine, Profile
from ckptfix.engines.memory import Budget, weight_bytes
from ckptfix.engines.refusals import refusals
from ckptfix.engines.requirements import HUMMING, MARLIN, NVFP4_GROUP, Requirements
from ckptfix.engines.rules import Case, Rule
from ckptfix.engines.settings import EngineSettings
from ckptfix.engines.vllm import faults, linear_kernels, plugin, settings, sizes
from ckptfix.engines.vllm.flags import CHOSEN_BY_VLLM, COMMAND_LINE, on_backend
from ckptfix.engines.vllm.footprint import held_bytes
from ckptfix.engines.vllm.memory import MEMORY_RULES, VllmBudget
from ckptfix.engines.vllm.profiles import gpt_oss, nemotron_h
from ckptfix.formats.schemes import Mxfp4
from ckptfix.models.model import Model

_RUST_FRONTEND = "VLLM_USE_RUST_FRONTEND"
_FIRST_TO_UNTIE_A_STORED_HEAD = 29
# Only `convert` knows of these older releases, so that it writes its best output there too.
_FIRST_WITH_QUANTIZED_LM_HEAD = 23
_FIRST_TO_PAD_SHARES = 24
_FOR_EVERY_FAMILY = (
    *plugin.RULES,
    *refusals("vllm", COMMAND_LINE.setting_flags["moe_backend"], on_backend),
    *settings.RULES,
    *common_rules("vllm", lambda case: case.kernel == "humming" or linear_kernels.runs_on_humming(case)),
    *sizes.RULES,
    *faults.RULES,
)
_PROFILES = {profile.family: profile for profile in (gpt_oss.PROFILE, nemotron_h.PROFILE)}


class Vllm(Engine):
    """What `vllm serve` does with a checkpoint."""

    name = "vllm"
    command_line = COMMAND_LINE
    variables = (linear_kernels.DISABLED_KERNELS, plugin.PLUGINS, settings.ALLOWS_LONG_CONTEXT)
    profiles = _PROFILES
    backends = (
        *("marlin", "humming", "triton", "cutlass", "emulation"),
        *("flashinfer_trtllm", "flashinfer_cutlass", "flashinfer_cutedsl"),
    )
    memory_rules = MEMORY_RULES

    def settings(self, model: Model, deployment: Deployment, profile: Profile) -> EngineSettings:
        given = deployment.engine_flags
        ranks = {"experts": deployment.expert_ranks, "latent": 1, "router": 1, "tower": 1}
        if deployment.exchanges_tokens:
            ranks["shared experts"] = 1
        declared_cache = settings.declared_cache_flag(profile.loader, model, deployment)
        declared_state = str(model.config.get("mamba_ssm_cache_dtype", "float32"))
        length = flags.count(given, "--max-model-len")
        return EngineSettings(
            model=model,
            deployment=deployment,
            loader=profile.loader,
            release=self.nearest_release(deployment),
            config=model.config,
            ranks=ranks,
            expert_parallel_size=deployment.gpus if deployment.ep else 1,
            kv_cache_dtype=flags.choice(given, "--kv-cache-dtype") or declared_cache,
            mamba_state_dtype=flags.choice(given, "--mamba-ssm-cache-dtype") or declared_state,
            asked_length=None if length == CHOSEN_BY_VLLM else length,
            default_length=4096,
        )

    def rules(self, profile: Profile) -> tuple[Rule, ...]:
        return (*_FOR_EVERY_FAMILY, *profile.faults)

    def unjudged_flags(self, case: Case) -> Iterator[str]:
        return settings.unjudged_flags(case)

    def budget(self, settings: EngineSettings, cases: list[Case]) -> Budget:
        return VllmBudget(settings, weight_bytes(settings, cases, held_bytes))

    def harmless_codes(self, settings: EngineSettings, profile: Profile) -> Iterator[str]:
        if settings.asked_dtype:
            yield "dtype-float16"
        if settings.deployment.release >= self.releases[0]:  # Older ones obey the checkpoint's label over the flag.
            yield from super().harmless_codes(settings, profile)

    def requirements(self, profile: Profile, deployment: Deployment) -> Requirements:
        loader = profile.loader
        release = deployment.release
        integer_shares = {group: lcm(MARLIN.tile, group) for group in MARLIN.groups}
        if not loader.needs_marlin_for_integers:
            integer_shares |= {group: HUMMING.tile for group in HUMMING.groups if group not in MARLIN.groups}
        is_on_marlin = loader.needs_marlin_for_integers or deployment.moe_backend == "marlin"
        return Requirements(
            marlin=MARLIN,
            humming=HUMMING,
            intermediate_ranks=deployment.gpus if loader.divides_intermediate_under_ep else 1,
            loads_quantized_lm_head=loader.takes_quantized_lm_head and release >= _FIRST_WITH_QUANTIZED_LM_HEAD,
            loads_modelopt_experts=loader.takes_modelopt_experts,
            splits_zero_points=loader.splits_zero_points,
            nvfp4_group=NVFP4_GROUP,
            nvfp4_width=MARLIN.tile if loader.takes_modelopt_experts else NVFP4_GROUP,
            mxfp4_width=Mxfp4.group_size,
            modelopt_share=NVFP4_GROUP if release >= _FIRST_TO_PAD_SHARES else MARLIN.tile,
            integer_width=MARLIN.wide_tile if is_on_marlin else HUMMING.tile,
            integer_shares=integer_shares,
            integer_row=HUMMING.tile,
        )

    def needed_flags(self, model: Model, deployment: Deployment) -> Mapping[str, str | None]:
        names = COMMAND_LINE.setting_flags
        needed = {
            names["tp"]: str(deployment.tp) if deployment.tp > 1 else None,
            names["dp"]: str(deployment.dp) if deployment.dp > 1 else None,
            names["ep"]: flags.ON if deployment.ep else None,
            names["moe_backend"]: deployment.moe_backend,
        }
        if profile := self.profile_of(model):
            is_float16 = "float16" in (model.config.get("dtype"), model.config.get("torch_dtype"))
            needed["--dtype"] = "bfloat16" if is_float16 and model.architecture.family.overflows_float16 else None
            needed["--kv-cache-dtype"] = settings.declared_cache_flag(profile.loader, model, deployment)
            needed["--trust-remote-code"] = flags.ON if profile.needs_remote_code(model.architecture) else None
        return needed

    def fatal_codes(self, deployment: Deployment) -> Iterator[str]:
        yield from super().fatal_codes(deployment)
        if deployment.release < _FIRST_TO_UNTIE_A_STORED_HEAD:
            yield "head-not-tied"

    def holding(self, deployment: Deployment) -> tuple[list[str], dict[str, str]]:
        if os.environ.get(_RUST_FRONTEND) == "1":  # It takes no middleware, and the user has asked for it.
            return [], {}
        return ["--middleware", f"{HOLD_MODULE}.HoldClients"], {_RUST_FRONTEND: "0"}
