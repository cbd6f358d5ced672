"""What the layouts of ckptfix's plugin need of vLLM, of its flags and of the GPU."""

from ckptfix.engines.deployment import Workaround, dropping
from ckptfix.engines.gpus import AMD
from ckptfix.engines.requirements import MARLIN, TRTLLM_WIDTH
from ckptfix.engines.rules import AT_METHOD, Case, Rule, before, config_key, size_key
from ckptfix.engines.vllm.sizes import PAD_OR_EP
from ckptfix.remedies import by_converting

PLUGINS = "VLLM_PLUGINS"
_NAME = "ckptfix"
_WITHOUT_EXCHANGE = dropping("--all2all-backend", default="allgather_reducescatter")


def _exchanges_by(case: Case, *backends: str) -> bool:
    is_concerned = case.by_plugin and case.experts and case.deployment.exchanges_tokens
    return is_concerned and case.settings.choice("--all2all-backend") in backends


def _allowed_plugins(case: Case) -> list[str]:
    return [name for name in case.deployment.engine_env.get(PLUGINS, _NAME).split(",") if name]


RULES = (
    Rule(
        "vllm-plugin-absent",
        "plugin-missing",
        lambda c: c.by_plugin and c.deployment.no_plugin,
        "The layout is one that the ckptfix plugin serves, and the deployment has no plugin.",
        where=AT_METHOD,
    ),
    Rule(
        "vllm-too-old-for-plugin",
        "engine-cannot-load",
        lambda c: c.by_plugin,
        "The ckptfix plugin needs vLLM 0.25 or later.",
        before(25),
        where=AT_METHOD,
        fix=by_converting("Upgrade vLLM, or run ckptfix convert with the same --vllm.", to=None),
    ),
    Rule(
        "vllm-needs-cuda",
        "engine-cannot-load",
        lambda c: c.deployment.card.gpu == AMD and (c.by_plugin or (c.quantized and c.dialect == "humming")),
        "The plugin's layouts and the humming method run on Marlin or Humming, and those are for NVIDIA's GPUs.",
        where=AT_METHOD,
    ),
    Rule(
        "vllm-plugin-not-allowed",
        "plugin-missing",
        lambda c: c.by_plugin and _NAME not in _allowed_plugins(c),
        f"{PLUGINS} lists the plugins that vLLM may load, and ckptfix is not among them.",
        where=config_key(PLUGINS),
        workaround=lambda c: Workaround(env={PLUGINS: ",".join([*_allowed_plugins(c), _NAME])}),
        fix=f"ckptfix must be in {PLUGINS}, unless that is unset.",
    ),
    Rule(
        "vllm-exchange-pads-width",
        "flag-conflict",
        lambda c: _exchanges_by(c, "deepep_high_throughput", "deepep_v2") and c.traits.columns % TRTLLM_WIDTH != 0,
        "This --all2all-backend pads the experts' width at run time, and the plugin loads only the stored one.",
        where=config_key("--all2all-backend"),
        workaround=_WITHOUT_EXCHANGE,
        fix=by_converting("To keep that backend, pad the hidden size:", pad_hidden=TRTLLM_WIDTH),
    ),
    Rule(
        "vllm-exchange-groups-tokens",
        "flag-conflict",
        lambda c: _exchanges_by(c, "deepep_low_latency", "nixl_ep"),
        "This --all2all-backend groups tokens by expert, and the plugin's kernel does not take them so.",
        where=config_key("--all2all-backend"),
        workaround=_WITHOUT_EXCHANGE,
    ),
    Rule(
        "vllm-plugin-marlin-tiles",
        "kernel-size",
        lambda c: c.by_plugin and c.experts and not MARLIN.takes(*c.local_shape),
        "The plugin's Marlin needs each rank's experts to be multiples of 64 on both sides, and of 128 on one.",
        here="They are {c.local_shape[0]} x {c.local_shape[1]}.",
        where=size_key,
        fix=PAD_OR_EP,
    ),
)
