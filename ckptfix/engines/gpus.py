"""GPUs, by the names that people and nvidia-smi use for them."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass

MIB, GIB = 1 << 20, 1 << 30
AMD, UNKNOWN = "amd", "unknown"
"""These stand in place of a compute capability."""

# For each capability, its GPUs and their memory in MiB as nvidia-smi gives it. None where the name does not say.
_CARDS: dict[str, dict[str, int | None]] = {
    "sm70": {"v100": 32768},
    "sm75": {"t4": 15360, "t4g": 15360},
    "sm80": {"a100": 81920, "a100-40gb": 40960, "a100-80gb": 81920, "a800": 81920, "a30": 24576, "ampere": None},
    "sm86": {
        "a10": 23028,
        "a10g": 23028,
        "a40": 46068,
        "a4000": 16376,
        "a5000": 24564,
        "a6000": 49140,
        "rtx3090": 24576,
    },
    "sm87": {"orin": None},
    "sm89": {
        "l4": 23034,
        "l20": 46068,
        "l40": 46068,
        "l40s": 46068,
        "rtx4080": 16376,
        "rtx4090": 24564,
        "rtx6000ada": 49140,
        "ada": None,
    },
    "sm90": {
        "h100": 81559,
        "h100-80gb": 81559,
        "h100nvl": 95830,
        "h800": 81559,
        "h20": 97871,
        "h200": 143771,
        "gh200": 97871,
        "gh200-480gb": 97871,  # That figure is its CPU's memory.
        "hopper": None,
    },
    "sm100": {"b100": None, "b200": 183359, "gb200": 189471, "blackwell": None},
    "sm103": {"b300": 275040, "gb300": 284208},
    "sm110": {"thor": 125000},
    "sm120": {
        "rtx5070ti": 16303,
        "rtx5080": 16303,
        "rtx5090": 32607,
        "rtxpro4000": 24467,
        "rtxpro4500": 32623,
        "rtxpro5000": 48935,
        "rtxpro6000": 97887,
    },
    "sm121": {"gb10": 122500, "dgxspark": 122500},
    AMD: {"mi210": 65520, "mi300x": 196592, "mi325x": 262128, "mi350x": 294896, "mi355x": 294896, AMD: None},
}
_MAKERS = {"nvidia", "tesla", "geforce", "quadro", "jetson", "agx", "amd", "instinct", "radeon", "intel"}
_AMD_NAME = re.compile(r"\b(amd|instinct|radeon|rocm|mi ?\d{2,3}[a-z]?|gfx\w+)\b")
_WORD = re.compile(r"sxm\d?|pcie|[a-z0-9]+?(?=sxm|pcie|[^a-z0-9]|$)", re.ASCII)


@dataclass(frozen=True)
class Card:
    """One kind of GPU."""

    name: str
    """As --gpu takes it."""
    gpu: str
    """Its compute capability, such as `sm90`; or `amd`, or `unknown`."""
    memory: int | None = None


CARDS = {name: Card(name, gpu, mib and mib * MIB) for gpu, cards in _CARDS.items() for name, mib in cards.items()}
CAPABILITIES = tuple(gpu for gpu in _CARDS if gpu != AMD)
GENERATIONS = (80, 89, 90, 100, 110, 120)


def generation_of(sm: int) -> int:
    """The engines treat sm_86 as sm_80, sm_103 as sm_100 and sm_121 as sm_120."""
    return max((first for first in GENERATIONS if first <= sm), default=GENERATIONS[0])


def _listed(words: list[str]) -> Card | None:
    """Find the GPU that the longest run of leading words names. The rest describe a board or an edition."""
    for end in range(len(words), 0, -1):
        if card := CARDS.get("".join(words[:end])):
            return card
    return _listed(words[1:]) if words[:1] == ["rtx"] else None


def card_named(text: str, any_name: bool = False) -> Card | None:
    """Return the GPU of this name or capability. An unlisted name must have a maker's, unless `any_name` is set."""
    text = text.strip().lower()
    if capability := re.fullmatch(r"(?:sm)?(\d{2,3})[af]?", re.sub(r"[\s_.-]", "", text), re.ASCII):
        return Card(f"sm{int(capability[1])}", f"sm{int(capability[1])}")
    words = _WORD.findall(re.sub(r"(?<=\d) (?=gb\b)", "", text))
    size = next((word for word in words if re.fullmatch(r"[1-9]\d{0,3}gb", word)), None)
    memory = int(size.removesuffix("gb")) * GIB if size else None
    if card := _listed([word for word in words if word not in _MAKERS]):
        sized = f"{card.name}-{size}"
        return CARDS.get(sized, Card(sized, card.gpu, memory)) if size else card
    name = "-".join(words)[:60]
    if _AMD_NAME.search(text):
        return Card(name, AMD, memory)
    if words and (any_name or words[0] in (*_MAKERS, "rtx", "gtx")):
        return Card(name, UNKNOWN, memory)
    return None


def _detected(line: str) -> Card | None:
    """Read one line of nvidia-smi's answer. A GPU that shares the CPU's memory gives no size."""
    fields = [field.strip() for field in line.split(",")]
    capability = next((card_named(field) for field in fields if re.fullmatch(r"\d+\.\d", field)), None)
    if capability is None:
        return None
    named = card_named(fields[0])
    card = named if named and named.gpu == capability.gpu else capability
    size = re.fullmatch(r"(\d+)( MiB)?", fields[-1])
    return Card(card.name, card.gpu, int(size[1]) * MIB if size else card.memory)


def ask_nvidia_smi(fields: str) -> list[str]:
    """Return a line of these fields for each GPU that an engine started here would see."""
    query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        query.append(f"--id={visible}")
    try:
        return subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def present_cards() -> list[Card]:
    """List the GPUs that an engine started here would see, in its order."""
    if shutil.which("nvidia-smi") is None:
        return [CARDS[AMD]] if shutil.which("amd-smi") or shutil.which("rocm-smi") else []
    return [card for line in ask_nvidia_smi("name,compute_cap,memory.total") if (card := _detected(line))]
