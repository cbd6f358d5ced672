"""Turn trials on a GPU into rows of the table."""

import json
from collections import defaultdict
from dataclasses import replace

from ckptfix.engines.deployment import known_releases
from ckptfix.engines.evidence import AUTO, FOLDER
from ckptfix.engines.prediction import Prediction
from ckptfix.engines.registry import ENGINES, engine_for
from ckptfix.operations.loading import load
from ckptfix.storage.locating import locate
from tests.evidence.asking import backend_of
from tests.evidence.rows import read_cells, write_cells


def cells_shown(checkpoint, deployment, trial):
    """Return the engine, and the cells whose outcome this report of `ckptfix trial` bears out."""
    engine, model = engine_for(deployment), load(locate(checkpoint), headers_only=True).model
    prediction = Prediction(engine, engine.profile_of(model), model, replace(deployment, moe_backend=None))
    outcomes = {layout: outcome for case in prediction.cases for layout, outcome in case.outcomes.items() if outcome}
    refused = [layout for layout, outcome in outcomes.items() if not outcome.loads]
    kernels = {backend_of(module["kernel"]) for module in trial.get("modules", ()) if module["kind"] == "moe"}
    has_own_linears = deployment.engine_env or prediction.settings.has("--linear-backend")
    shown = {}
    if trial["ok"] and not refused and len(kernels) <= 1:
        for layout, outcome in outcomes.items():
            if ": experts " in layout:
                shown[layout] = kernels.pop() if kernels else None
            elif not (has_own_linears and ": linear " in layout):
                shown[layout] = outcome.kernel or AUTO
    elif len(refused) == 1 and any(item["code"] == "engine-refused" for item in trial["findings"]):
        shown[refused[0]] = AUTO
    family, place = model.architecture.family.name, (prediction.cases[0].generation, engine.parallel_mode(deployment))
    return engine.name, [(deployment.release, family, layout, *place, name) for layout, name in shown.items() if name]


def add_trials(results):
    """Add the cells and the known faults that the GPU suite left in this folder. Return how many were new."""
    runs = [json.loads(file.read_text()) for file in results.glob("*.cells.json")]
    added = 0
    for engine in ENGINES:
        cells = read_cells(f"{engine}-trials", known_releases(engine))
        for release, *key in (cell for name, own in runs if name == engine for cell in own):
            added += tuple(key) not in cells[release]
            cells[release][tuple(key)] = {}
        write_cells(f"{engine}-trials", cells, known_releases(engine))
    return added + _add_faults(results)


def _add_faults(results):
    file = FOLDER / "faults.json"
    shown = {(rule, release) for rule, releases in json.loads(file.read_text()).items() for release in releases}
    new = {tuple(json.loads(own.read_text())) for own in results.glob("*.fault.json")} - shown
    releases = defaultdict(list)
    for rule, release in sorted(shown | new):
        releases[rule].append(release)
    file.write_text("{\n" + ",\n".join(f' "{rule}": {own}' for rule, own in releases.items()) + "\n}\n")
    return len(new)
