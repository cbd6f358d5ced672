"""Pad the hidden and intermediate sizes with zeros, and restore a model that was padded or reordered.

A padded output row is zero, so it adds nothing. A padded input column only ever meets those zeros, so any finite
weight will do there. The norms over the hidden axis see more zeros, and their weights and epsilon make up for it.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ckptfix.findings import Refusal, finding
from ckptfix.formats.floats import E8M0_ONE, FLOATS, from_float32, to_float32
from ckptfix.formats.schemes import Dense, Integer, round_up
from ckptfix.models.architecture import Architecture, Axis, Slot
from ckptfix.models.model import RECORD, Matrix, Model
from ckptfix.storage.arrays import Array, Computed, Shape, elementwise, pad
from ckptfix.storage.documents import Document, whole_number
from ckptfix.transforms.act_order import in_original_order

_DEFAULT_EPSILON = 1e-5
_MIDPOINT_WORDS = {4: 0x88888888 - (1 << 32), 8: 0x80808080 - (1 << 32)}


def _fit(array: Array, shape: Shape, fill: int = 0) -> Array:
    return pad(array[tuple(map(slice, shape))], shape, fill)


def _resized(matrix: Matrix, rows: int, columns: int) -> Matrix:
    scheme = matrix.format
    groups = (rows, scheme.groups(columns))
    word, zero = (_MIDPOINT_WORDS[scheme.bits], scheme.midpoint) if isinstance(scheme, Integer) else (0, 0)
    # E8M0 has no zero, so its padding is a scale of 1 on codes of zero.
    scale = E8M0_ONE if matrix.scales and matrix.scales.dtype == "F8_E8M0" else 0
    return replace(
        matrix,
        codes=_fit(matrix.codes, (rows, columns // scheme.codes_per_word), word),
        scales=matrix.scales and _fit(matrix.scales, groups, scale),
        zeros=matrix.zeros and _fit(matrix.zeros, groups, zero),
        group_of_column=matrix.group_of_column and _fit(matrix.group_of_column, (columns,)),
        input_factors=matrix.input_factors and _fit(matrix.input_factors, (columns,)),
        bias=matrix.bias and _fit(matrix.bias, (rows,)),
    )


def _resize_halves(width: int, values: np.ndarray) -> np.ndarray:
    halves = values.reshape(len(values), 2, -1)[:, :, :width]
    return np.pad(halves, ((0, 0), (0, 0), (0, width - halves.shape[2]))).reshape(len(values), -1)


def _resized_to(matrix: Matrix, slot: Slot) -> Matrix:
    rows, columns = slot.shape
    if (rows, columns) == matrix.shape:
        return matrix
    if slot.sizes[1].axis == "hidden twice":
        values = matrix.as_dense()
        resize = partial(_resize_halves, columns // 2)
        values = Computed(values.dtype, (values.shape[0], columns), resize, values, rowwise=True)
        matrix = matrix.reformatted(Dense(values.dtype), values)
    return _resized(matrix, rows, columns)


def _reshape(model: Model, architecture: Architecture, tensors: Mapping[str, Array]) -> Model:
    matrices = {name: _resized_to(matrix, architecture.matrices[name]) for name, matrix in model.matrices.items()}
    resized = {name: _fit(array, architecture.tensors[name].shape) for name, array in tensors.items()}
    return replace(model, architecture=architecture, matrices=matrices, tensors=resized)


def _norms(model: Model) -> dict[str, Array]:
    return {name: model.tensors[name] for name, slot in model.architecture.tensors.items() if slot.kind == "norm"}


def _compensate(factor: float, dtype: str, stored: np.ndarray) -> np.ndarray:
    return (to_float32(stored, dtype).astype(np.float64) * factor).astype(np.float32)


def _decompensate(factor: float, stored_dtype: str, dtype: str, stored: np.ndarray) -> np.ndarray:
    compensated = to_float32(stored, stored_dtype)
    values = (compensated.astype(np.float64) / factor).astype(np.float32)
    # Float32 norms are usually widened 16-bit ones. Where such a value gives the stored one, it was the original.
    for narrow in ("F16", "BF16"):
        guess = from_float32(values, narrow)
        values = np.where(_compensate(factor, narrow, guess) == compensated, to_float32(guess, narrow), values)
    return from_float32(values, dtype)


def _hidden_settings(model: Model, ratio: float) -> Document:
    """What must change with the hidden size: the epsilon, and a head size that the config left to be derived."""
    config, architecture = model.config, model.architecture
    main, *aliases = architecture.family.epsilon_keys
    epsilons = {main: config.get(main, _DEFAULT_EPSILON), **{key: config[key] for key in aliases if key in config}}
    settings: Document = {key: value * ratio for key, value in epsilons.items() if isinstance(value, int | float)}
    if architecture.attentions and config.get("head_dim") is None:
        queries = architecture.matrices[f"{architecture.attentions[0]}.q_proj"].shape[0]
        settings["head_dim"] = queries // architecture.number("num_attention_heads")
    return settings


def _rounded_up(size: Any, multiple: int) -> Any:
    if isinstance(size, list):
        return [_rounded_up(item, multiple) for item in size]
    length = whole_number(size)
    return round_up(length, multiple) if length else size


def _padded_sizes(architecture: Architecture, multiples: Mapping[Axis, int]) -> Document:
    """The settings that change, among the model's own sizes and those of each layer."""
    family, config = architecture.family, architecture.config
    by_key = {family.size_keys[axis]: multiple for axis, multiple in multiples.items() if axis in architecture.sizes}

    def rounded(settings: Document) -> Document:
        return {key: _rounded_up(size, by_key[key]) if key in by_key else size for key, size in settings.items()}

    grown = rounded(config)
    grown |= {key: list(map(rounded, config[key])) for key in family.layer_config_keys if config.get(key)}
    return {key: grown[key] for key in (*by_key, *family.layer_config_keys) if grown.get(key) != config.get(key)}


