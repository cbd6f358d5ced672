"""Write a repaired model in the layout that it was read from, keeping the source's tensors where they still hold."""

from ckptfix.mappers.dialects import dense
from ckptfix.mappers.reading import Reading
from ckptfix.mappers.side_scales import is_kv_scale, on_attention
from ckptfix.mappers.stacks import CannotRewrite
from ckptfix.models.model import Matrix, Model
from ckptfix.storage.arrays import Array


def _parts_by_matrix(source: Reading) -> dict[str, dict[str, Array]]:
    parts: dict[str, dict[str, Array]] = {}
    for name, array in source.tensors.items():
        module, _, part = name.rpartition(".")
        if module in source.model.matrices and name not in source.model.tensors and not is_kv_scale(name):
            parts.setdefault(module, {})[part] = array
    return parts


def _stored_places(source: Reading, has_own_order: bool) -> dict[int, str]:
    """For each matrix that was read, by its identity: the module whose tensors hold it."""
    model = source.model
    places = {id(matrix): name for name, matrix in source.model.matrices.items()}
    for group in model.architecture.expert_groups:
        if has_own_order or "gate_proj" not in group.roles:
            continue
        is_dense = all(matrix.is_dense for matrix in model.select(group.matrices()))
        if model.architecture.family.stacks_experts or (source.gate_up == "interleaved" and not is_dense):
            raise CannotRewrite("it cannot put the rows of gate and up in another order")
        if source.gate_up == "up-first":
            for gate, up in zip(group.matrices("gate_proj"), group.matrices("up_proj"), strict=True):
                places |= {id(model.matrices[gate]): up, id(model.matrices[up]): gate}
    return places


def _has_same_weights(new: Matrix, old: Matrix) -> bool:
    return all(getattr(new, part) is getattr(old, part) for part in ("codes", "scales", "zeros", "global_scale"))


def rewritten_tensors(source: Reading, model: Model, has_own_order: bool) -> dict[str, Array]:
    """Return the tensors of `model`, a repair of the source's. `has_own_order` is false after --source-gate-up."""
    tensors = dict(source.tensors)
    parts = _parts_by_matrix(source)
    places = _stored_places(source, has_own_order)
    for name, matrix in model.matrices.items():
        place = places.get(id(matrix))
        write_matrix = dense.write_matrix if matrix.is_dense else source.dialect.write_matrix
        if place == name:
            continue
        if name not in parts:
            raise CannotRewrite("it does not write stacked experts anew")
        for part in parts[name]:
            del tensors[f"{name}.{part}"]
        if place:
            tensors |= {f"{name}.{part}": array for part, array in parts[place].items()}
        elif written := write_matrix(name, matrix):
            tensors |= written
            old = source.model.matrices[name]
            if places[id(old)] == name and _has_same_weights(matrix, old):  # A reciprocal may not come back exactly.
                tensors |= {f"{name}.{part}": array for part, array in parts[name].items() if part.startswith("weight")}
        else:
            raise CannotRewrite(f"ckptfix does not write {matrix.format.name} in the {source.dialect.name} layout")
    if source.model.kv_scales and not model.kv_scales:
        return {name: part for name, part in tensors.items() if not is_kv_scale(name.replace("_zero_point", "_scale"))}
    for name, scale in model.kv_scales.items():
        if scale is not source.model.kv_scales.get(name):
            tensors.pop(on_attention(name), None)
            tensors.pop(name, None)
            tensors |= source.dialect.write_kv_scale(name, scale)
    return tensors
