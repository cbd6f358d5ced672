"""Find the language model in a checkpoint: under a multimodal wrapper, or in its makers' own layout."""

from dataclasses import dataclass, field, replace

from ckptfix.findings import Finding, finding
from ckptfix.models import family_of
from ckptfix.models.architecture import Family
from ckptfix.models.model import RECORD
from ckptfix.models.wrapper import Wrapper, WrapperLayout, text_config_of
from ckptfix.storage.arrays import Array
from ckptfix.storage.checkpoint import CONFIG, Checkpoint
from ckptfix.storage.documents import Document

_QUANTIZATION = "quantization_config"
_LANGUAGE_MODEL_ROOTS = ("model", "lm_head", "mtp")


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
    tensors, towers, findings = {}, {}, []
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
            findings.append(
                finding("tensor-missing", f"{prefix}*", f"The config has a {key}, and that tower is absent.")
            )
    roots = frozenset(name.partition(".")[0] for name in towers)
    wrapper = replace(contents.wrapper, prefix=layout.prefix, tower_roots=roots)
    return replace(contents, family=family, tensors=tensors, towers=towers, wrapper=wrapper, findings=findings)


def _from_wrapper(checkpoint: Checkpoint, text_config: Document) -> Contents:
    outer, config = checkpoint.config, _without(text_config, _QUANTIZATION)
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
    family, text_config = family_of(config), text_config_of(config)
    if family and family.native and family.native.recognizes(config):
        return _from_native_layout(checkpoint, family)
    if family is None and text_config is not None:
        return _from_wrapper(checkpoint, text_config)
    return Contents(checkpoint, family, _without(config, _QUANTIZATION), checkpoint.tensors)
