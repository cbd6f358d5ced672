"""Bring tensors that hold the right values in a wrong shape to the config's, before a dialect reads them."""

import numpy as np

from ckptfix.findings import finding
from ckptfix.formats.floats import DENSE_WEIGHTS
from ckptfix.mappers.names import CODES, SIDE_PARTS
from ckptfix.mappers.reader import Reader
from ckptfix.models.architecture import ExpertGroup
from ckptfix.storage.arrays import Array, floats, stack

_SAMPLED_EXPERTS = 4
# In standard errors of a correlation.
_CLEARLY_MORE = 4


def cut_rows_past_vocabulary(reader: Reader) -> None:
    """Training pads the embedding and the head to a round size. No token has those rows."""
    architecture = reader.architecture
    if not architecture.embedding:  # Its shapes come from the headers.
        return
    vocabulary = architecture.vocabulary
    for slot in architecture.matrices.values():
        if slot.kind not in ("embedding", "lm_head") or slot.shape[0] != vocabulary:
            continue
        names = [name for part in (*CODES, *SIDE_PARTS, "bias") if (name := f"{slot.name}.{part}") in reader]
        codes = reader.unclaimed[names[0]] if names else None
        if codes is None or names[0].endswith("qweight") or len(codes.shape) != 2 or codes.shape[0] <= vocabulary:
            continue
        detail = f"The tensor has {codes.shape[0]:,} rows, and vocab_size is {vocabulary:,}."
        reader.findings.append(finding("rows-past-vocabulary", (codes.origin, "vocab_size"), detail))
        for name in names:
            if reader.unclaimed[name].shape[:1] == codes.shape[:1]:
                reader.unclaimed[name] = reader.unclaimed[name][:vocabulary]


def _agreement(units: np.ndarray, lines: np.ndarray) -> float:
    """How the sizes of some units and of some lines rise and fall together, in standard errors."""
    with np.errstate(all="ignore"):
        logs = [np.log(sizes + 1e-20) for sizes in (units, lines)]
        centred = [(values - values.mean(-1, keepdims=True)).ravel() for values in logs]
        return float(np.nan_to_num(np.corrcoef(*centred)[0, 1]) * np.sqrt(units.size))


def _down_is_upright(gate_up: Array, down: Array) -> bool:
    """In trained weights, a unit that is large in gate and up is large in down. `gate_up` is [E, 2 x units, hidden]."""
    count = min(_SAMPLED_EXPERTS, down.shape[0])
    first, second = (np.square(floats(array[:count])) for array in (gate_up, down))
    units = first.sum(2).reshape(count, -1, 2).sum(2)
    return _agreement(units, second.sum(2)) > _agreement(units, second.sum(1)) + _CLEARLY_MORE


def _transposed_projections(reader: Reader, group: ExpertGroup) -> list[str]:
    inner, hidden = reader.architecture.matrices[group.matrix(0, "up_proj")].shape
    first, second = f"{group.name}.gate_up_proj", f"{group.name}.down_proj"
    gate_up, down = reader.unclaimed.get(first), reader.unclaimed.get(second)
    if not (gate_up and down and len(gate_up.shape) == len(down.shape) == 3):
        return []
    codes_per_word = 2 if gate_up.dtype == "U8" else 1
    turned = (2 * inner, hidden // codes_per_word)
    if gate_up.shape[1:] != turned or turned[0] == turned[1]:
        return []
    if down.shape[1:] != (hidden, inner // codes_per_word):
        return [first]
    # A square down has no shape to tell by. What turned one stack turned both, unless the weights show otherwise.
    can_tell = inner == hidden and reader.has_data and {gate_up.dtype, down.dtype} <= {*DENSE_WEIGHTS}
    return [first] if can_tell and _down_is_upright(gate_up, down) else [first, second]


def turn_transposed_stacks(reader: Reader) -> None:
    """Stacks that should be [E, in, out] are sometimes saved as linear layers are, [E, out, in]."""
    for group in reader.architecture.expert_groups:
        for projection in _transposed_projections(reader, group):
            reader.findings.append(finding("experts-transposed", reader.unclaimed[projection].origin))
            for name in (projection, f"{projection}_weight_scale"):
                if (array := reader.unclaimed.get(name)) and len(array.shape) == 3:
                    reader.unclaimed[name] = stack([array[expert].T for expert in range(array.shape[0])])
