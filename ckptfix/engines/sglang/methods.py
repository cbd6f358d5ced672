"""The quantization methods, labels and lists of modules that SGLang refuses or misreads, whatever the family."""

from fnmatch import fnmatchcase

from ckptfix.engines.modules import module_classes
from ckptfix.engines.requirements import NVFP4_GROUP
from ckptfix.engines.rules import AT_METHOD, Case, Rule, config_key, stored
from ckptfix.models.model import PLUGIN_DIALECTS
from ckptfix.storage.documents import expressions_in, section, texts

_PREFIX = "model."
MIXED = "MIXED_PRECISION"
_ALGORITHMS = ("FP8", "NVFP4", "NVFP4_AWQ", "W4A16_NVFP4", "MXFP8", MIXED)
_FIRST_GENERATION = {"FP8": 89, "MXFP8": 100}
_AT_ALGORITHM = config_key("quant_algo")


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
        is_ignored = _is_listed(name, ignored)
        is_targeted = "Linear" in targets or _is_listed(name, targets)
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


def has_nvfp4(case: Case) -> bool:
    """Whether any module of the model is NVFP4."""
    return any(modules.traits.format.name == "nvfp4" for modules in module_classes(case.model))


def _is_unknown_method(case: Case) -> bool:
    """SGLang has GPTQ only through Marlin, which takes symmetric weights."""
    is_asymmetric_gptq = case.method == "gptq" and case.asymmetric
    return case.dialect in PLUGIN_DIALECTS or case.method == "mixed_gptq" or is_asymmetric_gptq


def _unread_kv_scales(case: Case) -> list[str]:
    return list(case.model.kv_scales) if case.is_attention and case.dialect in ("dense", "mxfp4") else []


RULES = (
    Rule(
        "sglang-architectures-absent",
        "engine-cannot-load",
        lambda c: c.is_whole_model and not c.settings.config.get("architectures"),
        "{engine} finds the model's class by the config's architectures, and there are none.",
        run_on_cpu=True,
        where=config_key("architectures"),
        config_repair=lambda c: {"architectures": [c.family.model_class]},
    ),
    Rule(
        "sglang-unknown-method",
        "engine-cannot-load",
        lambda c: c.quantized and _is_unknown_method(c),
        "{engine} does not know this method: it has neither ckptfix's plugin, nor mixed_gptq, nor asymmetric GPTQ.",
        run_on_cpu=True,
        where=AT_METHOD,
    ),
    Rule(
        "sglang-modelopt-algorithm",
        "engine-cannot-load",
        lambda c: c.quantized and c.dialect == "modelopt" and c.algorithm not in _ALGORITHMS,
        "Of ModelOpt's recipes, {engine} reads only NVFP4, FP8 by tensor, MXFP8 and mixtures with NVFP4.",
        run_on_cpu=True,
        where=_AT_ALGORITHM,
    ),
    Rule(
        "sglang-mixture-without-nvfp4",
        "engine-cannot-load",
        lambda c: c.quantized and c.algorithm == MIXED and not has_nvfp4(c),
        "{engine} takes a MIXED_PRECISION checkpoint with no NVFP4 in it for another layout, W4AFP8.",
        where=_AT_ALGORITHM,
    ),
    Rule(
        "sglang-modelopt-needs-newer-gpu",
        "engine-cannot-load",
        lambda c: c.quantized and c.generation < _FIRST_GENERATION.get(c.algorithm, 0),
        "{engine} serves ModelOpt's FP8 only from sm_89, and its MXFP8 only from sm_100.",
        run_on_cpu=True,
        where=_AT_ALGORITHM,
    ),
    Rule(
        "sglang-nvfp4-group-size",
        "engine-cannot-load",
        lambda c: c.format == "nvfp4" and c.group != NVFP4_GROUP,
        "Every NVFP4 kernel assumes groups of 16, and the scales are for another size.",
        where=stored("scales"),
    ),
    Rule(
        "sglang-fused-formats-differ",
        "engine-cannot-load",
        lambda c: not c.traits.uniform or (c.experts and c.traits.partly_dense),
        "Matrices that {engine} joins into one differ in their format, their group size or their symmetry.",
    ),
    Rule(
        "sglang-always-dense",
        "engine-cannot-load",
        lambda c: c.quantized and c.traits.kind in ("router", "embedding"),
        "{engine} builds this family's routers and its embedding dense.",
        run_on_cpu=True,
        avoided_in_bf16=True,
    ),
    Rule(
        "sglang-kv-scales-skipped",
        "keys-skipped",
        lambda c: bool(_unread_kv_scales(c)),
        "This layout has no parameters for KV scales, which matters only with an FP8 KV cache.",
        where=_unread_kv_scales,
        severity="warning",
    ),
)
