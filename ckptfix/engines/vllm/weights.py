"""What a rank holds of each kind of module, once vLLM's kernels have padded it."""

from math import prod

from ckptfix.engines.vllm.case import VllmCase
from ckptfix.engines.vllm.linear_kernels import runs_on_humming
from ckptfix.engines.weights import bytes_of_a_weight, expert_bytes
from ckptfix.formats.schemes import ceil_div, round_up

_HUMMING_TILE = (256, 128)
"""The multiples to which Humming pads the rows and the columns of each matrix."""
_MXFP4_PADDING = {"marlin": (128, 256), "flashinfer_trtllm": (128, 256), "flashinfer_cutlass": (128, 128)}
_PADDING = {"marlin": (64, 1), "flashinfer_trtllm": (128, 256), "flashinfer_cutlass": (128, 1)}
"""For each MoE kernel, the multiples to which a rank's intermediate size and the experts' width are padded."""


def _tiled(rows: int, columns: int) -> int:
    return round_up(rows, _HUMMING_TILE[0]) * round_up(columns, _HUMMING_TILE[1])


def _weights_of_an_expert(case: VllmCase, projections: int) -> int:
    """Count one rank's part of one expert. All its projections but the last are fused into one matrix."""
    inner, width = ceil_div(case.traits.rows, case.ranks), case.traits.columns
    if case.kernel == "humming":
        return _tiled((projections - 1) * inner, width) + _tiled(width, inner)
    padding = _MXFP4_PADDING if case.format == "mxfp4" else _PADDING
    inner_multiple, width_multiple = padding.get(case.kernel or "", (1, 1))
    return projections * round_up(inner, inner_multiple) * round_up(width, width_multiple)


def held_bytes(case: VllmCase) -> float:
    """Return the bytes of all the modules of one class."""
    size = bytes_of_a_weight(case.matrices[0], case.server)
    if case.experts:
        weights = _weights_of_an_expert(case, len(case.matrices))
        return expert_bytes(case, weights, size, case.gpus if case.deployment.ep else 1)
    weights = _tiled(*case.local_shape) if runs_on_humming(case) else prod(case.local_shape)
    return len(case.module_class.modules) * size * weights
