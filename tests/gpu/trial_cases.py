"""The trials that the GPU suite runs. `planted/planted_faults.py` has the faults that are put into the engine."""

from dataclasses import dataclass, field

GPT_OSS, GPTQ = "gptoss-trained-modelopt049-nvfp4", "gptoss-trained-onecomp140-g64"
NEMOTRON, UNSET_KV = "nemotron-trained-modelopt049-nvfp4-kvcast", "nemotron-trained-llmcompressor015-nvfp4-fp8kv"
GRAFT, LLAMA, LLAMA_FP8, QWEN = "graft-nvfp4", "llama-nvfp4", "llama-fp8", "qwen3-moe-nvfp4"
"""Folders in CKPTFIX_GPU_MODELS."""
MARLIN = "--moe-backend marlin --linear-backend marlin"
EMULATION = "--moe-backend emulation --linear-backend emulation"
FP8_CACHE = "--kv-cache-dtype fp8"
TWO_RANKS = "-tp 2 --distributed-executor-backend mp --disable-custom-all-reduce"


@dataclass(frozen=True)
class Case:
    name: str
    source: str
    to: str | None = None
    flags: str = ""
    planted: str = ""
    options: str = ""
    wrong: str | None = None
    """The kind of module that must be named, and no other; or the code of the engine's failure."""
    says: str = ""
    finds: str | None = None
    """What the remedy must hold after --search."""
    convert: dict = field(default_factory=dict)
    engines: tuple[str, ...] = ("vllm 0.36",)
    keeps: bool = False
    """Whether its recording is saved whole."""


def overriding(key, value):
    return f"""--hf-overrides '{{"{key}": {value}}}'"""


EVERY_VLLM = ("vllm 0.36", "vllm 0.25")
SGLANG = ("sglang 1.0",)
ALL = "--layers 99"
LOSSY = {"allow_lossy": True}
HEALTHY = [
    Case("gptoss-nvfp4", GPT_OSS, "nvfp4", options=ALL, engines=EVERY_VLLM),
    Case("gptoss-marlin", GPT_OSS, "marlin"),
    Case("gptoss-cutlass", GPT_OSS, "cutlass"),
    Case("gptoss-humming", GPT_OSS, "humming"),
    Case("gptoss-mxfp4", GPT_OSS, "mxfp4", convert=LOSSY, engines=EVERY_VLLM),
    Case("gptoss-bf16", GPT_OSS, "bf16", engines=(*EVERY_VLLM, *SGLANG)),
    Case("gptoss-int4", GPTQ, "int4", "--moe-backend marlin", options=ALL, convert=LOSSY),
    Case("gptoss-int4-humming", GPTQ, "int4", convert=LOSSY),
    Case("gptoss-int8", GPTQ, "int8", "--moe-backend marlin", convert=LOSSY),
    Case("gptoss-fp8-cache", GPT_OSS, "nvfp4", FP8_CACHE, options=ALL),
    Case("gptoss-tp2", GPT_OSS, "nvfp4", TWO_RANKS, "one_gpu", convert={"tp": 2}),
    Case("nemotron", NEMOTRON, None, MARLIN, options=ALL, engines=EVERY_VLLM),
    Case("nemotron-default", NEMOTRON),
    Case("nemotron-plugin", NEMOTRON, "marlin"),
    Case("nemotron-bf16", NEMOTRON, "bf16", engines=("vllm 0.36",)),
    Case("nemotron-sglang", NEMOTRON, "bf16", "--moe-runner-backend triton", engines=SGLANG),
    Case("nemotron-awq", "nemotron-trained-llmcompressor015-awq", "int4", "--moe-backend marlin"),
    Case("nemotron-fp8", "nemotron-trained-modelopt049-fp8-channel", "fp8"),
    Case("nemotron-fp4", NEMOTRON, None, EMULATION, options=ALL),
    Case("nemotron-fp4-experts", NEMOTRON, None, "--moe-backend emulation --linear-backend marlin"),
    Case("nemotron-52", "deep-nemotron", None, MARLIN),
    Case("graft", GRAFT, "nvfp4", "--max-model-len 2048", options=ALL),
    Case("graft-fp8-cache", GRAFT, "nvfp4", FP8_CACHE, options="--layers 8"),
    Case("llama", LLAMA, None, "--linear-backend marlin", options="--layers 4", engines=EVERY_VLLM),
    Case("llama-fp4", LLAMA, None, "--linear-backend emulation", options="--layers 12"),
    Case("llama-fp8", LLAMA_FP8, None, FP8_CACHE, options="--layers 4"),
    Case("llama-fp8-marlin", LLAMA_FP8, None, "--linear-backend marlin", options="--layers 2"),
    Case("llama-sglang", LLAMA, "bf16", options="--layers 2", engines=SGLANG),
    Case("qwen", QWEN, None, MARLIN),
]


