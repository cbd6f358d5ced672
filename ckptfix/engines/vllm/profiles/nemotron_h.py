"""Nemotron-H in vLLM, which loads it through its general paths."""

from fnmatch import fnmatchcase
from importlib import metadata

from ckptfix.engines.deployment import setting
from ckptfix.engines.engine import Profile
from ckptfix.engines.rules import EVERY_RELEASE, Case, Rule, before, config_key, stored
from ckptfix.engines.settings import Loader
from ckptfix.engines.vllm.flags import AT_BACKEND, on_backend
from ckptfix.models.architecture import Architecture
from ckptfix.models.families.nemotron_h import FAMILY, MAMBA_SIZE_KEYS
from ckptfix.remedies import by_converting
from ckptfix.storage.arrays import scalar
from ckptfix.storage.documents import Document, section, texts

_REPORTED = (26, 27)
_NEWEST_WRAPPER = "NemotronH_Omni_Reasoning_V3"
_WRAPPERS = (
    *("NemotronH_Nano_VL_V2", "NemotronH_Nano_Omni_Reasoning_V3", "NemotronH_Super_Omni_Reasoning_V3"),
    _NEWEST_WRAPPER,
)
_OLDER_LAYER_NAMES = {"linear_attention": "mamba", "full_attention": "attention"}
_FIRST_TRANSFORMERS_WITH_NEWER_NAMES = (5, 13)
_ALLOW_OLDER_TRANSFORMERS = before(32)


def _needs_remote_code(architecture: Architecture) -> bool:
    """transformers' own config for the family has one size for all layers, and vLLM has none of its own."""
    wrapper = architecture.wrapper
    return bool(architecture.layer_settings or (wrapper and wrapper.config.get("model_type") != "nemotron_h_omni"))


def _lacks_remote_code(case: Case) -> bool:
    architecture = case.model.architecture
    config = architecture.wrapper.config if architecture.wrapper else architecture.config
    return case.traits.kind == "lm_head" and _needs_remote_code(architecture) and not config.get("auto_map")


def _own_mamba_sizes(case: Case) -> list[str]:
    config = case.model.config
    layers = case.model.architecture.layer_settings.values()
    return [key for key in MAMBA_SIZE_KEYS if any(own.get(key, config.get(key)) != config.get(key) for own in layers)]


def _has_newest_wrapper(case: Case) -> bool:
    wrapper = case.model.architecture.wrapper
    return wrapper is not None and wrapper.model_class == _NEWEST_WRAPPER


def _with_older_layer_names(case: Case) -> Document:
    """Return the lists of layers that have the newer names, under the older ones, which every release reads."""
    lists = {key: texts(case.model.config.get(key)) for key in ("layers_block_type", "mtp_layers_block_type")}
    return {
        key: [_OLDER_LAYER_NAMES.get(name, name) for name in names]
        for key, names in lists.items()
        if case.is_whole_model and _OLDER_LAYER_NAMES.keys() & names
    }


def _has_old_transformers(case: Case) -> bool | None:
    """None unless the engine judged is the one that is installed here."""
    installed = metadata.distributions(name="transformers") if case.deployment.origins.get("vllm") == "detected" else ()
    versions = [tuple(map(int, package.version.split(".")[:2])) for package in installed]
    return versions[0] < _FIRST_TRANSFORMERS_WITH_NEWER_NAMES if versions else None


def _has_half_precision_state(case: Case) -> bool:
    rounds_at_random = case.settings.has("--enable-mamba-cache-stochastic-rounding")
    return case.traits.role == "in_proj" and case.settings.mamba_state_dtype == "float16" and not rounds_at_random


def _nvfp4_padded_by_trtllm(case: Case) -> bool:
    return case.format == "nvfp4" and case.is_padded_by_trtllm


def _borrows_shared_label(case: Case) -> bool:
    """Experts that `quantized_layers` omits take the label of any other module of their layer."""
    if not (case.experts and case.algorithm == "MIXED_PRECISION") or case.quantized:
        return False
    config = case.model.quantization_config
    excluded = texts(config.get("ignore", config.get("exclude_modules")))
    listed = section(config, "quantized_layers")
    return any(
        any(name.startswith(expert_group.removesuffix("experts")) for name in listed)
        and not any(entry in expert_group or fnmatchcase(expert_group, entry) for entry in excluded)
        for expert_group in case.module_class.modules
    )


def _slices_differ_in_scale(case: Case) -> bool:
    if not (case.traits.is_sliced and case.model.has_data):
        return False
    for (matrix,) in case.module_class.modules.values():
        slices = [part for part in (matrix.slices or {}).values() if part.format.name == "nvfp4"]
        scales = {(part.activations, scalar(part.global_scale)) for part in slices if part.global_scale}
        if len(scales) > len({part.activations for part in slices}):
            return True
    return False


