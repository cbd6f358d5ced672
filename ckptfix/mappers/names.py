"""Find the language model in a checkpoint, and bring its tensors' names to one spelling."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from ckptfix.findings import Finding, finding
from ckptfix.models import family_of
from ckptfix.models.architecture import Architecture, Family, Wrapper, WrapperLayout, text_config_of
from ckptfix.models.model import RECORD
from ckptfix.storage.arrays import Array
from ckptfix.storage.checkpoint import CONFIG, Checkpoint
from ckptfix.storage.documents import Document

_QUANTIZATION = "quantization_config"
_LANGUAGE_MODEL_ROOTS = ("model", "lm_head", "mtp")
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
# A saver that takes a matrix's codes for a module, and gives them the parts' suffixes again.
_DOUBLED = re.compile(
    rf"_blocks(?=_(?:blocks|scales)$)|\.(?:{'|'.join(CODES)})(?=\.(?:{'|'.join((*CODES, *SIDE_PARTS, 'scales'))})$)"
    rf"|(\.(?:bias|{'|'.join(SIDE_PARTS)})|_bias)(?=\1$)"
)


@dataclass(frozen=True)
class Contents:
    """A checkpoint with transformers' names and config, and its language model apart from the rest."""

    checkpoint: Checkpoint
    """All of it, with its quantization config at the top of config.json."""
    family: Family | None
    """None where the model has to be inferred."""
    config: Document
    """The language model's, less the quantization config."""
    tensors: dict[str, Array]
    towers: dict[str, Array] = field(default_factory=dict)
    wrapper: Wrapper | None = None
    findings: list[Finding] = field(default_factory=list)


def _without(config: Document, *keys: str) -> Document:
    return {key: value for key, value in config.items() if key not in keys}


def _with_config(checkpoint: Checkpoint, config: Document) -> Checkpoint:
    return replace(checkpoint, documents={**checkpoint.documents, CONFIG: config})


def _from_native_layout(checkpoint: Checkpoint, family: Family) -> Contents:
    assert family.native is not None
    config = family.native.config(checkpoint.config)
    tensors = family.native.tensors(checkpoint.tensors, config)
    if any(array.dtype == "U8" for array in tensors.values()):
        config[_QUANTIZATION] = {"quant_method": "mxfp4"}
    detail = f"The config and the names are those of {family.title}'s {family.native.folder}/ folder, for its own code."
    renamed = [array.origin for name, array in tensors.items() if name != array.origin]
    found = finding("tensor-misnamed", (CONFIG, *renamed), detail)
    checkpoint = replace(_with_config(checkpoint, config), tensors=tensors)
    return Contents(checkpoint, family, _without(config, _QUANTIZATION), tensors, findings=[found])


def _apart_from_towers(contents: Contents, family: Family, layout: WrapperLayout) -> Contents:
    assert contents.wrapper is not None
    tensors = {}
    towers = {}
    findings = []
    for name, array in contents.tensors.items():
        if name.startswith(layout.prefix):
            tensors[name.removeprefix(layout.prefix)] = array
        elif name.partition(".")[0] not in (family.prefix, *_LANGUAGE_MODEL_ROOTS):
            towers[name] = array
        elif layout.prefix + name in contents.tensors:
            findings.append(finding("tensor-ambiguous", (name, layout.prefix + name)))
        else:
            tensors[name] = array
            if not name.startswith("mtp."):  # The draft model's loader takes both spellings.
                findings.append(finding("tensor-misnamed", name))
    for key, prefix in layout.towers.items():
        if contents.wrapper.config.get(key) and not any(name.startswith(prefix) for name in towers):
            detail = f"The config has a {key}, and that tower is absent."
            findings.append(finding("tensor-missing", f"{prefix}*", detail))
    roots = frozenset(name.partition(".")[0] for name in towers)
    wrapper = replace(contents.wrapper, prefix=layout.prefix, tower_roots=roots)
    return replace(contents, family=family, tensors=tensors, towers=towers, wrapper=wrapper, findings=findings)


def _from_wrapper(checkpoint: Checkpoint, text_config: Document) -> Contents:
    outer = checkpoint.config
    config = _without(text_config, _QUANTIZATION)
    if RECORD in outer:
        config[RECORD] = outer[RECORD]
    if not outer.get(_QUANTIZATION) and text_config.get(_QUANTIZATION):
        checkpoint = _with_config(checkpoint, {**outer, _QUANTIZATION: text_config[_QUANTIZATION]})
    wrapper = Wrapper(config=_without(outer, _QUANTIZATION, RECORD))
    contents = Contents(checkpoint, None, config, checkpoint.tensors, wrapper=wrapper)
    family = family_of(config) if config.get("model_type") or config.get("architectures") else None
    if family and family.wrapper and any(name.startswith(family.wrapper.prefix) for name in checkpoint.tensors):
        return _apart_from_towers(contents, family, family.wrapper)
    return contents


def contents_of(checkpoint: Checkpoint) -> Contents:
    """Tell the checkpoint's family, and find its language model. Raises Refusal for a config that names no model."""
    config = checkpoint.config
    family = family_of(config)
    text_config = text_config_of(config)
    if family and family.native and family.native.recognizes(config):
        return _from_native_layout(checkpoint, family)
    if family is None and text_config is not None:
        return _from_wrapper(checkpoint, text_config)
    return Contents(checkpoint, family, _without(config, _QUANTIZATION), checkpoint.tensors)


def _modelopt_spelling(match: re.Match[str]) -> str:
    """Undo a renaming of ModelOpt's expert keys to vLLM's parameter names."""
    projection = "gate_up_proj" if match[1] == "w13" else "down_proj"
    return projection if match[2] == "weight" else f"{projection}_{match[2]}"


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
        name = _DOUBLED.sub("", name)
        name = family.respell(name) if family else name
        if not keep_engine_names and ".experts.w" in name:
            name = _ENGINE_EXPERT.sub(_modelopt_spelling, name)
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
        if name in architecture.tensors or (module in architecture.attentions and part.endswith("_scale")):
            return True
        return part in _KNOWN_PARTS and _owner(name, architecture) == module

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
        layer = _LAYER.match(name)
        expert = _EXPERT.match(name)
        owner = _owner(name, architecture)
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
