"""Bring tensor names to one spelling, and sort out the tensors that no matrix claims."""

import re
from collections.abc import Iterable, Iterator, Mapping

from ckptfix.findings import Finding, finding
from ckptfix.models.architecture import Architecture, Family
from ckptfix.storage.arrays import Array

_WRAPPERS = re.compile(
    r"^module\.|(?:^|(?<=\.))(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.(?:module\.)?"
)
# A quantizer's other state, such as `_pre_quant_scale`, takes part in the maths.
_LEFTOVER_ENDINGS = ("_amax", "_double_scale", "._extra_state")
_QUANTIZER_SCALE = re.compile(r"_quantizers?\.(?:\d+\.)?_scale$")
_ENGINE_EXPERT = re.compile(r"(?<=\.experts\.)(w13|w2)_(weight$|weight_scale|input_scale|bias)")
_LAYER = re.compile(r"(?:model|backbone)\.layers\.\d+(?=\.)")
_EXPERT = re.compile(r"(.+\.experts)\.(?:gate_up_projs\.|down_projs\.)?(\d{1,9})\.")
_STACKED_PART = re.compile(r"(?:gate_up_proj|up_proj|down_proj|w13|w2)(?:_(\w+))?")
_NEEDLESS_SUFFIXES = ("_packed", ".weight", "_weight", ".data")

CODES = ("weight_packed", "qweight", "weight")
"""The last part of the name of a matrix's codes, in any dialect."""
SIDE_PARTS = (
    *("weight_scale", "weight_scale_2", "weight_scale_inv", "weight_global_scale", "weight_zero_point"),
    *("weight_shape", "weight_g_idx", "input_scale", "input_global_scale", "pre_quant_scale", "qzeros", "g_idx"),
)
"""The same for what only a quantized matrix has."""
_KNOWN_PARTS = {*CODES, *SIDE_PARTS, "scales", "bias", "blocks", "alpha", "k_scale", "v_scale", None}


def modelopt_spelling(name: str) -> str:
    """Undo a renaming of ModelOpt's expert keys to vLLM's parameter names."""
    projections = {"w13": "gate_up_proj", "w2": "down_proj"}

    def respell(match: re.Match[str]) -> str:
        projection, part = projections[match[1]], match[2]
        return projection if part == "weight" else f"{projection}_{part}"

    return _ENGINE_EXPERT.sub(respell, name)


def tidy_names(
    tensors: Mapping[str, Array], family: Family | None, keep_engine_names: bool = True
) -> tuple[dict[str, Array], list[Finding]]:
    """Return the tensors under their usual names, less the quantizer's leftovers. Only a family has spellings."""
    tidy: dict[str, Array] = {}
    found: dict[str, list[str]] = {"tensor-leftover": [], "tensor-misnamed": [], "tensor-ambiguous": []}
    for stored, array in tensors.items():
        is_leftover = "$" in stored or stored.endswith(_LEFTOVER_ENDINGS) or _QUANTIZER_SCALE.search(stored)
        if is_leftover or (family and stored.endswith(".inv_freq")):
            found["tensor-leftover"].append(array.origin)
            continue
        name = _WRAPPERS.sub("", stored) if "mod" in stored else stored
        name = family.respell(name) if family else name
        if not keep_engine_names and ".experts.w" in name:
            name = modelopt_spelling(name)
        if name != stored:
            found["tensor-misnamed"].append(array.origin)
        if name in tidy:
            found["tensor-ambiguous"] += [tidy[name].origin, array.origin]
        tidy[name] = array
    return tidy, [finding(code, names) for code, names in found.items() if names]


def _owner(name: str, architecture: Architecture) -> str | None:
    """The matrix that a tensor's name is under."""
    while "." in name:
        name = name.rpartition(".")[0]
        if name in architecture.matrices or (_EXPERT.fullmatch(f"{name}.") and "_projs." in name):
            return name
    return None


def unknown_names(unclaimed: Iterable[str], architecture: Architecture) -> list[str]:
    """Return the names that no dialect has. The others were left only because their matrix could not be read."""

    def is_known(name: str) -> bool:
        module, _, part = name.rpartition(".")
        if ".experts" in module and (stacked := _STACKED_PART.fullmatch(part)):
            return stacked[1] in _KNOWN_PARTS
        is_kv_scale = module in architecture.attentions and part.endswith("_scale")
        return (
            name in architecture.tensors
            or is_kv_scale
            or (part in _KNOWN_PARTS and _owner(name, architecture) == module)
        )

    return [name for name in unclaimed if not is_known(name)]


def without_needless_suffixes(unknown: list[str]) -> dict[str, str]:
    """Return the shorter names that unknown tensors may stand for, as `gate_up_proj_packed` does for `gate_up_proj`."""
    return {name: name.removesuffix(end) for name in unknown for end in _NEEDLESS_SUFFIXES if name.endswith(end)}


def explain_unclaimed(unclaimed: dict[str, Array], architecture: Architecture) -> Iterator[Finding]:
    """Report each tensor that no matrix took: as a wrong count, an unknown scheme, or one too many."""
    layers = {slot.layer for slot in architecture.tensors.values()}
    is_inferred = architecture.family.is_inferred
    expert_groups = {expert_group.name: expert_group.count for expert_group in architecture.expert_groups}
    for name, array in unclaimed.items():
        layer, expert, owner = _LAYER.match(name), _EXPERT.match(name), _owner(name, architecture)
        if layer and layer[0] not in layers and not is_inferred:
            detail = "The tensors hold more layers than the config says."
            yield finding("count-mismatch", ("num_hidden_layers", array.origin), detail)
        elif expert and int(expert[2]) >= expert_groups.get(expert[1], 1 << 30):
            detail = "The tensors hold more experts than the config says."
            yield finding("count-mismatch", (architecture.family.expert_count_key, array.origin), detail)
        elif owner or name.rpartition(".")[0] in expert_groups or "_quantizer" in name:
            # Beside a weight, an unknown tensor most likely changes its value, so dropping it is never offered.
            part = name.removeprefix(f"{owner}.") if owner else name.rpartition(".")[2]
            detail = f"ckptfix does not know what {part[:60]} does to the weights beside it."
            yield finding("format-unsupported", array.origin, detail)
        else:
            yield finding("tensor-unexpected", array.origin)
