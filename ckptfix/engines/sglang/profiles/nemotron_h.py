"""Nemotron-H in SGLang, whose general paths load it, though not all of them take experts that have no gate."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from ckptfix.codes.entry import CONVERT
from ckptfix.engines.engine import Profile
from ckptfix.engines.rules import Case, Rule, config_key, stored
from ckptfix.engines.settings import Loader
from ckptfix.engines.sglang.flags import AT_RUNNER, MARLIN_RUNNER, on_runner
from ckptfix.engines.sglang.settings import parser_rule
from ckptfix.engines.sglang.sizes import runs_fp8_on_marlin
from ckptfix.models.families.nemotron_h import FAMILY, MAMBA_SIZE_KEYS
from ckptfix.models.model import Model
from ckptfix.storage.documents import Document, texts

_DEFAULT_GROUPS = 8
_ANOTHER_ENGINE = "Serve it with an engine that reads them."


def _unread_groups(case: Case) -> Document:
    """The layers are built from mamba_n_groups, and their cache from n_groups, which has no default."""
    if case.traits.role != "in_proj":
        return {}
    groups = case.model.architecture.number("n_groups", _DEFAULT_GROUPS)
    read = {"mamba_n_groups": _DEFAULT_GROUPS}
    return {key: groups for key in ("mamba_n_groups", "n_groups") if (read | case.settings.config).get(key) != groups}


def _unread_layer_sizes(case: Case) -> list[str]:
    """An intermediate_size for each MLP is read from a list, but not from block_configs."""
    config = case.model.config
    blocks = case.model.architecture.layer_settings.values()
    keys = {"mamba": MAMBA_SIZE_KEYS, "mlp": ("intermediate_size",)}.get(case.traits.kind, ())
    return [
        key
        for key in keys
        if not isinstance(config.get(key), list)
        and any(own.get(key, config.get(key)) != config.get(key) for own in blocks)
    ]


def _needs_gate(case: Case) -> bool:
    is_w4a4 = case.dialect == "compressed-tensors" and case.format == "nvfp4" and case.kernel != MARLIN_RUNNER
    return case.experts and (case.format.startswith("int") or is_w4a4)


def _misses_dense_experts(case: Case) -> bool:
    """Under one ModelOpt format, only an entry that covers the whole block of experts excludes them."""
    config = case.model.quantization_config
    if not (case.experts and config) or case.quantized or case.algorithm in ("", "MIXED_PRECISION"):
        return False
    entries = [
        name.replace("backbone.", "model.") for name in texts(config.get("ignore", config.get("exclude_modules")))
    ]
    blocks = (module.replace("backbone.", "model.") for module in case.module_class.modules)
    return not all(
        any(fnmatchcase(part, entry) for entry in entries for part in (block, *block.split("."))) for block in blocks
    )


def _harmless_codes(model: Model) -> Iterator[str]:
    """SGLang ties lm_head to the embedding, and its own prefix is `model.`."""
    embedding = model.matrices[model.architecture.embedding].codes.origin
    if model.matrices["lm_head"].codes.origin == embedding:
        yield "embeddings-tied"
    if embedding.startswith("model."):
        arrays = {name: matrix.codes for name, matrix in model.matrices.items()} | dict(model.tensors)
        keys = {name: array.origin for name, array in arrays.items() if array.origin != embedding}
        if all(key.replace("model.", "backbone.", 1).startswith(name) for name, key in keys.items()):
            yield "tensor-misnamed"


_SETTINGS = (
    parser_rule("sglang-v3-parser-refused", {"nemotron_v3": "nemotron_3"}),
    Rule(
        "sglang-mamba-groups-unread",
        "setting-ignored",
        lambda c: bool(_unread_groups(c)),
        "{engine} builds Mamba from mamba_n_groups, which is 8 unless given, and its cache from n_groups. The config "
        "needs both.",
        where=lambda c: list(_unread_groups(c)),
        config_repair=_unread_groups,
        fix=CONVERT,
    ),
    Rule(
        "sglang-layer-sizes-unread",
        "engine-cannot-load",
        lambda c: bool(_unread_layer_sizes(c)),
        "{engine} builds every Mamba layer and MLP at the sizes of the whole model, and block_configs has others.",
        where=_unread_layer_sizes,
        fix=_ANOTHER_ENGINE,
    ),
    Rule(
        "sglang-always-relu2",
        "setting-ignored",
        lambda c: (
            c.traits.kind in ("mlp", "shared experts") and c.settings.config.get("mlp_hidden_act", "relu2") != "relu2"
        ),
        "{engine} gives Nemotron's MLPs and shared experts ReLU squared, whatever the config says.",
        where=config_key("mlp_hidden_act"),
    ),
    Rule(
        "sglang-biases-skipped",
        "keys-skipped",
        lambda c: c.traits.kind in ("attention", "shared experts") and any(matrix.bias for matrix in c.matrices),
        "{engine} builds Nemotron's attention and shared experts without biases, and drops these in silence.",
        where=stored("bias"),
        fix=_ANOTHER_ENGINE,
    ),
)

_FORMATS = (
    Rule(
        "sglang-experts-need-gate",
        "engine-cannot-load",
        _needs_gate,
        "{engine} runs integer experts, and on Blackwell compressed-tensors' W4A4, only if they have a gate.",
    ),
    Rule(
        "sglang-fp8-experts-on-ampere",
        "engine-cannot-load",
        lambda c: c.experts and c.format == "fp8" and c.generation == 80,
        "Before sm_89, FP8 experts go to Triton, which has no E4M3 there.",
    ),
    Rule(
        "sglang-dense-experts-not-excluded",
        "engine-cannot-load",
        _misses_dense_experts,
        "These experts are dense, and {engine} takes them to be so only if the config excludes their whole block.",
    ),
    Rule(
        "sglang-inputs-rounded-uncalibrated",
        "engine-fault",
        lambda c: c.format == "nvfp4" and c.kernel not in (MARLIN_RUNNER, None) and not c.traits.has_input_scale,
        "On Blackwell, the inputs of weight-only NVFP4 experts are rounded to FP4 with a scale of 1.",
        where=AT_RUNNER,
        severity="warning",
        workaround=on_runner(MARLIN_RUNNER),
    ),
    Rule(
        "sglang-fp8-linears-unproven",
        "engine-fault",
        lambda c: (
            c.fp8_scaling == "tensor"
            and c.traits.has_input_scale
            and not c.experts
            and c.generation >= 90
            and not runs_fp8_on_marlin(c)
        ),
        "With an older sglang-kernel and no FlashInfer, {engine} loads these FP8 layers and stops in fp8_scaled_mm. "
        "A full install has not been run.",
        severity="warning",
        fix="Check the server with ckptfix probe. If it stops there, set USE_TRITON_W8A8_FP8_KERNEL=1.",
    ),
)

PROFILE = Profile(
    family=FAMILY.name,
    targets=("modelopt", "bf16"),
    loader=Loader(takes_quantized_lm_head=True, takes_modelopt_experts=True, repeats_kv_heads=True),
    reasoning_parser="nemotron_3",
    tool_parser="qwen3_coder",
    faults=(*_SETTINGS, *_FORMATS),
    harmless_codes=_harmless_codes,
)
