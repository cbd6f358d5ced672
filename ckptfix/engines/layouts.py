"""Name the layouts that a class of modules has. The table of evidence is kept under these names.

A name says all that an engine's loader or its choice of kernel is known to depend on, so that whatever is
unusual gets a name that no row has.
"""

from collections.abc import Iterator

from ckptfix.engines.requirements import MARLIN
from ckptfix.engines.rules import Case
from ckptfix.formats.schemes import Integer
from ckptfix.models.model import PLUGIN_DIALECTS
from ckptfix.storage.documents import expressions_in, section, texts

KV_SCALES = "KV scales"
_APART = ("experts", "lm_head", "embedding", "router", "tower")
_ENGINE_PREFIX = "model."


def _method(case: Case) -> str:
    if case.dialect in PLUGIN_DIALECTS:
        return f"ckptfix {case.dialect}"
    if case.dialect == "modelopt":
        return f"modelopt {case.algorithm[:40]}"
    return case.method[:40] if case.dialect == "gptq" and case.model.quantization_config else case.dialect


def _format(case: Case) -> Iterator[str]:
    traits = case.traits
    if isinstance(traits.format, Integer):
        yield traits.format.name
        if traits.per_channel:
            yield "by channel"
        else:  # The kernels for weights alone take both sizes, or neither.
            yield "g64 or g128" if case.integer and case.group in (64, 128) else f"g{case.group}"
        if case.asymmetric:
            yield "asymmetric"
    else:
        yield traits.format.describe() if case.quantized else "dense"
    if traits.activations:
        yield f"with {'static' if traits.has_input_scale else 'dynamic'} {traits.activations} inputs"
    if traits.label:
        yield f"labelled {traits.label}"
    chooses_by_size = case.experts and case.integer and not case.by_plugin and case.dialect != "humming"
    if chooses_by_size and not (traits.columns % MARLIN.wide_tile == 0 and case.share_is_multiple_of(case.group)):
        yield "at sizes that Marlin does not take"


def _listing(case: Case) -> str:
    """Engines rename the modules that a config lists, but not its patterns.

    They also ask about an expert's gate, whether or not it has one, and their lm_head is no `Linear`.
    """
    if (
        case.dialect != "compressed-tensors"
        or case.family.stacks_experts
        or case.traits.kind in ("embedding", "router", "tower")
    ):
        return ""
    config, prefix = case.model.quantization_config, f"{case.family.prefix}."
    targets = [
        name for group in section(config, "config_groups").values() for name in texts(section(group).get("targets"))
    ]
    ignored = texts(config.get("ignore"))
    if expressions_in([*targets, *ignored]) is None:
        return "under a pattern that was not matched"

    def is_in(entries: list[str], module: str) -> bool:
        stored = case.model.architecture.stored_name(module)
        renamed = stored.replace(prefix, _ENGINE_PREFIX, 1)
        patterns = expressions_in(entries) or []
        return stored in entries or renamed in entries or any(pattern.match(renamed) for pattern in patterns)

    def is_right(module: str) -> bool:
        is_targeted = ("Linear" in targets and not case.is_whole_model) or is_in(targets, module)
        return case.quantized == (is_targeted and not is_in(ignored, module))

    module = next(iter(case.module_class.modules))
    first = f"{module}.0.up_proj" if case.experts else module
    if not is_right(first):
        return "not listed under the engine's names"
    if not (case.quantized or case.is_whole_model or is_in(ignored, first)):
        return "dense, and not under ignore"
    return "listed one by one" if case.experts and not is_right(f"{module}.0.gate_proj") else ""


def _particulars(case: Case) -> Iterator[str]:
    traits = case.traits
    if traits.expert_keys:
        yield f"{'quantized' if case.quantized else 'dense'} in {traits.expert_keys}"
    if traits.role == "in_proj" and case.quantized and case.number("n_groups", 8) < case.ranks:
        yield "with a Mamba group that ranks share"
    if traits.is_sliced:
        yield "in slices"
    if traits.has_input_factors:
        yield "with a pre_quant_scale"
    if traits.act_order:
        yield "in act-order"
    if listing := _listing(case):
        yield listing


def layouts_of(case: Case) -> list[str]:
    """Return the modules' format, unless they are dense linears. Then come their particulars, and the model's."""
    method = _method(case)
    kind = case.traits.kind if case.traits.kind in _APART else "linear"
    layouts = []
    if case.experts or case.quantized:
        layouts.append(f"{method}: {kind} {' '.join(_format(case))}")
    layouts += [f"{method}: {kind}, {particular}" for particular in _particulars(case)]
    if case.quantized and kind not in ("experts", "linear"):
        layouts.append(f"any method: {kind}, quantized")
    if case.is_attention and case.model.kv_scales:
        layouts.append(f"{method}: {KV_SCALES}")
    if case.is_whole_model:
        is_in_side_file = case.dialect == "modelopt" and not case.model.quantization_config
        layouts.append(f"{method}, in hf_quant_config.json alone" if is_in_side_file else method)
    return layouts
