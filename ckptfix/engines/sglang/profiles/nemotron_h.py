"""Nemotron-H in SGLang, whose general paths load it, though not all of them take experts that have no gate."""

from collections.abc import Iterator

from ckptfix.codes.entry import CONVERT
from ckptfix.engines.engine import Profile
from ckptfix.engines.modules import module_classes
from ckptfix.engines.rules import Case, Rule, config_key, stored
from ckptfix.engines.settings import Loader
from ckptfix.engines.sglang.flags import MEASURED
from ckptfix.engines.sglang.methods import MIXED, has_nvfp4, misses_dense_experts, misses_in_compressed_tensors
from ckptfix.engines.sglang.runners import CUTLASS, MARLIN_RUNNER, TRTLLM
from ckptfix.engines.sglang.settings import parser_rule
from ckptfix.engines.sglang.sizes import runs_fp8_on_marlin
from ckptfix.models.families.nemotron_h import FAMILY, MAMBA_SIZE_KEYS
from ckptfix.models.model import Model
from ckptfix.storage.documents import Document

_DEFAULT_GROUPS = 8
_ANOTHER_ENGINE = "Serve it with an engine that reads them."


def _default_runner(case: Case) -> str | None:
    if case.dialect not in ("dense", "modelopt"):
        return None
    experts = [modules.traits for modules in module_classes(case.model) if modules.traits.kind == "experts"]
    is_weight_only = any(traits.format.name == "nvfp4" and not traits.has_input_scale for traits in experts)
    if (case.algorithm == MIXED and is_weight_only) or (case.generation < 100 and has_nvfp4(case)):
        return MARLIN_RUNNER
    if case.generation == 100 and not case.settings.choice("--moe-a2a-backend"):
        return TRTLLM
    return CUTLASS if case.generation >= 89 else None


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


def _is_unread_in_mixture(case: Case) -> bool:
    """The kernels for blocks look for weight_scale_inv, and the other formats are taken for dense weights."""
    if case.algorithm != MIXED or not case.quantized or case.format == "nvfp4" or case.fp8_scaling == "tensor":
        return False
    return not case.module_class.keys("scales")[0].endswith("_inv")


def _is_judged(case: Case) -> bool:
    if case.dialect == "compressed-tensors":
        return case.integer or case.format == "nvfp4" or case.fp8_scaling in ("tensor", "channel")
    is_plain = case.format == "nvfp4" or case.fp8_scaling == "tensor"
    return case.dialect not in ("gptq", "awq", "fp8") and (is_plain or case.algorithm not in (MIXED, "MXFP8"))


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
        run_on_cpu=True,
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
        measured=MEASURED,
    ),
    Rule(
        "sglang-fp8-experts-on-ampere",
        "engine-cannot-load",
        lambda c: c.experts and c.format == "fp8" and c.generation == 80,
        "Before sm_89, FP8 experts go to Triton, which has no E4M3 there.",
    ),
    Rule(
        "sglang-mixture-scales-skipped",
        "keys-skipped",
        _is_unread_in_mixture,
        "In a MIXED_PRECISION checkpoint, {engine} finds the scales only of NVFP4 and of FP8 by tensor.",
        where=stored("scales"),
        avoided_in_bf16=True,
    ),
    Rule(
        "sglang-input-factors-unread",
        "engine-cannot-load",
        lambda c: (
            c.traits.has_input_factors
            and (c.experts or c.traits.role in ("qkv_proj", "in_proj") or c.algorithm != "NVFP4_AWQ")
        ),
        "{engine} cannot load a pre_quant_scale into experts, or into a matrix that is made of several.",
        run_on_cpu=True,
        where=stored("input_factors"),
    ),
    Rule(
        "sglang-modules-not-matched",
        "engine-cannot-load",
        lambda c: misses_in_compressed_tensors(c) or misses_dense_experts(c),
        "The config's lists do not name these modules as {engine} does: under model., with the experts as one block.",
        run_on_cpu=True,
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
        measured=MEASURED,
        severity="warning",
        fix="Check the server with ckptfix probe. If it stops there, set USE_TRITON_W8A8_FP8_KERNEL=1.",
    ),
    Rule(
        "sglang-format-not-judged",
        "engine-fault",
        lambda c: c.quantized and not (_is_judged(c) or _needs_gate(c) or _is_unread_in_mixture(c)),
        "{engine} has a path for {c.format} in the {c.dialect} layout, which ckptfix has not judged.",
        summary="SGLang has a path for this format and layout, which ckptfix has not judged.",
        severity="warning",
        fix="Check the server with ckptfix probe.",
    ),
)

PROFILE = Profile(
    family=FAMILY.name,
    targets=("modelopt", "bf16"),
    loader=Loader(takes_quantized_lm_head=True, takes_modelopt_experts=True),
    reasoning_parser="nemotron_3",
    tool_parser="qwen3_coder",
    default_kernel=_default_runner,
    loading_rules=(*_SETTINGS, *_FORMATS),
    harmless_codes=_harmless_codes,
)
