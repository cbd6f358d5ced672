"""What the GPU suite converts and serves. One line here is one start of the engine."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tests import layouts

VOCABULARY = 512
FULL_SIZE, NEMOTRON_GPTQ = "full-size-nvfp4", "nemotron-gptq"
_SMALL_NEMOTRON = {"hidden_size": 448, "moe_intermediate_size": 192, "moe_shared_expert_intermediate_size": 384}
_SMALL_NEMOTRON |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "hybrid_override_pattern": "ME*"}
_SMALL_NEMOTRON |= {
    "num_attention_heads": 4,
    "head_dim": 64,
    "mamba_num_heads": 16,
    "mamba_head_dim": 32,
    "n_groups": 2,
}
MADE = {FULL_SIZE: ("gpt-oss", "nvfp4", 1, {}), NEMOTRON_GPTQ: ("nemotron", "gptq", 3, _SMALL_NEMOTRON)}
MADE["nemotron-fp8-block"] = ("nemotron", "fp8-block", 3, _SMALL_NEMOTRON | {"hidden_size": 512})
EIGHT_WAY_NEMOTRON = "nemotron-eight-way"
_EIGHT_WAY = {"hidden_size": 512, "num_attention_heads": 8, "mamba_num_heads": 64, "n_groups": 8}
MADE[EIGHT_WAY_NEMOTRON] = ("nemotron", "nvfp4", 3, _SMALL_NEMOTRON | _EIGHT_WAY | {"moe_intermediate_size": 464})
FULL_SIZE_GPTQ = "full-size-gptq"
MADE[FULL_SIZE_GPTQ] = ("gpt-oss", "gptq", 1, {})
"""Sources with random weights: the family, format, layers and changed sizes. The others are the producers'."""


@dataclass(frozen=True)
class Case:
    label: str
    source: str
    to: str
    """A target of `convert`, or `exported` for the source as it is."""
    plugin: bool = False
    layout: Callable | None = None
    """Rearranges the source first, which leaves its logits as they were."""
    convert: dict = field(default_factory=dict)
    flags: tuple[str, ...] = ()
    """For the engine, after those of the `serve` command that `convert` printed."""
    environment: dict = field(default_factory=dict)
    mode: str = "eager"
    """`eager`; `graphs` (compiled, with CUDA graphs); `server` (through `vllm serve`); `timed` (`graphs`, timed)."""
    oldest_vllm: str = "0.25"
    median: float = 0.9999
    mean: float = 0.99

    @property
    def name(self):
        return "-".join([self.to, self.label, *([] if self.mode == "eager" else [self.mode])])


GPT_OSS = "gptoss-square-modelopt049-nvfp4"
NEMOTRON = "nemotron-modelopt049-nvfp4"
MXFP4 = "gptoss-square-mxfp4-openai"
GPT_OSS_NVFP4 = {
    "mixed": "gptoss-square-modelopt049-mixed",
    "modelopt049": GPT_OSS,
    "modelopt042": "gptoss-square-modelopt042-nvfp4",
    "weight-only": "gptoss-square-modelopt049-w4a16",
    "experts-only": "gptoss-square-modelopt049-nvfp4-experts",
}
GPTQ = {
    "onecomp-g64": "gptoss-square-onecomp140-g64",
    "onecomp-g128": "gptoss-square-onecomp140-g128",
    "onecomp-asym": "gptoss-square-onecomp140-g64-asym",
    "gptqmodel-g64": "gptoss-square-gptqmodel-g64",
    "gptqmodel-asym": "gptoss-square-gptqmodel-g64-asym-v2",
    "autoround-g64": "gptoss-square-autoround-g64",
}
PLUGIN_TARGETS = ("nvfp4", "marlin", "cutlass")
ON_MARLIN = ("--moe-backend", "marlin")
FALLBACK = {"CKPTFIX_ROUTING_WEIGHTS": "outside"}


def with_plugin(label, source, to, **options):
    return Case(label, source, to, plugin=True, **options)


def stock(label, source, to, **options):
    return Case(label, source, to, **{"oldest_vllm": "0.31", **options})


# An FP8 cache rounds every key and value, which the reference does not.
FP8_KV = with_plugin("fp8-kv", "gptoss-square-modelopt049-nvfp4-fp8kv", "nvfp4", median=0.9995)
MXFP4_WITH_PLUGIN = with_plugin("plugin-loaded", MXFP4, "mxfp4")
MXFP4_WITHOUT_PLUGIN = Case("plugin-absent", MXFP4, "mxfp4")

