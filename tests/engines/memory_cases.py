"""Full-size models whose memory vLLM measures. tests/gpu/test_memory.py runs them; CI replays its figures."""

import shlex
from dataclasses import dataclass

import pytest

import ckptfix
from tests import stand_ins


@dataclass(frozen=True)
class MemoryCase:
    name: str
    model: str
    """One of the stand-ins."""
    to: str | None = None
    flags: str = ""
    layers: int | None = None
    until: str = "cache"
    """How far the engine runs: to its `weights`, to its `cache`, or until it is `up`."""
    compiles_first: bool = True
    """False where another case compiles its kernels."""
    granted_gib: float | None = None
    """The share of the card that the engine may use, whatever the card."""

    def write(self, folder, vllm):
        source = stand_ins.published_like(self.model, folder / f"{self.name}-source", self.layers)
        return stand_ins.converted(source, folder / self.name, to=self.to, vllm=vllm) if self.to else source

    def verify(self, checkpoint, **deployment):
        flags = [*shlex.split(self.flags), "--skip-tokenizer-init"]
        if self.granted_gib:
            card = ckptfix.verify(checkpoint, quick=True, **deployment).memory.gpu_bytes
            flags += ["--gpu-memory-utilization", f"{self.granted_gib * (1 << 30) / card:.3f}"]
        return ckptfix.verify(checkpoint, quick=True, engine_flags=flags, **deployment)


ON_MARLIN = "--moe-backend marlin --linear-backend marlin"
CASES = [
    MemoryCase("humming", "20b-mxfp4", "humming", layers=8, until="weights"),
    MemoryCase("int4-marlin", "20b-gptq", "int4", "--moe-backend marlin", layers=8, until="weights"),
    MemoryCase("int4-humming", "20b-gptq", "int4", layers=8, until="weights"),
    MemoryCase("mxfp4-marlin", "20b-mxfp4", flags="--moe-backend marlin", layers=8, until="weights"),
    MemoryCase("bf16", "20b-mxfp4", "bf16", layers=4, until="weights"),
    MemoryCase("nano-humming", "nano-nvfp4", layers=16, until="weights"),
    MemoryCase("20b-mxfp4", "20b-mxfp4"),
    MemoryCase(
        "20b-nvfp4",
        "20b-nvfp4",
        "nvfp4",
        "--max-num-seqs 256 --max-num-batched-tokens 2048 --kv-cache-dtype fp8 --gpu-memory-utilization 0.5",
    ),
    MemoryCase("20b-eager", "20b-mxfp4", flags="--enforce-eager --max-num-seqs 32 --max-num-batched-tokens 16384"),
    MemoryCase("nano", "nano-nvfp4", flags=ON_MARLIN),
    MemoryCase("120b-mxfp4", "120b-mxfp4", until="up", compiles_first=False),
    # It starts only under the batch and the length that ckptfix corrects it to.
    MemoryCase("nano-cramped", "nano-nvfp4", flags=ON_MARLIN, until="up", compiles_first=False, granted_gib=19.8),
]


def assert_estimated(memory, measured):
    """The estimate against vLLM's own figures."""
    assert measured.keys() & {"weight_bytes", "cache_bytes"}
    if "weight_bytes" in measured:
        assert memory.weight_bytes == pytest.approx(measured["weight_bytes"], rel=0.05)
    if "cache_bytes" in measured:
        assert memory.cache_bytes == pytest.approx(measured["cache_bytes"], rel=0.05)
        taken = memory.weight_bytes + memory.engine_bytes
        assert taken == pytest.approx(taken + memory.cache_bytes - measured["cache_bytes"], rel=0.05)
    if "concurrency" in measured:
        assert memory.request_bytes == pytest.approx(measured["cache_bytes"] / measured["concurrency"], rel=0.05)
