"""The table's files: cells gathered into rows and spread out again, and the changes from one release to the next."""

import json
from collections import defaultdict
from itertools import groupby, product

from ckptfix.engines.deployment import spell_release
from ckptfix.engines.evidence import FOLDER


def read_cells(name, releases):
    """Return {release: {(family, layout, sm, mode, backend): outcome}}."""
    cells = defaultdict(dict)
    for family, layouts in json.loads((FOLDER / f"{name}.json").read_text()).items():
        for layout, rows in layouts.items():
            for (first, last), generations, modes, backends, outcome in rows:
                spanned = [release for release in releases if first <= release <= last]
                for release, *place in product(spanned, generations, modes.split(), backends.split()):
                    cells[release][(family, layout, *place)] = outcome
    return cells


def _gathered(rows, column):
    """Merge the rows that differ only in this column."""
    merged = defaultdict(list)
    for row in sorted(rows):
        merged[(*row[:column], *row[column + 1 :])].append(row[column])
    return [(*rest[:column], tuple(values), *rest[column:]) for rest, values in merged.items()]


def _runs(chosen, releases):
    runs = (list(run) for is_chosen, run in groupby(releases, chosen.__contains__) if is_chosen)
    return [[run[0], run[-1]] for run in runs]


def _rows(cells, releases):
    rows = cells
    for column in (2, 1, 0, 3):
        rows = _gathered(rows, column)
    return sorted(
        json.dumps([run, generations, " ".join(modes), " ".join(backends), json.loads(outcome)], separators=(",", ":"))
        for own, generations, modes, backends, outcome in rows
        for run in _runs(own, releases)
    )


def write_cells(name, cells, releases):
    """One row to a line, so that a release's changes show in a diff."""
    families = defaultdict(lambda: defaultdict(list))
    for release, own in cells.items():
        for (family, layout, *place), outcome in own.items():
            families[family][layout].append((release, *place, json.dumps(outcome)))

    def layout_text(layout, own):
        return f" {json.dumps(layout)}: [\n  " + ",\n  ".join(_rows(own, releases)) + "]"

    def family_text(family, layouts):
        return f'"{family}": {{\n' + ",\n".join(layout_text(*item) for item in sorted(layouts.items())) + "\n}"

    text = ",\n".join(family_text(*item) for item in sorted(families.items()))
    (FOLDER / f"{name}.json").write_text(f"{{{text}}}\n")


def _describe(outcome):
    if outcome is None:
        return "not on offer"
    if outcome.get("stops"):
        return f"stops ({outcome['stops']})"
    if outcome.get("skips") or outcome.get("leaves"):
        return "skips keys or leaves parameters unfilled"
    return outcome.get("kernel", "loads")


def changes(old, new, old_release):
    """Yield a line for each way in which a layout's outcome differs, with the places where it does."""
    places = defaultdict(list)
    for key in sorted(old.keys() | new.keys()):
        family, layout, *place = key
        if old.get(key) != new.get(key):
            places[family, layout, _describe(old.get(key)), _describe(new.get(key))].append(place)
    for (family, layout, before, after), own in places.items():
        generations, modes, backends = (", ".join(map(str, dict.fromkeys(column))) for column in zip(*own, strict=True))
        yield f"{family}, {layout}"
        yield f"    {after}; in {spell_release(old_release)}: {before}"
        yield f"    sm {generations}; {modes}; {backends}"
