"""Whether SGLang, reading a config's lists of modules, would build a module as it is stored."""

from fnmatch import fnmatchcase

from ckptfix.engines.case import Case
from ckptfix.models.expressions import expressions_in
from ckptfix.storage.documents import section, texts

_PREFIX = "model."


def as_in_sglang(name: str, case: Case) -> str:
    """Return a module's name as SGLang has it. It renames a config's entries alike, unless they start with `re:`."""
    stored = f"{case.family.prefix}."
    return _PREFIX + name.removeprefix(stored) if name.startswith(stored) else name


def _is_listed(name: str, entries: list[str]) -> bool | None:
    """None for a list that is left unjudged."""
    patterns = expressions_in(entries)
    return None if patterns is None else name in entries or any(pattern.match(name) for pattern in patterns)


def misses_in_compressed_tensors(case: Case) -> bool:
    """For experts, SGLang asks about a gate too, whether or not they have one, and needs one answer for all three."""
    if case.dialect != "compressed-tensors" or case.traits.kind in ("router", "embedding", "lm_head"):
        return False
    config = case.model.quantization_config
    groups = section(config, "config_groups").values()
    targets = [as_in_sglang(name, case) for group in groups for name in texts(section(group).get("targets"))]
    ignored = [as_in_sglang(name, case) for name in texts(config.get("ignore"))]
    module = as_in_sglang(next(iter(case.module_class.modules)), case)
    names = [f"{module}.0.{role}_proj" for role in ("gate", "up", "down")] if case.experts else [module]
    for name in names:
        is_ignored, is_targeted = _is_listed(name, ignored), "Linear" in targets or _is_listed(name, targets)
        if is_ignored == case.quantized or (is_ignored, is_targeted) == (False, False):
            return True
    return False


def misses_dense_experts(case: Case) -> bool:
    """Under one ModelOpt format, only an entry that covers the whole block of experts excludes them."""
    if not case.experts or case.quantized or case.algorithm in ("", "MIXED_PRECISION"):
        return False
    config = case.model.quantization_config
    if not config:  # The list is in hf_quant_config.json alone, which another check compares with the tensors.
        return False
    entries = [as_in_sglang(name, case) for name in texts(config.get("ignore", config.get("exclude_modules")))]
    blocks = (as_in_sglang(module, case) for module in case.module_class.modules)
    return not all(
        any(fnmatchcase(part, entry) for entry in entries for part in (block, *block.split("."))) for block in blocks
    )
