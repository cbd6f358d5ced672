"""The targets that keep ModelOpt's formats: modelopt, nvfp4, cutlass, and marlin from NVFP4."""

from dataclasses import replace

from ckptfix.findings import finding
from ckptfix.formats.schemes import Fp8, Nvfp4, describe
from ckptfix.mappers import modelopt, plugin_cutlass, plugin_marlin, plugin_nvfp4
from ckptfix.models.architecture import Slot
from ckptfix.models.matrix import Matrix
from ckptfix.operations import shaping
from ckptfix.operations.checks import describe_flush
from ckptfix.operations.draft import Draft, Unsuitable
from ckptfix.operations.repair import repair_side_scales
from ckptfix.reports import Step
from ckptfix.storage.checkpoint import Checkpoint
from ckptfix.storage.numeric import scalar
from ckptfix.transforms.block_scales import for_marlin
from ckptfix.transforms.grouping import regrouped
from ckptfix.transforms.precision import with_bf16_biases

_GROUP = 16
_REGROUPED = "Repeated block scales, for groups of 16"


def expert_formats(draft: Draft) -> str:
    return (
        ", ".join(dict.fromkeys(describe(matrix.stored_format) for matrix in draft.model.served_experts())) or "absent"
    )


def _held(matrices: list[Matrix]) -> list[Matrix] | None:
    """The engine's NVFP4 kernels all assume groups of 16, and its FP8 method needs input scales."""
    if all(isinstance(matrix.format, Nvfp4) for matrix in matrices):
        return [regrouped(matrix, _GROUP) for matrix in matrices]
    return matrices if all(matrix.format == Fp8() and matrix.input_scale for matrix in matrices) else None


def _fit_linear(slots: list[Slot], matrices: list[Matrix], share: int) -> list[Matrix] | None:
    return _held(matrices) if share % _GROUP == 0 else None


def _fp8_halves_differ(draft: Draft, names: list[str]) -> bool:
    model = draft.model
    pairs = [[model.matrices[name] for name in unit] for unit in model.units(names) if len(unit) == 2]
    scales = [[half.global_scale for half in pair if half.format == Fp8()] for pair in pairs]
    return model.has_data and any(len({scalar(scale) for scale in pair if scale}) > 1 for pair in scales)


def _keep_formats(draft: Draft, sizes: shaping.Sizes) -> None:
    repair_side_scales(draft)
    changes: dict[str, Matrix] = {}
    for expert_group in draft.model.architecture.expert_groups:
        names = expert_group.matrices()
        held = _held([draft.model.matrices[name] for name in names])
        if held and not _fp8_halves_differ(draft, names):
            changes.update(zip(names, held, strict=True))
        else:
            shaping.dequantize(draft, names)
    draft.apply(draft.model.with_matrices(changes), "linears", _REGROUPED)
    shaping.fit_linears(draft, sizes, _fit_linear, _REGROUPED)
    shaping.pad_to(draft, sizes)


def to_modelopt(draft: Draft) -> Checkpoint:
    model, deployment = draft.model, draft.deployment
    formats = {type(matrix.format) for matrix in model.matrices.values() if not matrix.is_dense}
    foreign = any(
        m.decoded_from or not (m.is_dense or isinstance(m.format, Nvfp4 | Fp8)) for m in model.served_experts()
    )
    if foreign or not formats & {Nvfp4, Fp8}:
        raise Unsuitable(f"it holds NVFP4 or FP8 weights, and the experts are {expert_formats(draft)}")
    if model.architecture.is_gpt_oss and deployment.origins.get("vllm") not in ("flag", "environment"):
        draft.deployment = replace(deployment, vllm=None)
        draft.notes.append(finding("not-for-vllm", "quant_method"))
    # From 0.24 the kernels pad a rank's share themselves, as long as no group is cut.
    share = _GROUP if deployment.release >= (0, 24) else 64
    on_marlin = any(isinstance(m.format, Nvfp4) for m in model.served_experts()) and not model.architecture.is_gpt_oss
    hidden = shaping.padded_hidden(draft, 64 if on_marlin else _GROUP)
    quantized = any(not matrix.is_dense for matrix in model.served_experts())
    _keep_formats(draft, shaping.choose_sizes(draft, hidden, share if quantized else 1, _GROUP))
    if all(matrix.is_dense for matrix in draft.model.matrices.values()):
        raise Unsuitable("none of its quantized modules can be kept")
    return modelopt.write(draft.model)


def marlin_sizes(draft: Draft, group_size: int, linear_share: int) -> shaping.Sizes:
    """One of the two sizes of a Marlin matrix is a multiple of 128, and the other of 64."""
    hidden = shaping.padded_hidden(draft, max(64, group_size))
    if (width := shaping.expert_width(draft.model, hidden)) % max(64, group_size):
        raise Unsuitable(f"Marlin needs a latent size that is a multiple of {max(64, group_size)}, not {width}")
    return shaping.choose_sizes(draft, hidden, max(128 if width % 128 else 64, group_size), linear_share)


def _prepare_for_plugin(draft: Draft) -> None:
    model = draft.model
    experts = [m for m in model.served_experts() if model.architecture.is_gpt_oss or not m.is_dense]
    if not experts or not all(isinstance(matrix.format, Nvfp4) for matrix in experts):
        kinds = "NVFP4 or symmetric int4" if draft.target == "marlin" else "NVFP4"
        raise Unsuitable(f"it holds {kinds} experts, and these are {expert_formats(draft)}")
    for expert_group in model.architecture.expert_groups:  # The plugin has no FP8 experts, which an MTP layer may be.
        if not all(isinstance(model.matrices[name].format, Nvfp4) for name in expert_group.matrices()):
            shaping.dequantize(draft, expert_group.matrices())
    _keep_formats(draft, marlin_sizes(draft, _GROUP, _GROUP))


def to_nvfp4(draft: Draft) -> Checkpoint:
    if not draft.model.architecture.is_gpt_oss:
        return to_modelopt(draft)
    _prepare_for_plugin(draft)
    order = draft.options.gate_up or "interleaved"
    description = f"Named the experts' keys as vLLM does, with a scale for each expert, and gate and up {order}"
    draft.steps.append(Step("layout", description))
    return plugin_nvfp4.write(draft.model, order, draft.deployment.expert_ranks)


def to_cutlass(draft: Draft) -> Checkpoint:
    _prepare_for_plugin(draft)
    reordered = "Put up before gate, and swizzled" if draft.model.architecture.is_gpt_oss else "Swizzled"
    draft.steps.append(Step("layout", f"{reordered} the experts' block scales for CUTLASS"))
    return plugin_cutlass.write(draft.model, draft.deployment.expert_ranks)


def write_marlin(draft: Draft) -> Checkpoint:
    names = [slot.name for slot in draft.model.slots("experts")]
    draft.apply(with_bf16_biases(draft.model, names), "biases", "Rounded the experts' biases to bf16", "rounding")
    draft.steps.append(Step("layout", "Repacked the experts into Marlin's tiles"))
    return plugin_marlin.write(draft.model, draft.deployment.expert_ranks)


def to_marlin(draft: Draft) -> Checkpoint:
    _prepare_for_plugin(draft)
    model, lost = for_marlin(draft.model, draft.context.team)
    draft.apply(model, "rescale", "Moved a power of two from the global scales into the block scales")
    if lost:
        fault = finding("scale-flushed", lost, describe_flush(lost))
        draft.steps.append(Step("scale-flushed", describe_flush(lost).rstrip("."), "lossy"))
        draft.notes.append(fault)
        draft.guesses.append(fault)
    return write_marlin(draft)
