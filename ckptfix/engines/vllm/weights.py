"""The bytes of weights on the fullest rank, as vLLM holds them once its kernels have padded them."""

from collections.abc import Iterable
from math import prod

from ckptfix.engines.vllm.case import Case
from ckptfix.engines.vllm.linear_kernels import runs_on_humming
from ckptfix.engines.vllm.server import Server
from ckptfix.formats.schemes import ceil_div, round_up
from ckptfix.models.matrix import Matrix

_HUMMING_TILE = (256, 128)
"""The multiples to which Humming pads the rows and the columns of each matrix."""
_MXFP4_PADDING = {"marlin": (128, 256), "flashinfer_trtllm": (128, 256), "flashinfer_cutlass": (128, 128)}
_PADDING = {"marlin": (64, 1), "flashinfer_trtllm": (128, 256), "flashinfer_cutlass": (128, 1)}
"""For each MoE kernel, the multiples to which a rank's intermediate size and the experts' width are padded."""


def _bytes_of_a_weight(matrix: Matrix, server: Server) -> float:
    if matrix.is_dense:
        return server.value_bytes
    parts = (part for part in (matrix.codes, matrix.scales, matrix.zeros) if part)
    return sum(part.nbytes for part in parts) / max(1, prod(matrix.shape))


def _tiled(rows: int, columns: int) -> int:
    return round_up(rows, _HUMMING_TILE[0]) * round_up(columns, _HUMMING_TILE[1])


def _weights_of_an_expert(case: Case, projections: int) -> int:
    """Count one rank's part of one expert. All its projections but the last are fused into one matrix."""
    inner, width = ceil_div(case.traits.rows, case.ranks), case.traits.columns
    if case.kernel == "humming":
        return _tiled((projections - 1) * inner, width) + _tiled(width, inner)
    padding = _MXFP4_PADDING if case.format == "mxfp4" else _PADDING
    inner_multiple, width_multiple = padding.get(case.kernel or "", (1, 1))
    return projections * round_up(inner, inner_multiple) * round_up(width, width_multiple)


def _held(case: Case) -> float:
    """The bytes of all the modules of one class."""
    modules, architecture = case.module_class.modules, case.model.architecture
    matrices = next(iter(modules.values()))
    size = _bytes_of_a_weight(matrices[0], case.server)
    if not case.experts:
        return len(modules) * size * (_tiled(*case.local_shape) if runs_on_humming(case) else prod(case.local_shape))
    counts = (architecture.expert_group(name).count for name in modules)
    experts = sum(ceil_div(count, case.gpus) if case.deployment.ep else count for count in counts)
    biases = sum(matrix.shape[0] for matrix in matrices if matrix.bias) * case.server.value_bytes
    return experts * (size * _weights_of_an_expert(case, len(matrices)) + biases)


def weight_bytes(server: Server, cases: Iterable[Case]) -> int:
    """Add up the layers, which pipeline stages share out, and the two ends of the model, which they do not."""
    model, architecture = server.model, server.model.architecture
    layers = sum(array.nbytes for name, array in model.tensors.items() if not name.startswith("mtp."))
    layers += sum(model.matrices[slot.name].codes.nbytes for slot in model.slots("tower")) // server.deployment.tp
    embedding = model.matrices[architecture.embedding]
    ends = [prod(embedding.shape) * _bytes_of_a_weight(embedding, server) / server.deployment.tp]
    for case in cases:
        if case.traits.kind == "lm_head":
            ends.append(_held(case))
        elif case.traits.kind not in ("embedding", "tower"):
            layers += round(_held(case))
    held = layers / server.stages + (sum(ends) if server.stages == 1 else max(ends))
    return max(0, round(held) - server.offloaded_bytes)