def padded(model: Model, multiples: Mapping[Axis, int]) -> Model:
    """Grow each of these axes of an unpadded model, in every layer, to the next multiple of the number given."""
    before = model.architecture
    changes = _padded_sizes(before, multiples)
    if not changes:
        return model
    tensors = dict(model.tensors)
    record = dict(model.record)
    if "hidden_size" in changes:
        ratio = before.sizes["hidden"] / changes["hidden_size"]
        norms = _norms(model)
        changes |= _hidden_settings(model, ratio)
        for name, norm in norms.items():
            tensors[name] = elementwise(norm, "F32", partial(_compensate, math.sqrt(ratio), norm.dtype))
        dtypes = {norm.dtype for norm in norms.values()}
        record["norm_dtype"] = dtypes.pop() if len(dtypes) == 1 else "F32"
    record["original"] = {key: model.config.get(key) for key in changes}
    return _reshape(model, before.resized({**model.config, **changes, RECORD: record}), tensors)


def _can_cut(matrix: Matrix, rows: int, columns: int) -> bool:
    return columns % matrix.format.codes_per_word == 0 and rows <= matrix.shape[0] and columns <= matrix.shape[1]


def unpadded(model: Model) -> Model:
    """Take off the padding that the config records."""
    if not model.record.get("original"):
        return model
    stored = model.architecture
    original = stored.resized(model.original_config)
    dtype = model.record.get("norm_dtype", "F32")
    fits = all(_can_cut(matrix, *original.matrices[name].shape) for name, matrix in model.matrices.items())
    if not fits or dtype not in FLOATS:
        detail = "The original sizes that ckptfix recorded do not fit the tensors."
        raise Refusal(finding("config-invalid", ("config.json", RECORD), detail))
    tensors = dict(model.tensors)
    if (ratio := original.sizes["hidden"] / stored.sizes["hidden"]) != 1:
        for name, norm in _norms(model).items():
            tensors[name] = elementwise(norm, dtype, partial(_decompensate, math.sqrt(ratio), norm.dtype, dtype))
    return _reshape(model, original, tensors)


def restored(model: Model) -> Model:
    """Return the model at its original sizes and in its original order."""
    return in_original_order(unpadded(model))
