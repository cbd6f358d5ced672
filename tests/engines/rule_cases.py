"""For each rule of each engine: a deployment that meets it, and the nearest one that does not."""

from dataclasses import dataclass, field

import ckptfix
from ckptfix.engines.deployment import NEWEST_VERSIONS


@dataclass(frozen=True)
class Setup:
    checkpoint: str
    """A name in rule_checkpoints.py."""
    flags: str = ""
    options: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)

    def verify(self, engine, made, **others):
        options = {engine: NEWEST_VERSIONS[engine], "gpu": "h100"} | self.options | others
        needs_values = "slices" in self.checkpoint or "act-order" in self.checkpoint
        return ckptfix.verify(
            made(self.checkpoint), quick=not needs_values, forward=False, engine_flags=self.flags, **options
        )


def pair(checkpoint, flags="", *, unless, env=None, **options):
    """`unless` has what differs in the sound setup: its `checkpoint`, its `flags`, or options."""
    sound = {"checkpoint": checkpoint, "flags": flags} | unless
    return Setup(checkpoint, flags, options, env or {}), Setup(
        sound.pop("checkpoint"), sound.pop("flags"), options | sound
    )


def by_flags(checkpoint, flags, instead="", **options):
    return pair(checkpoint, flags, unless={"flags": instead}, **options)


def by_files(checkpoint, instead, flags="", **options):
    return pair(checkpoint, flags, unless={"checkpoint": instead}, **options)


def _common(two_ranks):
    return {
        "attention-heads": by_files("dense-3-heads", "dense", two_ranks),
        "kv-heads": by_files("nemotron-3-kv-heads", "nemotron-dense", two_ranks),
        "mamba-heads": by_files("nemotron-odd-heads", "nemotron-dense", two_ranks),
        "mamba-groups": by_files("nemotron-3-groups", "nemotron-dense", two_ranks),
        "intermediate-uneven": by_files("dense-odd", "dense", two_ranks),
        "fused-formats-differ": by_files("nemotron-two-groups-sizes", "nemotron-gptq"),
        "nvfp4-group-size": by_files("nemotron-g32", "nemotron"),
        "no-bfloat16": pair("dense", gpu="t4", unless={"gpu": "a10"}),
        "layout-refused": by_files("onecomp", "dense"),
        "kv-scales-skipped": by_files("mxfp4-kv", "mxfp4"),
        "weights-memory": pair("120b", gpu="l4", unless={"gpu": "h200"}),
    }


