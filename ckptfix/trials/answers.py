"""What a right engine gives for the trial's inputs: exactly, and with each rounding that the checkpoint asks for."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from ckptfix.context import Team
from ckptfix.formats.floats import E4M3_MAX
from ckptfix.formats.schemes import Fp8
from ckptfix.forward import Kernels
from ckptfix.forward.arithmetic import EXACT, Variant, input_rounding, quantized
from ckptfix.forward.isolated import IsolatedRunner, Module, Routing
from ckptfix.models.architecture import Slot
from ckptfix.models.model import WEIGHT_ONLY_DIALECTS, Matrix, Model
from ckptfix.storage.arrays import Computed, scalar
from ckptfix.trials.inputs import TrialInputs

_Rounding = tuple[bool, str]
"""Whether it is in the routed experts, and the format to which inputs are rounded."""
# Engines choose kernels for the experts and for the linear layers apart, and more GPUs have FP8 than FP4.
_FP8 = frozenset({(False, "fp8"), (True, "fp8")})
_KERNEL_CHOICES = (frozenset[_Rounding](), _FP8, _FP8 | {(True, "nvfp4")}, _FP8 | {(True, "nvfp4"), (False, "nvfp4")})


@dataclass(frozen=True)
class Answer:
    """One module's outputs for both prompts, end to end."""

    exact: torch.Tensor
    bf16_noise: torch.Tensor
    """Each token's relative error from bf16 alone."""
    rounded: list[tuple[str, torch.Tensor]]
    """Each arithmetic that the checkpoint's own scales give it, with the outputs. The coarsest is last."""
    routing: Routing | None


def relative_errors(found: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """Return each token's. An output that all but cancels is not held to its own small size."""
    sizes = wanted.norm(dim=-1)
    errors: torch.Tensor = (found - wanted).double().norm(dim=-1) / sizes.clamp_min(
        max(float(sizes.median()) / 4, 1e-20)
    )
    return errors.nan_to_num(torch.inf, torch.inf)


def _roundings(model: Model, names: tuple[str, ...]) -> frozenset[_Rounding]:
    if model.dialect in WEIGHT_ONLY_DIALECTS:
        return frozenset()
    slots = model.architecture.matrices
    schemes = ((slots[name].expert is not None, input_rounding(model.matrices[name])) for name in names)
    return frozenset((is_expert, scheme) for is_expert, scheme in schemes if scheme)


def _variant(model: Model, roundings: frozenset[_Rounding], has_fp8_cache: bool) -> Variant:
    def quantizes_inputs(slot: Slot, scheme: str) -> bool:
        return (slot.expert is not None, scheme) in roundings

    static = {input_rounding(matrix) for matrix in model.matrices.values() if matrix.input_scale}
    dynamic = tuple({scheme for _, scheme in roundings if scheme not in static})
    return Variant(bf16=True, quantized_inputs=dynamic, kernels=Kernels(quantizes_inputs, has_fp8_cache))


def _with_shared_input_scales(model: Model) -> Model:
    """Most kernels round the inputs of all of a layer's experts with the largest of their scales."""
    for group in model.architecture.expert_groups:
        for roles in group.projections:
            names = [name for name in group.matrices(*roles) if name in model.matrices]
            if scales := [matrix.input_scale for matrix in model.select(names) if matrix.input_scale]:
                largest = max(scales, key=scalar)
                shared = {name: replace(model.matrices[name], input_scale=largest) for name in names}
                model = model.with_matrices({name: shared[name] for name in names if model.matrices[name].input_scale})
    return model


def _rounded_again(largest: float, weights: np.ndarray) -> np.ndarray:
    return quantized(torch.tensor(weights), "fp8", largest * E4M3_MAX).numpy()


def _rescaled(model: Model) -> dict[str, Matrix]:
    """Where FP8 matrices that are fused have scales of their own, engines round them again under the largest."""
    changes = {}
    for names in model.architecture.fused_sets():
        matrices = {name: model.matrices[name] for name in names if name in model.matrices}
        scales = {name: own.global_scale for name, own in matrices.items() if own.format == Fp8()}
        values = {name: scalar(scale) for name, scale in scales.items() if scale and not scale.shape}
        for name in (name for name, value in values.items() if value < max(values.values())):
            own = matrices[name]
            weights = Computed(
                "F32", own.shape, partial(_rounded_again, max(values.values())), own.decoded(), rowwise=True
            )
            changes[name] = replace(
                Matrix.dense(weights, own.bias), input_scale=own.input_scale, input_format=own.activations
            )
    return changes


def _arithmetic(roundings: frozenset[_Rounding], has_fp8_cache: bool) -> str:
    formats = {scheme for _, scheme in roundings}
    inputs = ["fp4"] if "nvfp4" in formats else sorted(formats)
    return " and ".join([*inputs, *["fp8 cache"] * has_fp8_cache])


def compute_answers(model: Model, inputs: TrialInputs, has_fp8_cache: bool, team: Team) -> dict[Module, Answer]:
    """Run our own modules on the inputs."""
    labelled = _roundings(model, tuple(model.matrices))
    choices = dict.fromkeys(labelled & choice for choice in _KERNEL_CHOICES if has_fp8_cache or labelled & choice)
    variants = [Variant(bf16=True), *(_variant(model, choice, has_fp8_cache) for choice in choices)]
    served = replace(_with_shared_input_scales(model), kv_cache="fp8" if has_fp8_cache else None)
    rows = {module: inputs.compared_rows(module) for module in inputs.rows}

    def named(module: Module, outputs: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
        """Of the outputs of `choices`, keep those that differ in this module."""
        is_cached = has_fp8_cache and module.kind == "attention"
        own = _roundings(model, module.matrices)
        distinct = {own & choice: found for choice, found in zip(choices, outputs, strict=True)}
        return [(_arithmetic(key, is_cached), found.clone()) for key, found in distinct.items() if key or is_cached]

    answers = {}
    for module, (values, routing) in (
        IsolatedRunner(served, team, [EXACT, *variants]).outputs(rows, inputs.idle).items()
    ):
        exact = values[0].clone()
        answers[module] = Answer(exact, relative_errors(values[1], exact), named(module, values[2:]), routing)

    rescaled = _rescaled(served)
    if changed := {module: own for module, own in rows.items() if not rescaled.keys().isdisjoint(module.matrices)}:
        runner = IsolatedRunner(served.with_matrices(rescaled), team, variants)
        for module, (values, _) in runner.outputs(changed, [*rows, *inputs.idle]).items():
            more = [("bf16", values[0].clone()), *named(module, values[1:])]
            answers[module].rounded.extend((f"{arithmetic}, rescaled", found) for arithmetic, found in more)
    return answers
