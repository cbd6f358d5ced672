"""Ask the engine on PYTHONPATH about each sample, GPU, parallel mode and backend. Blame each failure on a layout."""

import multiprocessing
import os
from functools import cache, partial

from ckptfix.engines.deployment import Deployment
from ckptfix.engines.evidence import AUTO, ON_ONE_GPU
from ckptfix.engines.layouts import layouts_of
from ckptfix.engines.modules import module_classes
from ckptfix.engines.registry import ENGINES
from ckptfix.engines.rules import Case
from ckptfix.operations.loading import load
from ckptfix.storage.locating import locate
from tests.evidence.asking import pretended

MODES = {
    ON_ONE_GPU: {},
    "tp": {"tp": 2},
    "tp+ep": {"tp": 2, "ep": True},
    "dp": {"dp": 2},
    "dp+ep": {"dp": 2, "ep": True},
}
# A failure is blamed on the first of these that the sample has, and no sample that loads.
_SUSPECTS = (
    ": experts,",
    ": experts ",
    ": KV",
    ": embedding,",
    ": lm_head,",
    ": embedding",
    ": lm_head",
    ": linear,",
    ": linear",
    "",
)


def modes_of(engine):
    """Those that the engine tells apart."""
    named = {name: Deployment(**sizes).on_engine(engine) for name, sizes in MODES.items()}
    return [name for name, deployment in named.items() if ENGINES[engine].parallel_mode(deployment) == name]


@cache
def layouts_in(sample):
    """The family, and the sample's layouts, the likeliest to be at fault first.

    An answer has the kernel of the first layer's experts, so the format of any others is left to other samples.
    """
    model = load(locate(sample), headers_only=True).model
    engine = ENGINES["vllm"]
    settings = engine.settings(model, Deployment(), engine.profile_of(model))
    found = [name for modules in module_classes(model) for name in layouts_of(Case(settings, modules))]
    names = {name for name in found if name == found[0] or not _is_experts_format(name)}
    ranked = sorted(names, key=lambda name: ([part in name for part in _SUSPECTS].index(True), name))
    return model.architecture.family.name, ranked


def simplest_first(folder):
    def simplicity(sample):
        _, layouts = layouts_in(sample)
        return ": experts" in layouts[0], "dense" not in layouts[0], len(layouts), sample.name

    return sorted((path.parent for path in folder.glob("*/config.json")), key=simplicity)


def _is_experts_format(layout):
    return ": experts " in layout


def loads(answer):
    return not any(map(answer.get, ("stops", "skips", "leaves")))


def _answers(engine, sm, sample, tries_backends):
    """By parallel mode and backend. What fails on one GPU is taken to fail on several."""
    ask = cache(partial(pretended(engine, sm).ask, sample))
    alone = {AUTO: ask(AUTO)}
    if tries_backends and not (alone[AUTO].get("skips") or alone[AUTO].get("is_about_config")):
        alone |= {backend: ask(backend) for backend in ENGINES[engine].backends}
    has_experts = any(map(_is_experts_format, layouts_in(sample)[1]))
    answers = {}
    for mode in modes_of(engine):
        sizes = {name: size for name, size in MODES[mode].items() if has_experts or name == "tp"}
        for backend, answer in alone.items():
            answers[mode, backend] = ask(backend, **sizes) if sizes and loads(answer) else answer
    return answers


def answers_on_gpu(engine, samples, sm):
    """Ask about each sample, unless all its layouts have loaded in simpler ones."""
    answers = {}
    proven = set()
    for sample in samples:
        family, layouts = layouts_in(sample)
        if new := [layout for layout in layouts if (family, layout) not in proven]:
            answers[sample] = _answers(engine, sm, sample, any(map(_is_experts_format, new)))
            if all(loads(answer) for (_, backend), answer in answers[sample].items() if backend == AUTO):
                proven.update((family, layout) for layout in layouts)
    return answers


def _success(layout, answer):
    kernel = answer["kernel"] if _is_experts_format(layout) else answer.get("linear") if ": linear " in layout else None
    return {"kernel": kernel} if kernel else {}


def by_layout(answers, sm):
    """Return {(family, layout, sm, mode, backend): outcome}, given each sample's answers, the simplest first."""
    cells = {}
    failures = []
    for sample, own in answers.items():
        family, layouts = layouts_in(sample)
        for (mode, backend), answer in own.items():
            if loads(answer):
                for layout in layouts:
                    key = (family, layout, sm, mode, backend if _is_experts_format(layout) else AUTO)
                    cells.setdefault(key, _success(layout, answer))
            elif backend == AUTO:
                ranked = layouts[::-1] if answer.get("is_about_config") else layouts
                failures.append((sample, [(family, layout, sm, mode, AUTO) for layout in ranked], answer))
    in_doubt = {}
    for sample, keys, answer in failures:
        if any(key in cells and not loads(cells[key]) for key in keys):
            continue
        if suspect := next((key for key in keys if key not in cells), None):
            cells[suspect] = {name: answer[name] for name in ("stops", "skips", "leaves") if answer.get(name)}
        else:  # The names miss something that the engine goes by, so the likeliest layout is left not judged.
            in_doubt[next(key for key in keys if "," not in key[1])[:4]] = (sample, answer)
    for (family, layout, _, mode), (sample, answer) in in_doubt.items():
        said = answer.get("stops") or answer["skips"] or answer["leaves"]
        print(f"In doubt on sm{sm} ({mode}): {family}, {layout}. It loads in other samples than {sample.name}: {said}")
    return {key: outcome for key, outcome in cells.items() if key[:4] not in in_doubt}


def survey(engine, folder, generations):
    """Return what `by_layout` does, for all these GPUs."""
    ask = partial(answers_on_gpu, engine, simplest_first(folder))
    cells = {}
    workers = min(os.cpu_count(), len(generations))
    with multiprocessing.get_context("spawn").Pool(workers, maxtasksperchild=1 if engine == "sglang" else None) as pool:
        for sm, answers in zip(generations, pool.imap(ask, generations), strict=True):
            cells |= by_layout(answers, sm)
    return cells