def in_graft(name, planted="", flags="", wrong="moe", says=""):
    return Case(f"graft-{name}", GRAFT, "nvfp4", flags, planted, wrong=wrong, says=says)


def in_gpt_oss(name, planted, says, wrong="moe", **settings):
    return Case(name, GPT_OSS, "nvfp4", planted=planted, wrong=wrong, says=says, **settings)


FAULTY = [
    in_gpt_oss("marlin-down-bias", "undivided_down_bias:1", "overflows", engines=EVERY_VLLM),
    in_gpt_oss("no-down-bias", "undivided_down_bias:0", "leaves out the bias of down_proj", options="--reproducer DIR"),
    in_gpt_oss("decoding", "decoding:1.05", "wrong when decoding"),
    in_gpt_oss("crash", "crash", "CUDA error", wrong="engine-crashed"),
    in_gpt_oss("hang", "hang", "was stopped", wrong="engine-hung"),
    in_graft("one-rank", "one_gpu,one_rank:0.9", TWO_RANKS, says="rank 1"),
    Case("shifted-padding", "gptoss-square-modelopt049-nvfp4", "nvfp4", "", "shifted_padding:192", wrong="moe"),
    Case(
        "no-routed-scaling",
        NEMOTRON,
        flags=f"{MARLIN} {overriding('routed_scaling_factor', 1.0)}",
        wrong="moe",
        says="part is 0.4 times",
    ),
    Case("fp4-factor", NEMOTRON, None, EMULATION, "factor:1.1", wrong="moe", says="times what it should be"),
    Case("unset-kv-scales", UNSET_KV, None, MARLIN, wrong="attention", says="own scales"),
    in_graft("3-percent", "factor:1.03", says="1.03 times"),
    in_graft("10-percent", "factor:1.1", says="1.1 times"),
    in_graft("top-7", flags=overriding("num_experts_per_tok", 7)),
    in_graft("expert-halved", "one_expert:0.5", says="expert 5 are wrong"),
    in_graft("expert-lost", "one_expert:0", says="expert 5 are wrong"),
    in_graft("window", flags=overriding("sliding_window", 256), wrong="attention", says="about position 2"),
    Case("refused", GPT_OSS, options="--search", wrong="engine-refused", says="KeyError", finds="--to nvfp4"),
    Case(
        "triton-biases",
        GPTQ,
        "int4",
        "--moe-backend triton",
        options="--search --reproducer DIR",
        wrong="moe",
        says="leaves out the biases",
        finds="--moe-backend",
        convert=LOSSY,
        engines=("vllm 0.34",),
    ),
    Case("sglang-factor", GPT_OSS, "bf16", "", "factor:1.03", wrong="moe", says="1.03 times", engines=SGLANG),
]

# Short, so that tests/trials can keep their recordings and replay them.
SHORT = "--max-model-len 72"
RECORDED_NEMOTRON = "nemotron-modelopt049-mixed"
HEALTHY += [
    Case("recorded-right", GPT_OSS, "nvfp4", SHORT, keeps=True),
    Case("recorded-fp4", RECORDED_NEMOTRON, None, f"{SHORT} --moe-backend emulation {FP8_CACHE}", keeps=True),
]
FAULTY += [
    in_gpt_oss(f"recorded-{name}", planted, says, flags=SHORT, keeps=True)
    for name, planted, says in (
        ("overflow", "undivided_down_bias:1", "overflows"),
        ("no-down-bias", "undivided_down_bias:0", "leaves out the bias of down_proj"),
        ("exchanged", "exchanged", "gate and up exchanged"),
        ("expert", "one_expert:0.5", "expert 5 are wrong"),
    )
]