TRAINED_NVFP4, TRAINED_ONECOMP = "gptoss-trained-modelopt049-nvfp4", "gptoss-trained-onecomp140-g64"
TRAINED_KVCAST = "nemotron-trained-modelopt049-nvfp4-kvcast"
TRAINED_UNCALIBRATED = "nemotron-trained-llmcompressor015-nvfp4-fp8kv"
LOSSY = {"allow_lossy": True}
# Tuning Mamba's Triton kernels and compiling Humming's linear one each take minutes, at every start.
QUICK_START = {"VLLM_TRITON_FORCE_FIRST_CONFIG": "1", "VLLM_DISABLED_KERNELS": "HummingNvFp4LinearKernel"}
QUICK_ON_MARLIN = {"flags": ON_MARLIN, "environment": QUICK_START}
UNCALIBRATED_KV = stock("trained-uncalibrated-kv", TRAINED_UNCALIBRATED, "exported", **QUICK_ON_MARLIN)
WITH_FP8_KV = [
    FP8_KV,
    stock("trained-kvcast", TRAINED_KVCAST, "modelopt", **QUICK_ON_MARLIN),
    with_plugin("trained-kvcast", TRAINED_KVCAST, "marlin", environment=QUICK_START),
    stock("fp8-kv", FP8_KV.source, "int8", flags=ON_MARLIN, median=0.9995),
    stock("nemotron-fp8-kv", "nemotron-modelopt049-mamba-conservative-fp8kv", "int8", median=0.9995, **QUICK_ON_MARLIN),
]
TRAINED = [
    stock("trained-onecomp", TRAINED_ONECOMP, "int4", convert=LOSSY),
    stock("trained-onecomp-on-marlin", TRAINED_ONECOMP, "int4", convert=LOSSY, flags=ON_MARLIN),
    stock("trained-onecomp-dense-layers", TRAINED_ONECOMP, "int4"),
    with_plugin("trained", TRAINED_NVFP4, "nvfp4"),
    with_plugin("trained-tp2", TRAINED_NVFP4, "nvfp4", convert={"tp": 2}),
    stock("trained-gptq", "nemotron-trained-llmcompressor015-gptq-nvfp4", "exported", **QUICK_ON_MARLIN),
    stock("trained-uncalibrated-kv", TRAINED_UNCALIBRATED, "modelopt", **QUICK_ON_MARLIN),
    stock("trained-awq", "nemotron-trained-llmcompressor015-awq", "int4", **QUICK_ON_MARLIN),
]

FP8_INPUTS = {"median": 0.999, "environment": QUICK_START}
# On random weights, transformers strays as far once its inputs are rounded to FP8.
RANDOM_FP8_INPUTS = FP8_INPUTS | {"median": 0.997, "mean": 0.98}
OTHER_LAYOUTS = [
    with_plugin("layout-mxfp4-cast", MXFP4, "nvfp4"),
    with_plugin("layout-mxfp4-cast", MXFP4, "marlin"),
    stock("layout-gptq-lists", GPTQ["onecomp-g64"], "int4", layout=layouts.as_lists, flags=ON_MARLIN),
    Case("layout-dense-lists", "gptoss-square-bf16", "bf16", layout=layouts.as_lists),
    stock("layout-channel-modelopt", "nemotron-trained-modelopt049-fp8-channel", "fp8", **FP8_INPUTS),
    stock("layout-channel-llmcompressor", "nemotron-trained-llmcompressor015-fp8-dynamic", "same", **FP8_INPUTS),
    stock("layout-block", "nemotron-fp8-block", "fp8", **RANDOM_FP8_INPUTS),
    stock("layout-dense-fp8-channel", "nemotron-dense-fp8-channel", "exported", **RANDOM_FP8_INPUTS),
    stock("layout-dense-fp8-block", "nemotron-dense-fp8-block", "modelopt", **RANDOM_FP8_INPUTS),
    stock("layout-dense-mxfp8", "nemotron-dense-mxfp8", "exported", environment=QUICK_START),
    stock("layout-dense-w4a8", "nemotron-dense-w4a8", "modelopt", environment=QUICK_START),
]

# in_proj has 324 rows on each rank. The first is served with nothing but what convert prints.
SPLIT_NEMOTRON = stock("nemotron-tp2", NEMOTRON, "modelopt", convert={"tp": 2}, oldest_vllm="0.32")


def split(case, **sizes):
    """The same case, converted for these parallel sizes."""
    label = "-".join([case.label, *(name if size is True else f"{name}{size}" for name, size in sizes.items())])
    return replace(case, label=label, convert=case.convert | sizes)


