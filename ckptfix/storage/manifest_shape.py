"""The type of every value in ckptfix.json, checked once so that its readers need not."""

from typing import Any

# A shape is a type, a set of values, a tuple of shapes to choose from, a list of one shape, or an object of shapes.
# None admits null. A key that ends in "?" came after the first release and may be absent, and "*" is every key.
_FIGURE = (float, int, None)
_FIDELITY = {"exact", "rounding", "lossy"}
_COMMAND = {"verb": str, "options": [str], "without": [str], "needs_reference": bool, "needs_original": bool}
_FINDING = {
    "code": str,
    "severity": {"error", "warning", "info"},
    "where": [str],
    "message": str,
    "fix": str,
    "evidence": ({"measured", "source", "reported"}, None),
    "rule?": (str, None),
    "remedy?": {"prose": str, "command": _COMMAND, "choices": [str]},
}
_DEPLOYMENT = {
    **{"vllm": (str, None), "gpu": str, "tp": int, "dp": int, "ep": bool, "moe_backend": (str, None)},
    **{"no_plugin": bool, "gpu_memory?": (int, None), "cards?": str, "sglang?": (str, None)},
}
_OPTIONS = {
    **{"to": str, "weight_only": bool, "allow_lossy": bool, "max_shard_size": int},
    **dict.fromkeys(("gate_up", "source_gate_up", "reference"), (str, None)),
    **dict.fromkeys(("pad_hidden", "pad_intermediate"), (int, None)),
    **{"undo?": ([str], None), "ignore?": ([str], None), "min_cosine?": _FIGURE, "link?": (bool, None)},
}
_MATRIX = {
    **{"name": str, "layer": str, "expert": (int, None), "ok": bool, "worst_rows": [[_FIGURE]]},
    **dict.fromkeys(("cosine", "norm_ratio", "relative_error", "limit"), _FIGURE),
}
_SUMMARY = {
    **{"matrices": int, "other_tensors": int, "min_cosine": _FIGURE, "max_relative_error": _FIGURE, "worst": str},
    "layers": [{"layer": str, "matrices": int, "failed": int, "worst": _MATRIX}],
}
_COMPARISON = {
    "reference": {"name": str, "stamp": str},
    "min_cosine": _FIGURE,
    "findings": [_FINDING],
    "not_checked": [str],
    "summary": (_SUMMARY, None),
}
_RESULT = {
    "target": str,
    "fidelity": _FIDELITY,
    "added_error": _FIGURE,
    "changed": bool,
    "findings": [_FINDING],
    "layout": dict,
    "guessed": [str],
    "deployment": _DEPLOYMENT,
    "worked_around?": {"*": [str]},
    "settings?": dict,
    "guessed_repairs?": [_FINDING],
    "comparison?": (_COMPARISON, None),
}
_WHOLE = {
    "ckptfix_version": str,
    "recipe_revision": int,
    "source": {"name": str, "stamp": str, "reference_stamp?": str},
    "options": _OPTIONS,
    "deployment": _DEPLOYMENT,
    "original_sizes": {"*": int},
    "steps": [{"name": str, "description": str, "fidelity": _FIDELITY}],
    "result": _RESULT,
    "files": {"*": {"size": int, "xxh3_128": str}},
}


def _misfit_in_object(value: dict[str, Any], shape: dict[str, Any], place: str) -> str | None:
    for spelled, inner in (dict.fromkeys(value, shape["*"]) if "*" in shape else shape).items():
        key = spelled if spelled in value else spelled.removesuffix("?")
        if key in value:
            if misfit := _misfit(value[key], inner, f"{place}.{key}"):
                return misfit
        elif key == spelled:
            return f"{place}.{key}"
    return None


def _misfit(value: Any, shape: Any, place: str) -> str | None:
    if isinstance(shape, tuple):
        misfits = [_misfit(value, choice, place) for choice in shape]
        return misfits[0] if all(misfits) else None
    if isinstance(shape, list) and isinstance(value, list):
        return next(filter(None, (_misfit(item, shape[0], place) for item in value)), None)
    if isinstance(shape, dict) and isinstance(value, dict):
        return _misfit_in_object(value, shape, place)
    if isinstance(shape, set):
        return None if isinstance(value, str) and value in shape else place
    return None if type(value) is (shape or type(None)) else place


def first_misfit(document: dict[str, Any]) -> str | None:
    """Name the first value that is absent or of the wrong type. Keys that a later release adds are let be."""
    misfit = _misfit(document, _WHOLE, "")
    return misfit and misfit.removeprefix(".")
