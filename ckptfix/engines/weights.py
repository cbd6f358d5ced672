"""The bytes of weights on the fullest rank."""

from collections.abc import Callable, Iterable
from math import prod

from ckptfix.engines.case import AnyCase, Case
from ckptfix.engines.server import Server
from ckptfix.formats.schemes import ceil_div
from ckptfix.models.matrix import Matrix


def bytes_of_a_weight(matrix: Matrix, server: Server) -> float:
    """Return what one weight takes in its stored format, with its part of the scales."""
    if matrix.is_dense:
        return server.value_bytes
    parts = (part for part in (matrix.codes, matrix.scales, matrix.zeros) if part)
    return sum(part.nbytes for part in parts) / max(1, prod(matrix.shape))


def weight_bytes(server: Server, cases: Iterable[AnyCase], held: Callable[[AnyCase], float]) -> int:
    """Add up the layers, which pipeline stages share out, and the two ends of the model, which they do not.

    `held` gives the bytes of all the modules of one class, as the engine's kernels pad them.
    """
    model, architecture = server.model, server.model.architecture
    layers = sum(array.nbytes for name, array in model.tensors.items() if not name.startswith("mtp."))
    layers += sum(model.matrices[slot.name].codes.nbytes for slot in model.slots("tower")) // server.deployment.tp
    embedding = model.matrices[architecture.embedding]
    ends = [prod(embedding.shape) * bytes_of_a_weight(embedding, server) / server.attention_ranks]
    for case in cases:
        if case.traits.kind == "lm_head":
            ends.append(held(case))
        elif case.traits.kind not in ("embedding", "tower"):
            layers += round(held(case))
    total = layers / server.stages + (sum(ends) if server.stages == 1 else max(ends))
    return max(0, round(total) - server.offloaded_bytes)


def expert_bytes(case: Case, weights: int, size: float, ranks: int) -> float:
    """Return the bytes of a class of experts that are dealt out among ranks, each with this many weights of a size."""
    modules, architecture = case.module_class.modules, case.model.architecture
    experts = sum(ceil_div(architecture.expert_group(name).count, ranks) for name in modules)
    biases = sum(matrix.shape[0] for matrix in case.matrices if matrix.bias) * case.server.value_bytes
    return experts * (size * weights + biases)
