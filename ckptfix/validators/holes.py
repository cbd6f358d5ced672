"""Find runs of zero bytes in the weights, as a download or a copy leaves them when it skips a part of a file.

Trained weights have zeros too, but in whole rows and columns: dead units, padding, and tokens that are never used.
A hole pays no heed to those lines, or else takes more rows in a row than chance would.
"""

import re
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from ckptfix.context import Team
from ckptfix.findings import Finding, finding
from ckptfix.formats.floats import DENSE_WEIGHTS
from ckptfix.mappers.reading import Reading
from ckptfix.models.model import Model
from ckptfix.storage.arrays import Array, Stored
from ckptfix.storage.checkpoint import MANIFEST
from ckptfix.validators.tokenizer import read_tokenizer
from ckptfix.validators.values import stored_codes

_SECTOR, _PAGE, _CHUNK = 512, 4096, 1 << 19
_SAMPLE_BYTES = 16
_BYTES_AT_ONCE = 1 << 24
_FEWEST_LOST = 32
_FEWEST_ROWS, _FEWEST_ROWS_OF_UNKNOWN_TOKENS, _CHANCE = 4, 16, 1e-6
_ARRAYS_IN_A_TASK = 256
# Their padding does not lie in rows and columns.
_TILED = ("marlin", "cutlass")
# Single bytes that UTF-8 never has, and names such as <unused12> and [control_7].
_NEVER_TRAINED = re.compile(r".|<.+>|\[.+\]", re.DOTALL)


@dataclass(frozen=True)
class _Scanned:
    """A stored tensor, or one expert's part of it."""

    array: Stored
    shortest: int
    """The bytes in the shortest run that counts."""
    stride: int
    """The bytes between two samples. A shorter hole may fall between them."""
    has_token_rows: bool = False


@dataclass(frozen=True)
class _Zeros:
    target: _Scanned
    ragged: list[range]
    """The rows of each run that starts or ends within a row of live weights."""
    is_zero_row: np.ndarray
    ends_in_zeros: bool
    """Whether its last row or column is zero, as padding leaves it."""


def _runs(marks: np.ndarray, shortest: int = 1) -> list[range]:
    edges = np.flatnonzero(np.diff(marks, prepend=False, append=False)).reshape(-1, 2)
    return [range(start, stop) for start, stop in edges[edges[:, 1] - edges[:, 0] >= shortest].tolist()]


def _has_zero_sample(target: _Scanned) -> bool:
    """Nearly every tensor is cleared by a few bytes from here and there."""
    data = target.array.read().reshape(-1).view(np.uint8)
    samples = np.lib.stride_tricks.sliding_window_view(data, _SAMPLE_BYTES)[:: target.stride]
    return not samples.any(axis=1).all()


