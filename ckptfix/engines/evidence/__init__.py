"""What each release of an engine did with each layout: in its own code on a CPU, and in trials on a GPU.

`make evidence` writes the files beside this one. A row there stands for every combination of its lists.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

FOLDER = Path(__file__).parent
AUTO = "auto"
ON_ONE_GPU = "single"


@cache
def read(name: str) -> Any:
    """Return one of the files."""
    return json.loads((FOLDER / f"{name}.json").read_bytes())


VERSIONS: dict[str, list[str]] = read("versions")
"""For each engine, the releases that were asked, the oldest first."""


class Cell(NamedTuple):
    """All that the evidence tells apart in a deployment."""

    release: int
    generation: int
    parallel: str
    backend: str


@dataclass(frozen=True)
class LoadOutcome:
    """What the engine did with one layout."""

    kernel: str | None = None
    """For experts, the name of the backend. For a linear layer, the kernel's class if it is Humming's."""
    stops: str = ""
    """The error that it raised."""
    skips: tuple[str, ...] = ()
    """The keys that reached no parameter, with `*` for each index."""
    leaves: tuple[str, ...] = ()
    """The parameters that no key filled."""
    lacks_backend: bool = False
    """Whether it refused the backend that was asked for."""

    @property
    def loads(self) -> bool:
        return not (self.stops or self.skips or self.leaves or self.lacks_backend)


@dataclass(frozen=True)
class Table:
    """The rows of one engine and one family."""

    engine: str
    family: str

    def _row(self, file: str, layout: str, cell: Cell) -> dict[str, Any] | None:
        for (first, last), generations, parallel, backends, row in read(file).get(self.family, {}).get(layout, ()):
            is_here = first <= cell.release <= last and cell.generation in generations
            if is_here and cell.parallel in parallel.split() and cell.backend in backends.split():
                return dict(row)
        return None

    def outcome(self, layout: str, cell: Cell) -> LoadOutcome | None:
        """Return None where the engine was never given this layout. A backend has a row only where it works."""
        if (row := self._row(self.engine, layout, cell)) is not None:
            return LoadOutcome(
                row.get("kernel"), row.get("stops", ""), (*row.get("skips", ()),), (*row.get("leaves", ()),)
            )
        if cell.backend == AUTO or (by_default := self.outcome(layout, cell._replace(backend=AUTO))) is None:
            return None
        return LoadOutcome(lacks_backend=True) if by_default.loads else by_default

    def was_tried(self, layout: str, cell: Cell) -> bool:
        """Whether a run on such a GPU bore the outcome out. For experts, it had the same kernel."""
        outcome = self.outcome(layout, cell)
        backend = (outcome and outcome.kernel) or AUTO
        return self._row(f"{self.engine}-trials", layout, cell._replace(backend=backend)) is not None

    def next_to_load(self, layout: str, cell: Cell, releases: Iterable[int]) -> int | None:
        """Return the first later release that loads the layout."""
        later = {release: cell._replace(release=release) for release in releases if release > cell.release}
        outcomes = ((release, self.outcome(layout, own)) for release, own in later.items())
        return next((release for release, outcome in outcomes if outcome and outcome.loads), None)
