"""Repairs of bad scale values. Each is for a fault that a validator has found."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ckptfix.formats.floats import E4M3_MAX_BYTE, E4M3_NAN, from_float32, is_usable_scale
from ckptfix.formats.schemes import Nvfp4
from ckptfix.models.matrix import Matrix
from ckptfix.models.model import Model
from ckptfix.storage.arrays import Computed, constant
from ckptfix.storage.documents import Document
from ckptfix.storage.numeric import elementwise, scalar, with_value

_SIGN = 0x80
_CODE_SIGNS = np.uint8(0x88)


def _is_nan(scales: np.ndarray) -> np.ndarray:
    return np.asarray((scales & E4M3_NAN) == E4M3_NAN)


def with_clamped_scales(matrix: Matrix) -> Matrix:
    """Replace NaN block scales with the largest value, since a cast to E4M3 makes NaN of what is too large."""
    if not isinstance(matrix.format, Nvfp4) or matrix.scales is None:
        return matrix
    clamp = np.uint8(E4M3_MAX_BYTE)
    return replace(matrix, scales=elementwise(matrix.scales, "F8_E4M3", lambda s: np.where(_is_nan(s), clamp, s)))


def with_signs_in_codes(matrix: Matrix) -> Matrix:
    """Move the sign of each negative block scale into its codes."""
    if matrix.scales is None:
        return matrix
    width = matrix.format.group_size // 2

    def flip(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
        return np.asarray(codes ^ (((scales >= _SIGN) & ~_is_nan(scales)) * _CODE_SIGNS).repeat(width, axis=1))

    codes = Computed("U8", matrix.codes.shape, flip, matrix.codes, matrix.scales, rowwise=True)
    return replace(matrix, codes=codes, scales=elementwise(matrix.scales, "F8_E4M3", lambda s: s & np.uint8(_SIGN - 1)))


def with_inverted_global_scale(matrix: Matrix) -> Matrix:
    """Replace the global scale with its reciprocal."""
    scale = matrix.global_scale
    return replace(matrix, global_scale=scale and with_value(scale, 1 / scalar(scale)))


def without_input_scales(model: Model, names: Iterable[str]) -> Model:
    """Leave the inputs of these matrices unquantized: drop their input scales, and any format for their inputs."""
    chosen = [name for name in names if model.matrices[name].activations]
    return model.mapped(lambda matrix: replace(matrix, input_scale=None, input_format=None), chosen)


def weight_only(model: Model) -> Model:
    """Drop NVFP4's input scales; in a model with no NVFP4, any. Beside NVFP4, FP8 needs its own to stay quantized."""
    fp4 = [name for name, matrix in model.matrices.items() if isinstance(matrix.format, Nvfp4)]
    return without_input_scales(model, fp4 or [name for name, matrix in model.matrices.items() if matrix.input_scale])


def with_largest_input_scales(model: Model, faulty: Iterable[str]) -> Model:
    """Give each faulty matrix the largest sound input scale of its kind in its layer, or none where none is sound."""
    slots = model.architecture.matrices
    peers: dict[tuple[str, bool], list[str]] = {}
    for expert_group in model.architecture.expert_groups:
        peers |= {
            (expert_group.name, True): expert_group.matrices(expert_group.roles[-1]),
            (expert_group.name, False): expert_group.matrices(*expert_group.input_roles),
        }
    for prefix in model.architecture.attentions:
        trio = [f"{prefix}.{part}_proj" for part in "qkv"]
        peers |= {(name, False): trio for name in trio}
    groups: dict[tuple[str, bool], list[str]] = {}
    for name in faulty:
        slot = slots[name]
        is_down = slot.expert is not None and slot.role == model.architecture.expert_group(slot.module).roles[-1]
        groups.setdefault((slot.module, is_down), []).append(name)
    changes: dict[str, Matrix] = {}
    for key, names in groups.items():
        stored = [scale for peer in peers.get(key, ()) if (scale := model.matrices[peer].input_scale)]
        values = [scalar(scale) if model.has_data else 1.0 for scale in stored]
        largest = max(filter(is_usable_scale, values), default=0)
        scale = constant(np.array(largest, np.float32), "F32") if largest else None
        changes |= {name: replace(model.matrices[name], input_scale=scale) for name in names}
    return model.with_matrices(changes)


def without_kv_cache(model: Model) -> Model:
    """Return the model with no format and no scales for its KV cache, which the engine then keeps in bf16."""
    return replace(model, kv_scales={}, kv_cache=None) if model.kv_cache else model


def with_settings(model: Model, settings: Document) -> Model:
    """Return the model under settings that mean the same. The biases that they call for are zero."""
    if not settings:
        return model
    architecture = model.architecture.resized(model.config | settings)
    lacking = [
        name for name, matrix in model.matrices.items() if architecture.matrices[name].has_bias and not matrix.bias
    ]

    def with_bias(matrix: Matrix) -> Matrix:
        return replace(matrix, bias=constant(from_float32(np.zeros(matrix.shape[0], np.float32), "BF16"), "BF16"))

    return replace(model, architecture=architecture).mapped(with_bias, lacking)