_NVFP4, _MARLIN, _CUTLASS = (with_plugin("full-size", FULL_SIZE, to) for to in PLUGIN_TARGETS)
_INT4 = stock("full-size", FULL_SIZE_GPTQ, "int4", flags=ON_MARLIN)
_HUMMING = stock("modelopt049", GPT_OSS, "humming")
_STOCK_NEMOTRON = stock("nemotron", EIGHT_WAY_NEMOTRON, "modelopt", **QUICK_ON_MARLIN)
_PLUGIN_NEMOTRON = with_plugin("nemotron", EIGHT_WAY_NEMOTRON, "marlin", environment=QUICK_START)
PARALLEL = [
    split(_NVFP4, tp=2),
    split(_NVFP4, dp=2),
    split(_INT4, tp=2, ep=True),
    split(_CUTLASS, tp=2, ep=True),
    split(_STOCK_NEMOTRON, tp=2, ep=True),
    split(_NVFP4, dp=2, ep=True),
    split(_NVFP4, tp=8),
    split(_INT4, tp=4),
    split(_MARLIN, tp=4),
    split(_STOCK_NEMOTRON, tp=8),
    split(_INT4, tp=8),
    split(_PLUGIN_NEMOTRON, tp=4),
    split(_CUTLASS, tp=2),
    split(_MARLIN, tp=2, dp=2, ep=True),
    split(_INT4, dp=2),
    split(_STOCK_NEMOTRON, dp=2, ep=True),
    split(replace(_PLUGIN_NEMOTRON, to="cutlass"), tp=2, ep=True),
    split(with_plugin("onecomp-g64", GPTQ["onecomp-g64"], "marlin"), tp=2),
    split(stock("onecomp-asym", GPTQ["onecomp-asym"], "int8", flags=ON_MARLIN), tp=2),
    split(Case("openai", MXFP4, "mxfp4"), tp=2),
    split(_HUMMING, tp=2),
    split(_HUMMING, tp=2, ep=True),
]

# They start in this order. Humming compiles for minutes at each new size, so most of its cases come last.
SERVED = [
    SPLIT_NEMOTRON,
    _HUMMING,
    *(with_plugin(label, source, to) for label, source in GPT_OSS_NVFP4.items() for to in PLUGIN_TARGETS),
    *TRAINED,
    *PARALLEL,
    Case("full-size", FULL_SIZE, "bf16", mode="graphs"),
    MXFP4_WITHOUT_PLUGIN,
    *(with_plugin("nemotron", NEMOTRON, to, environment=QUICK_START) for to in ("marlin", "cutlass")),
    *(with_plugin("full-size", FULL_SIZE, to, mode="graphs") for to in PLUGIN_TARGETS),
    with_plugin("mixed", GPT_OSS_NVFP4["mixed"], "nvfp4", mode="graphs"),
    with_plugin("modelopt049", GPT_OSS, "nvfp4", mode="server"),
    with_plugin("fallback", GPT_OSS, "nvfp4", environment=FALLBACK, mode="graphs"),
    with_plugin("onecomp-g64", GPTQ["onecomp-g64"], "marlin", mode="graphs"),
    *WITH_FP8_KV,
    *OTHER_LAYOUTS,
    *(with_plugin(order, GPT_OSS, "nvfp4", convert={"gate_up": order}) for order in ("gate-first", "up-first")),
    with_plugin("nemotron-mixed", "nemotron-modelopt049-mixed", "marlin", environment=QUICK_START),
    with_plugin("llmcompressor", "gptoss-square-llmcompressor015-nvfp4", "nvfp4"),
    with_plugin("gptqmodel-g64", GPTQ["gptqmodel-g64"], "marlin"),
    *(stock(f"{label}-on-marlin", source, "int4", flags=ON_MARLIN) for label, source in GPTQ.items()),
    stock("nemotron-gptq-on-marlin", NEMOTRON_GPTQ, "int4", convert={"moe_backend": "marlin"}),
    Case("modelopt049", GPT_OSS, "mxfp4"),
    Case("pad-hidden-256", MXFP4, "mxfp4", convert={"pad_hidden": 256}),
    MXFP4_WITH_PLUGIN,
    *(
        stock(label, GPT_OSS_NVFP4[label], "humming")
        for label in ("modelopt042", "weight-only", "experts-only", "mixed")
    ),
    *(stock(label, source, "int4") for label, source in GPTQ.items()),
    stock("modelopt049", GPT_OSS, "int8"),
    stock("onecomp-g64", GPTQ["onecomp-g64"], "humming"),
    Case("nemotron", NEMOTRON, "nvfp4"),
    stock("nemotron", "nemotron-llmcompressor015-w4a16-g16", "int4"),
    stock("nemotron-gptq", NEMOTRON_GPTQ, "int4"),
    stock("full-size", FULL_SIZE, "humming"),
    stock("full-size", FULL_SIZE, "humming", mode="graphs"),
]

TIMED = [
    with_plugin("full-size", FULL_SIZE, "nvfp4", mode="timed"),
    with_plugin("full-size", FULL_SIZE, "marlin", mode="timed"),
    stock("full-size", FULL_SIZE, "humming", mode="timed"),
    Case("full-size", FULL_SIZE, "bf16", mode="timed"),
]