_EXCHANGE = "-dp 2 -ep --all2all-backend"
VLLM = _common("-tp 2") | {
    "plugin-absent": pair(
        "plugin", no_plugin=True, env={"VLLM_PLUGINS": "planted_faults"}, unless={"no_plugin": False}
    ),
    "too-old-for-plugin": pair("plugin", vllm="0.24.0", unless={"vllm": "0.25.0"}),
    "needs-cuda": by_files("plugin", "mxfp4", gpu="mi300x"),
    "plugin-not-allowed": pair("plugin", env={"VLLM_PLUGINS": "another"}, unless={}),
    "exchange-pads-width": by_flags("plugin", f"{_EXCHANGE} deepep_high_throughput", "-dp 2 -ep"),
    "exchange-groups-tokens": by_flags("plugin", f"{_EXCHANGE} deepep_low_latency", "-dp 2 -ep"),
    "plugin-marlin-tiles": by_flags("plugin", "-tp 2", "-tp 2 -ep"),
    "keys-skipped": by_files("export", "plugin"),
    "parameters-unfilled": by_files("gptq", "int4"),
    "backend-unfit": by_flags("int4", "--moe-backend triton", "--moe-backend marlin"),
    "dtype-refused": by_flags("mxfp4", "--dtype float16"),
    "quantization-mismatch": by_flags("plugin", "-q modelopt_fp4"),
    "fp8-cache-on-ampere": pair("mxfp4", "--kv-cache-dtype fp8", gpu="a100", unless={"gpu": "l4"}),
    "declared-cache-unused": pair("plugin-kv", gpu="a100", unless={"gpu": "l4"}),
    "e5m2-cache-refused": by_flags("nemotron", "--kv-cache-dtype fp8_e5m2", "--kv-cache-dtype fp8"),
    "attention-lacks-sinks": pair("mxfp4", "--attention-backend FLASH_ATTN", gpu="a100", unless={"gpu": "h100"}),
    "longer-than-model": by_flags("mxfp4", "--max-model-len 1M", "--max-model-len 128K"),
    "stacked-experts-uneven": by_files("dense-5-experts", "dense", "-tp 2 -ep"),
    "intermediate-uneven-under-ep": by_files("dense-odd", "dense", "-tp 2 -ep"),
    "expert-group-cut": by_files("nemotron-208", "nemotron", "-tp 2"),
    "linear-group-cut": by_files("nemotron-shared-208", "nemotron", "-tp 2"),
    "fp8-block-cut": by_files("nemotron-blocks", "nemotron-whole-blocks"),
    "mamba-zero-points": by_flags("nemotron-int4-asymmetric", "-tp 2 --linear-backend marlin"),
    "nvfp4-group-size": by_flags("nemotron-g32", "--moe-backend marlin --linear-backend marlin"),
    "humming-row-length": pair("nemotron-int4-g16", "-tp 4", vllm="0.34.0", unless={"vllm": "0.36.0"}),
    "marlin-pads-halves": by_flags("int4-g32", "-tp 2 --moe-backend marlin", "--moe-backend marlin"),
    "marlin-nvfp4-width": by_files("nemotron-narrow", "nemotron", "--moe-backend marlin"),
    "humming-linear-rows": by_flags("nemotron-8-heads", "-tp 2", "-tp 2 --linear-backend marlin"),
    "act-order": by_files("nemotron-act-order", "nemotron-gptq"),
    "channel-scales-need-marlin": by_flags("nemotron-by-channel", "--moe-backend humming", vllm="0.25.1"),
    "quantized-tower": by_files("omni-quantized-tower", "omni"),
    "yarn-betas-absent": by_files("no-betas", "dense"),
    "always-yarn": by_files("attention-factor", "dense"),
    "attention-biases-unfilled": by_files("no-attention-biases", "dense"),
    "dense-float16-overflows": by_flags("dense", "--dtype float16"),
    "float16-may-overflow": by_flags("int4", "--dtype float16"),
    "triton-drops-biases": by_files("int4-unpadded", "int4", vllm="0.34.0", gpu="a100"),
    "cutlass-reads-halves": pair("dense", vllm="0.20.2", gpu="b200", unless={"vllm": "0.25.0"}),
    "flashinfer-int4-drops-biases": pair("int4-g32", vllm="0.34.0", gpu="b200", unless={"gpu": "a100"}),
    "trtllm-buffer-size": pair("mxfp4", "-dp 2 -ep", vllm="0.26.0", gpu="b200", unless={"vllm": "0.33.0"}),
    "trtllm-nvfp4-crash": by_flags("export", "--moe-backend flashinfer_trtllm", gpu="b200"),
    "fixed-settings": by_files("swiglu", "dense"),
    "dense-experts-not-excluded": by_files("nemotron-experts-unlisted", "nemotron"),
    "slice-scales-differ": by_files("nemotron-uneven-slices", "nemotron-slices"),
    "layer-names-may-be-refused": pair("nemotron-newer-names", vllm="0.31.0", unless={"vllm": "0.32.0"}),
    "attention-biases-refused": by_files("nemotron-attention-biases", "nemotron-dense"),
    "mamba-state-float16": by_files("nemotron-half-state", "nemotron-dense"),
    "too-old-for-omni": pair("omni", vllm="0.28.0", unless={"vllm": "0.29.0"}),
    "one-mamba-size": by_files("puzzle", "nemotron-dense", "--trust-remote-code"),
    "remote-code-not-allowed": by_flags("puzzle", "--port 8000", "--trust-remote-code"),
    "config-needs-code": by_files("puzzle-without-code", "puzzle"),
    "trtllm-wrong-text": pair("nemotron", vllm="0.27.0", gpu="b200", unless={"gpu": "h100"}),
    "trtllm-may-write-wrong-text": pair("nemotron", gpu="b200", unless={"gpu": "h100"}),
    "cutlass-swaps-halves": by_flags("nemotron-mxfp4", "", "--moe-backend marlin"),
    "batch-memory": pair("120b", gpu_memory="66GB", unless={"gpu_memory": "140GB"}),
    "context-memory": by_flags("20b", "--kv-cache-memory-bytes 1G", "--kv-cache-memory-bytes 10G"),
    "mamba-state-memory": pair("nano", "--max-model-len 1024", gpu_memory="24GB", unless={"gpu_memory": "40GB"}),
}
_TRITON = "--moe-runner-backend triton"
_CUTLASS = "--moe-runner-backend flashinfer_cutlass"
SGLANG = _common("--tp 2") | {
    "flag-refused": by_flags("dense", "--max-model-len 512", "--context-length 512"),
    "architectures-absent": by_files("no-architectures", "dense"),
    "cutlass-partial-ep": by_flags("nemotron-dense", f"--tp 4 --ep 2 {_CUTLASS}", f"--tp 4 --ep 4 {_CUTLASS}"),
    "no-deepep": by_flags("mxfp4", "--tp 2 --moe-a2a-backend deepep", "--tp 2"),
    "dtype-refused": by_flags("nemotron", "--dtype float32"),
    "quantization-mismatch": by_flags("mxfp4", "--quantization awq"),
    "cache-name-refused": by_flags("mxfp4", "--kv-cache-dtype fp8", "--kv-cache-dtype fp8_e4m3"),
    "longer-than-model": by_flags("mxfp4", "--context-length 1M", "--context-length 4k"),
    "replicas-with-attention-dp": by_flags("mxfp4", "--tp 2 --attn-dp-size 2 --dp 2", "--tp 2 --dp 2"),
    "attention-needs-hopper": pair("nemotron", "--attention-backend trtllm_mha", gpu="a100", unless={"gpu": "h100"}),
    "too-few-mamba-states": by_flags("nemotron", "--max-mamba-cache-size 2", "--max-mamba-cache-size 64"),
    "keys-skipped": by_files("nemotron-slices", "nemotron"),
    "parameters-unfilled": by_files("nemotron-slices", "nemotron"),
    "backend-unfit": by_flags("nemotron", _TRITON),
    "stages-without-layers": by_flags("nemotron", "--pp-size 4", "--pp-size 2"),
    "parts-of-tp": by_flags("mxfp4", "--tp 2 --ep 4", "--tp 4 --ep 2"),
    "experts-uneven": by_files("dense-5-experts", "mxfp4", "--tp 2 --ep 2"),
    "group-cut": by_files("nemotron-208", "nemotron", "--tp 2"),
    "marlin-expert-width": by_files("nemotron-ct-narrow", "nemotron-ct"),
    "marlin-expert-share": by_flags("nemotron-ct", "--tp 2"),
    "marlin-fp8-tiles": pair("nemotron-fp8", gpu="a100", unless={"gpu": "h100"}),
    "integer-linear-unfit": by_files("nemotron-int4-g16", "nemotron-int4"),
    "runner-unfit": pair("mxfp4", "--moe-runner-backend marlin", gpu="a100", unless={"gpu": "h100"}),
    "flashinfer-drops-biases": by_flags("dense", _CUTLASS),
    "openai-parsers-refused": by_flags("mxfp4", "--tool-call-parser openai", "--tool-call-parser gpt-oss"),
    "settings-renamed": by_files("swiglu", "dense"),
    "attention-factor-ignored": by_files("attention-factor", "dense"),
    "config-dtype": by_files("float32-config", "dense"),
    "dtype-not-bfloat16": by_flags("dense", "--dtype float16"),
    "attention-lacks-sinks": by_flags("mxfp4", "--attention-backend flashinfer", "--attention-backend triton"),
    "fp8-cache-on-ampere": pair("mxfp4", "--kv-cache-dtype fp8_e4m3", gpu="a100", unless={"gpu": "h100"}),
    "v3-parser-refused": by_flags("nemotron", "--reasoning-parser nemotron_v3", "--reasoning-parser nemotron_3"),
    "mamba-groups-unread": by_files("nemotron-2-groups", "nemotron-8-heads"),
    "layer-sizes-unread": by_files("puzzle", "nemotron-dense"),
    "always-relu2": by_files("nemotron-silu", "nemotron-dense"),
    "biases-skipped": by_files("nemotron-attention-biases", "nemotron-dense"),
    "experts-need-gate": by_files("nemotron-int4", "nemotron"),
    "fp8-experts-on-ampere": pair("nemotron-fp8-experts", gpu="a100", unless={"gpu": "h100"}),
    "dense-experts-not-excluded": by_files("nemotron-experts-one-by-one", "nemotron"),
    "inputs-rounded-uncalibrated": pair("nemotron-weight-only", gpu="b200", unless={"gpu": "h100"}),
    "fp8-linears-unproven": by_files("nemotron-fp8", "nemotron"),
    "static-memory": pair("120b", gpu_memory="72GB", unless={"gpu_memory": "140GB"}),
    "context-memory": pair("20b", gpu_memory="24GB", unless={"gpu_memory": "80GB"}),
}
CASES = {f"{engine}-{name}": case for engine, own in (("vllm", VLLM), ("sglang", SGLANG)) for name, case in own.items()}
