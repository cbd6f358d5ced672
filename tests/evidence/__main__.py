"""Keep the table of evidence. The Makefile's targets `evidence` and `evidence-from-trials` run this.

python -m tests.evidence ask ENGINE SAMPLES     asks the release on PYTHONPATH, and prints what changed
python -m tests.evidence trials RESULTS         adds what the GPU suite has shown
"""

import json
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path

from packaging.version import Version

from ckptfix.engines.deployment import Deployment, known_releases
from ckptfix.engines.evidence import FOLDER, VERSIONS
from ckptfix.engines.gpus import GENERATIONS
from tests.evidence import parsers
from tests.evidence.rows import changes, read_cells, write_cells
from tests.evidence.survey import survey
from tests.evidence.trials import add_trials
from tests.support import ROOT


def _release(engine, version):
    return Deployment().on_engine(engine, version).release


def _update_flags(engine):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        flags = sorted(child.submit(parsers.answer, engine).result()["flags"], key=lambda flag: flag["names"])
    file = FOLDER / f"{engine}-flags.json"
    old, new = ({name for flag in own for name in flag["names"]} for own in (json.loads(file.read_text()), flags))
    for title, names in (("New flags", new - old), ("Flags that are gone", old - new)):
        if names := sorted(name for name in names if not name.startswith("--no-")):
            print(f"{title}: {' '.join(names)}")
    file.write_text("[\n" + ",\n".join(map(json.dumps, flags)) + "\n]\n")


def ask(engine, samples):
    version = metadata.version(engine)
    release = _release(engine, version)
    cells = read_cells(engine, known_releases(engine))
    before = max((known for known in cells if known <= release), default=min(cells))
    answers = survey(engine, Path(samples).resolve(), GENERATIONS)
    print("\n".join(changes(cells[before], answers, before)) or "No layout's outcome has changed.")

    cells[release] = answers
    write_cells(engine, cells, sorted(cells))
    versions = sorted([*(own for own in VERSIONS[engine] if _release(engine, own) != release), version], key=Version)
    (FOLDER / "versions.json").write_text(json.dumps(VERSIONS | {engine: versions}, indent=1) + "\n")
    if version == versions[-1]:
        _update_flags(engine)
    if engine == "vllm":
        dockerfile = ROOT / "Dockerfile"
        dockerfile.write_text(re.sub("(?<=ARG VLLM_VERSION=).*", versions[-1], dockerfile.read_text()))


def trials(results):
    print(f"{add_trials(Path(results))} outcomes are newly measured.")


if __name__ == "__main__":
    {"ask": ask, "trials": trials}[sys.argv[1]](*sys.argv[2:])
