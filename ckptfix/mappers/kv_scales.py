"""The scales of the KV cache: ModelOpt stores them on `k_proj` and `v_proj`, compressed-tensors on the attention."""

import math

from ckptfix.mappers.label import Declaration
from ckptfix.mappers.reader import Reader, unsupported
from ckptfix.storage.arrays import Array


def on_attention(name: str) -> str:
    """Return compressed-tensors' name for the scale that ModelOpt, and the model view, call `name`."""
    attention, _, scale = name.rsplit(".", 2)
    return f"{attention}.{scale}"


def is_kv_scale(name: str) -> bool:
    """Whether a tensor is a scale of the KV cache, by its name."""
    return name.endswith((".k_scale", ".v_scale", ".kv_scale"))


def _take_scale(reader: Reader, name: str) -> Array:
    array = reader.peek(name)
    if math.prod(array.shape) > 1 and array.shape[1:] == (1, 1):
        raise unsupported(array.origin, "The KV cache has a scale for each head; only one for each layer is read.")
    reader.pass_over(name.removesuffix("scale") + "zero_point")  # An FP8 cache is symmetric.
    return reader.take(name, array.shape if math.prod(array.shape) == 1 else ()).reshaped(())


def read_kv_scales(reader: Reader) -> dict[str, Array]:
    """Return the scales that are present, under ModelOpt's names."""
    scales = {}
    for attention in reader.architecture.attentions:
        for name in (f"{attention}.k_proj.k_scale", f"{attention}.v_proj.v_scale"):
            if name in reader or on_attention(name) in reader:
                scales[name] = _take_scale(reader, name if name in reader else on_attention(name))
    if reader.architecture.family.is_inferred:  # Its attention may have fused or latent projections.
        scales |= {name: _take_scale(reader, name) for name in list(reader.unclaimed) if is_kv_scale(name)}
    return scales


def declared_kv_cache(declarations: list[Declaration], has_scales: bool) -> str | None:
    """Return the KV cache format on which the configs agree. Failing that, the tensors decide."""
    declared = {declaration.kv_cache for declaration in declarations}
    agreed = declared.pop() if len(declared) == 1 else None
    return agreed or ("fp8" if has_scales else None)
