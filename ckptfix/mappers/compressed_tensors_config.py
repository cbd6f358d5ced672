"""The quantization config of compressed-tensors: groups of targets, each with one scheme, and a list to ignore."""

import re
from collections.abc import Callable

from ckptfix.formats.schemes import Integer
from ckptfix.mappers.dialect import Declaration, Label, kv_cache_format
from ckptfix.mappers.writing import quantized_modules
from ckptfix.models.model import Model
from ckptfix.models.slots import Slot
from ckptfix.storage import limits
from ckptfix.storage.checkpoint import CONFIG, Checkpoint
from ckptfix.storage.documents import Document, section, texts, whole_number

METHOD = "compressed-tensors"
_FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
# Nested or piled-up repeats can take exponential time, so such a pattern is left unjudged.
_EXPLOSIVE = re.compile(r"\)[*+{]|(?:[*+{][^*+{]*){5}|(?:[?|][^?|]*){16}")


class _Unjudged(Exception):
    pass


def _matcher(entries: list[str]) -> Callable[[Slot], bool]:
    plain, expressions = set(entries), [entry[3:] for entry in entries if entry.startswith("re:")]
    try:
        if any(len(expression) > 500 or _EXPLOSIVE.search(expression) for expression in expressions):
            raise _Unjudged
        patterns = [re.compile(expression) for expression in expressions]
    except (re.error, RecursionError, OverflowError) as error:
        raise _Unjudged from error

    def matches(slot: Slot) -> bool:
        # The engine applies a pattern to its own names, in which `backbone` is `model`.
        names = (slot.name, slot.name.replace("backbone.", "model.", 1))
        listed = not plain.isdisjoint((slot.name, slot.module, "Linear"))
        return listed or any(pattern.match(name) for pattern in patterns for name in names)

    return matches


def _label_of(group: Document) -> Label:
    weights, activations = section(group, "weights"), section(group, "input_activations")
    size, bits = whole_number(weights.get("group_size")), str(weights.get("num_bits"))[:4]
    if weights.get("type") != "float":
        size = limits.DIMENSION if weights.get("strategy") == "channel" else size if size and size > 0 else None
        static_inputs = bool(activations) and not activations.get("dynamic")
        return Label(f"int{bits}", size, static_inputs, weights.get("symmetric") is not False)
    if bits != "4":
        return Label(f"fp{bits}")
    return Label("nvfp4", size, bool(activations)) if weights.get("strategy") == "tensor_group" else Label("mxfp4")


def declarations(checkpoint: Checkpoint) -> list[Declaration]:
    """Reduce the quantization config to a label for each module."""
    config = section(checkpoint.config, "quantization_config")
    if config.get("quant_method") != METHOD:
        return []
    ignored, kv_cache = texts(config.get("ignore")), kv_cache_format(config.get("kv_cache_scheme"))
    groups = [section(group) for group in section(config, "config_groups").values()]
    # A group that names modules wins over one for every linear.
    groups.sort(key=lambda group: "Linear" in texts(group.get("targets")))
    try:
        is_ignored = _matcher(ignored)
        labels = [(_matcher(texts(group.get("targets"))), _label_of(group)) for group in groups]
    except _Unjudged:
        return [Declaration(CONFIG, lambda slot: None, kv_cache=kv_cache)]

    def label(slot: Slot) -> Label | None:
        if slot.kind == "router":
            return None
        return next((label for matches, label in labels if matches(slot) and not is_ignored(slot)), Label("dense"))

    formats = [str(group.get("format") or config.get("format")) for group in groups]
    is_packed = all(name.endswith(("pack-quantized", "mixed-precision")) for name in formats)
    wrong = () if is_packed else ("format",)
    return [Declaration(CONFIG, label, "ignore", tuple(ignored), kv_cache, wrong)]


def _target(module: str) -> str:
    if not module.endswith(".experts"):
        return module
    # vLLM probes names of experts that no checkpoint has, so only a pattern matches them all.
    root, _, rest = module.partition(".")
    return rf"re:{'mtp' if root == 'mtp' else '(model|backbone)'}\.{re.escape(rest)}(\.|$)"


def write_config(model: Model) -> Document:
    """Build the quantization config. It lists each quantized module, so that whatever is not listed is dense."""
    targets: dict[Integer, list[str]] = {}
    modules = quantized_modules(model)
    for module in sorted(modules, key=lambda name: not name.endswith(".experts")):
        if isinstance(scheme := modules[module].format, Integer):
            targets.setdefault(scheme, []).append(_target(module))
    groups = [
        {
            "targets": names,
            "input_activations": None,
            "weights": {
                "num_bits": scheme.bits,
                "type": "int",
                "symmetric": scheme.symmetric,
                "strategy": "group",
                "group_size": scheme.group_size,
                "dynamic": False,
            },
        }
        for scheme, names in targets.items()
    ]
    return {
        "quant_method": METHOD,
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": [],
        **({"kv_cache_scheme": _FP8_CACHE} if model.kv_cache else {}),
    }