def _is_ragged(is_zero: np.ndarray, run: range, is_live_column: np.ndarray) -> bool:
    """Whether the run cuts into a row whose other weights are alive."""
    width = is_zero.shape[1]
    for row in {run.start // width, (run.stop - 1) // width}:
        is_lost = np.zeros(width, bool)
        is_lost[max(run.start - row * width, 0) : run.stop - row * width] = True
        others = is_zero[row, is_live_column & ~is_lost]
        if others.size and others.mean() < 0.5 and (is_lost & is_live_column).sum() >= min(_FEWEST_LOST, width // 4):
            return True
    return False


def _zeros_in(target: _Scanned) -> _Zeros | None:
    if not _has_zero_sample(target):
        return None
    values = target.array.read()
    words = values.view(f"u{values.itemsize}").reshape(-1, values.shape[-1])
    rows, width = words.shape
    is_zero_row = np.asarray(~words.any(axis=1))
    is_live_column = np.asarray(words.any(axis=0))
    if rows == 1:  # A vector has no other row to go by. Its padding is at its end.
        is_live_column = np.maximum.accumulate(is_live_column[::-1])[::-1]
    ragged = []
    step = max(1, _BYTES_AT_ONCE // words[0].nbytes)
    for first in range(0, rows, step):
        is_zero = words[first : first + step] == 0
        for run in _runs(is_zero.reshape(-1), target.shortest // values.itemsize):
            if _is_ragged(is_zero, run, is_live_column):
                ragged.append(range(first + run.start // width, first + (run.stop - 1) // width + 1))
    is_a_pattern = len(ragged) > max(8, rows // 8) and not target.has_token_rows  # As in a block-diagonal matrix.
    return _Zeros(target, [] if is_a_pattern else ragged, is_zero_row, bool(is_zero_row[-1] or not is_live_column[-1]))


def _unlikely_runs(is_lost: np.ndarray, fewest: int) -> list[range]:
    """Return the runs that are too long for chance, given how many of the other rows are zero."""
    runs = _runs(is_lost)
    count = sum(map(len, runs))

    def chance(run: range) -> float:
        share = (count - len(run)) / max(is_lost.size - len(run), 1)
        return float(is_lost.size * share ** len(run))

    return [run for run in runs if len(run) >= fewest and chance(run) < _CHANCE]


def _lost_units(zeros: _Zeros, is_model_padded: bool) -> list[range]:
    """Whole rows at the end are padding, as are those at the end of the first half of a fused matrix."""
    rows, array = zeros.is_zero_row.size, zeros.target.array
    fewest = max(_FEWEST_ROWS, zeros.target.shortest * rows // array.nbytes)
    runs = _unlikely_runs(zeros.is_zero_row, fewest)
    is_padded = is_model_padded and bool(zeros.is_zero_row[-1])
    return [run for run in runs if not (is_padded and rows % run.stop == 0)]


def _lost_tokens(zeros: _Zeros, others: list[_Zeros], ordinary: Callable[[], list[int] | None]) -> Iterator[Finding]:
    """A producer that leaves a token out does so in both tables, where no hole reaches."""
    is_lost = zeros.is_zero_row.copy()
    for other in others:
        if other.is_zero_row.shape == is_lost.shape:
            is_lost &= ~other.is_zero_row
    if not _runs(is_lost, _FEWEST_ROWS):
        return
    tokens = ordinary()
    if tokens is None:
        if runs := [run for run in _unlikely_runs(is_lost, _FEWEST_ROWS_OF_UNKNOWN_TOKENS) if run.stop < is_lost.size]:
            yield _hole(zeros.target, runs, " With no tokenizer, nothing says whether their tokens are used.")
        return
    is_used = np.isin(np.arange(is_lost.size), tokens)
    if runs := [run for run in _unlikely_runs(is_lost, _FEWEST_ROWS) if is_used[run].sum() >= _FEWEST_ROWS]:
        yield _hole(zeros.target, runs)


def _hole(target: _Scanned, runs: list[range], doubt: str = "") -> Finding:
    spans = ", ".join(f"{run.start} to {run.stop - 1}" for run in runs[:3]) + (" and more" if len(runs) > 3 else "")
    detail = f"Rows {spans} hold a run of zero bytes, as a broken download or copy leaves them.{doubt}"
    return finding("zero-run", target.array.origin, detail, severity="warning" if doubt else None)


def _ordinary_tokens(reading: Reading) -> list[int] | None:
    source = reading.checkpoint.source
    tokenizer = read_tokenizer(source) if source else None
    if tokenizer is None:
        return None
    vocabulary = tokenizer.get_vocab(with_added_tokens=False)
    return [number for token, number in vocabulary.items() if not _NEVER_TRAINED.fullmatch(token)]


def _stride(array: Array, samples: int, least: int, most: int) -> int:
    return min(max(array.nbytes // samples, least), most)


def _targets(model: Model, known_sound: Container[str], has_hashes: bool) -> Iterator[_Scanned]:
    """The experts are most of a model's bytes, so they are sampled thinly."""

    def stored(array: Array | None) -> list[Stored]:
        sources = array.sources() if array else []
        return [source for source in sources if isinstance(source, Stored) and source.nbytes >= _SECTOR]

    # An output's padding would send every matrix to the slow look, and its hashes stand guard already.
    is_padded = has_hashes and bool(model.record.get("original"))
    for name, array in model.tensors.items():
        if array.dtype in DENSE_WEIGHTS and name not in known_sound and not is_padded:
            yield from (_Scanned(source, _SECTOR, _SECTOR // 2) for source in stored(array))
    for slot in model.slots():
        matrix = model.matrices[slot.name]
        has_token_rows = slot.kind in ("embedding", "lm_head")
        if slot.name in known_sound or (is_padded and not has_token_rows):
            continue
        if matrix.is_dense:
            most = _PAGE // 2 if slot.expert is None else _CHUNK
            for source in stored(matrix.codes):
                yield _Scanned(source, _SECTOR, _stride(source, 1024, _SECTOR // 2, most), has_token_rows)
        elif not has_hashes and model.dialect not in _TILED:
            for source in (*stored(stored_codes(matrix.codes)), *stored(matrix.scales)):
                if source.nbytes > _PAGE:
                    yield _Scanned(source, _PAGE, _stride(source, 4, _PAGE // 2, _CHUNK), has_token_rows)
        if slot.expert is None:
            yield from (_Scanned(source, _SECTOR, _SECTOR // 2) for source in stored(matrix.bias))


def check_holes(reading: Reading, team: Team, known_sound: Container[str] = ()) -> Iterator[Finding]:
    """Report runs of zeros that no training left. Tensors in `known_sound` have matched a reference."""
    source = reading.checkpoint.source
    scanned = _targets(reading.model, known_sound, has_hashes=source is not None and MANIFEST in source.sizes)
    # Gate and up usually lie in the same bytes.
    distinct = {(target.array.shard, target.array.offset): target for target in scanned}
    targets = list(distinct.values())
    tasks = [targets[start : start + _ARRAYS_IN_A_TASK] for start in range(0, len(targets), _ARRAYS_IN_A_TASK)]
    shares = team.map(lambda task: list(filter(None, map(_zeros_in, task))), tasks)
    found = [zeros for share in shares for zeros in share if not zeros.is_zero_row.all()]  # That is `matrix-blank`.
    ordinary = cache(partial(_ordinary_tokens, reading))
    # Padding comes in pairs: one matrix's rows are another's columns, and the layers are alike.
    is_model_padded = sum(zeros.ends_in_zeros and not zeros.target.has_token_rows for zeros in found) > 1
    for zeros in found:
        if zeros.ragged:
            yield _hole(zeros.target, zeros.ragged)
        elif zeros.target.has_token_rows:
            others = [other for other in found if other.target.has_token_rows and other is not zeros]
            yield from _lost_tokens(zeros, others, ordinary)
        elif runs := _lost_units(zeros, is_model_padded):
            yield _hole(zeros.target, runs)
