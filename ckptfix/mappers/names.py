"""Bring tensor names to one spelling, and sort out the tensors that no matrix claims."""

import re
from collections.abc import Iterator

from ckptfix.findings import Finding, finding
from ckptfix.models.architecture import Architecture, Family
from ckptfix.storage.arrays import Array

_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|module)\.")
_LEFTOVER = re.compile(r"\$|_amax$|_double_scale$|_quantizer[s]?\.(?!.*pre_quant)|\.inv_freq$|\._extra_state$")
_ENGINE_EXPERT = re.compile(r"(?<=\.experts\.)(w13|w2)_(weight$|weight_scale|input_scale|bias)")
_LAYER = re.compile(r"(?:model|backbone)\.layers\.\d+(?=\.)")
_EXPERT = re.compile(r"(.+\.experts)\.(\d{1,9})\.")


def modelopt_spelling(name: str) -> str:
    """Undo a renaming of ModelOpt's expert keys to vLLM's parameter names."""
    projections = {"w13": "gate_up_proj", "w2": "down_proj"}

    def respell(match: re.Match[str]) -> str:
        projection, part = projections[match[1]], match[2]
        return projection if part == "weight" else f"{projection}_{part}"

    return _ENGINE_EXPERT.sub(respell, name)


def tidy_names(
    tensors: dict[str, Array], family: Family, keep_engine_names: bool
) -> tuple[dict[str, Array], list[Finding]]:
    """Return the tensors under their usual names, less the quantizer's leftovers."""
    tidy: dict[str, Array] = {}
    stored_as: dict[str, str] = {}
    found: dict[str, list[str]] = {"tensor-leftover": [], "tensor-misnamed": [], "tensor-ambiguous": []}
    for stored, array in tensors.items():
        if _LEFTOVER.search(stored):
            found["tensor-leftover"].append(stored)
            continue
        name = family.respell(_WRAPPERS.sub("", stored) if "mod" in stored else stored)
        if not keep_engine_names and ".w" in name:
            name = modelopt_spelling(name)
        if name != stored:
            found["tensor-misnamed"].append(stored)
        if name in tidy:
            found["tensor-ambiguous"] += [stored_as.get(name, name), stored]
        tidy[name], stored_as[name] = array, stored
    return tidy, [finding(code, names) for code, names in found.items() if names]


def explain_unclaimed(unclaimed: dict[str, Array], architecture: Architecture) -> Iterator[Finding]:
    """Report each tensor that no matrix took: as a wrong count, an unknown scheme, or one too many."""
    layers = {slot.layer for slot in architecture.tensors.values()}
    expert_groups = {expert_group.name: expert_group.count for expert_group in architecture.expert_groups}
    for name, array in unclaimed.items():
        layer, expert, (module, _, suffix) = _LAYER.match(name), _EXPERT.match(name), name.rpartition(".")
        if layer and layer[0] not in layers:
            detail = "The tensors hold more layers than the config says."
            yield finding("count-mismatch", ("num_hidden_layers", array.origin), detail)
        elif expert and int(expert[2]) >= expert_groups.get(expert[1], 1 << 30):
            detail = "The tensors hold more experts than the config says."
            yield finding("count-mismatch", (architecture.family.expert_count_key, array.origin), detail)
        elif module in architecture.matrices or module in expert_groups or "pre_quant" in name:
            # Beside a weight, an unknown tensor most likely changes its value, so dropping it is never offered.
            scheme = " (AWQ)" if "pre_quant" in name else ""
            detail = f"ckptfix does not know what {suffix[:40]}{scheme} does to the weights beside it."
            yield finding("format-unsupported", array.origin, detail)
        else:
            yield finding("tensor-unexpected", array.origin)