_LOADING = (
    Rule(
        "vllm-dense-experts-not-excluded",
        "engine-cannot-load",
        _borrows_shared_label,
        "These experts are dense but not excluded, so vLLM gives them the format of their layer's shared experts.",
    ),
    Rule(
        "vllm-slice-scales-differ",
        "engine-cannot-load",
        _slices_differ_in_scale,
        "vLLM runs the NVFP4 slices of in_proj as one matrix, and stops where their global scales differ.",
    ),
    Rule(
        "vllm-layer-names-refused",
        "engine-cannot-load",
        lambda c: bool(_with_older_layer_names(c)) and _has_old_transformers(c) is True,
        "The transformers beside this vLLM is older than 5.13, and refuses linear_attention and full_attention as "
        "kinds of layer.",
        _ALLOW_OLDER_TRANSFORMERS,
        where=lambda c: list(_with_older_layer_names(c)),
        config_repair=_with_older_layer_names,
        fix=by_converting("Upgrade transformers, or write the older names:"),
    ),
    Rule(
        "vllm-layer-names-may-be-refused",
        "engine-cannot-load",
        lambda c: bool(_with_older_layer_names(c)) and _has_old_transformers(c) is None,
        "{engine} allows a transformers older than 5.13, which refuses linear_attention and full_attention as kinds of "
        "layer.",
        _ALLOW_OLDER_TRANSFORMERS,
        where=lambda c: list(_with_older_layer_names(c)),
        severity="warning",
        config_repair=_with_older_layer_names,
        fix=by_converting("Install transformers 5.13 or later beside it, or write the older names:"),
    ),
    Rule(
        "vllm-attention-biases-refused",
        "keys-skipped",
        lambda c: (
            c.is_attention and any(matrix.bias for matrices in c.module_class.modules.values() for matrix in matrices)
        ),
        "vLLM never builds Nemotron's attention with biases.",
        where=stored("bias"),
        fix="Serve it with an engine that reads attention_bias.",
    ),
    Rule(
        "vllm-mamba-state-float16",
        "engine-fault",
        _has_half_precision_state,
        "Mamba's state would be kept in float16, which is reported to lose accuracy.",
        reported=EVERY_RELEASE,
        where=config_key("mamba_ssm_cache_dtype"),
        severity="warning",
        # A user who asks for it has weighed that against the memory.
        workaround=lambda c: (
            None if c.settings.has("--mamba-ssm-cache-dtype") else setting("--mamba-ssm-cache-dtype", "float32")
        ),
        fix="With --mamba-ssm-cache-dtype float32 it is exact, and takes twice the memory.",
    ),
    Rule(
        "vllm-too-old-for-omni",
        "engine-cannot-load",
        _has_newest_wrapper,
        f"vLLM has the class {_NEWEST_WRAPPER} from 0.29.",
        before(29),
        where=config_key("architectures"),
        fix="Upgrade vLLM.",
    ),
    Rule(
        "vllm-one-mamba-size",
        "engine-cannot-load",
        lambda c: c.traits.kind == "mamba" and bool(_own_mamba_sizes(c)),
        "vLLM builds every Mamba layer at the sizes of the whole model, and block_configs gives some their own.",
        where=_own_mamba_sizes,
        fix="Serve it with an engine that reads those sizes.",
    ),
    Rule(
        "vllm-remote-code-not-allowed",
        "flag-conflict",
        lambda c: (
            c.is_whole_model
            and c.deployment.has_users_command
            and _needs_remote_code(c.model.architecture)
            and not c.settings.has("--trust-remote-code")
        ),
        "vLLM reads such a config only through the checkpoint's own code, which the command does not allow.",
        where=config_key("--trust-remote-code"),
        workaround=setting("--trust-remote-code", "true"),
    ),
    Rule(
        "vllm-config-needs-code",
        "engine-fault",
        _lacks_remote_code,
        "vLLM reads such a config through the checkpoint's own code, as transformers 5.23 has no class for it, and "
        "auto_map names none.",
        where=config_key("auto_map"),
        severity="warning",
        fix="Copy auto_map and the Python files that it names from the original model.",
    ),
)

_KERNELS = (
    Rule(
        "vllm-trtllm-wrong-text",
        "engine-fault",
        _nvfp4_padded_by_trtllm,
        "On FlashInfer TRTLLM, which pads the experts' width at run time, Nemotron is reported to give fluent but "
        "wrong text (vLLM issue 52308).",
        _REPORTED,
        here="The width is {c.traits.columns}.",
        reported=_REPORTED,
        where=AT_BACKEND,
        fix="The report found FlashInfer CUTLASS right on the same GPU.",
        workaround=on_backend("flashinfer_cutlass"),
    ),
    Rule(
        "vllm-trtllm-may-write-wrong-text",
        "engine-fault",
        lambda c: _nvfp4_padded_by_trtllm(c) and c.deployment.release not in _REPORTED,
        "On FlashInfer TRTLLM, Nemotron is reported to give fluent but wrong text on vLLM 0.26 and 0.27 (vLLM issue "
        "52308). {engine} pads the experts' width in the same way, and no fix is known.",
        reported=EVERY_RELEASE,
        where=AT_BACKEND,
        severity="warning",
        fix="The report found FlashInfer CUTLASS right on the same GPU.",
        workaround=on_backend("flashinfer_cutlass"),
    ),
    Rule(
        "vllm-cutlass-swaps-halves",
        "engine-fault",
        lambda c: c.format == "mxfp4" and c.kernel == "flashinfer_cutlass",
        "For MXFP4, FlashInfer CUTLASS swaps the halves of up_proj as if they were gate and up. These experts have no "
        "gate, so it serves wrong numbers with no error.",
        where=AT_BACKEND,
        workaround=on_backend("marlin"),
    ),
)

PROFILE = Profile(
    family=FAMILY.name,
    loader=Loader(
        takes_quantized_lm_head=True,
        takes_modelopt_experts=True,
        splits_zero_points=True,
        repeats_kv_heads=True,
    ),
    reasoning_parser="nemotron_v3",
    tool_parser="qwen3_coder",
    wrappers=_WRAPPERS,
    needs_remote_code=_needs_remote_code,
    faults=(*_LOADING, *_KERNELS),
)
