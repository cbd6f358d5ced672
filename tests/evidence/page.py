"""Rewrite the generated part of docs/evidence.md from the table: python -m tests.evidence.page"""

from collections import defaultdict

from ckptfix.engines.deployment import ENGINE_TITLES, known_releases
from ckptfix.engines.evidence import AUTO, ON_ONE_GPU, VERSIONS, Cell, Table, read
from ckptfix.engines.rules import describe_releases
from tests.evidence.rows import read_cells
from tests.support import ROOT

PAGE = ROOT / "docs" / "evidence.md"
MARK = "<!-- make evidence writes the rest of this page. -->\n"
_SHOWN = (80, 90, 100, 120)
_NVFP4 = "experts nvfp4 g16 with static nvfp4 inputs"
_INT4 = "compressed-tensors: experts int4 g64 or g128"
# The last layout of each is the one whose kernel is shown.
CHECKPOINTS = {
    "gpt-oss, ModelOpt's export": ("gpt_oss", "modelopt NVFP4: experts, quantized in experts.down_proj"),
    "gpt-oss, `mxfp4`": ("gpt_oss", "mxfp4: experts mxfp4 g32"),
    "gpt-oss, `nvfp4`": ("gpt_oss", "ckptfix nvfp4", f"ckptfix nvfp4: {_NVFP4}"),
    "gpt-oss, `humming`": (
        *("gpt_oss", "humming", "humming: experts, quantized in experts.*.w2_weight"),
        "humming: experts fp4 g16",
    ),
    "gpt-oss, `int4`": ("gpt_oss", "compressed-tensors: experts, quantized in experts.*.w2_weight_packed", _INT4),
    "gpt-oss, `bf16`": ("gpt_oss", "dense: experts dense"),
    "Nemotron, `modelopt`": ("nemotron_h", f"modelopt NVFP4: {_NVFP4}"),
    "Nemotron, `int4`": ("nemotron_h", _INT4),
    "Nemotron, `fp8`": ("nemotron_h", "compressed-tensors: experts fp8 by channel with dynamic fp8 inputs"),
    "Nemotron, `bf16`": ("nemotron_h", "dense: experts dense"),
}


def _kernel(table, layouts, cell):
    outcomes = [table.outcome(layout, cell) for layout in layouts]
    if any(outcome and not outcome.loads for outcome in outcomes):
        return "refused"
    if None in outcomes:
        return "not judged"
    return f"**{outcomes[-1].kernel}**" if table.was_tried(layouts[-1], cell) else outcomes[-1].kernel


def _loading_releases(table, layouts):
    known = known_releases(table.engine)
    cells = {release: Cell(release, 90, ON_ONE_GPU, AUTO) for release in known}
    loading = [release for release in known if _kernel(table, layouts, cells[release]) not in ("refused", "not judged")]
    return describe_releases(loading, known) or "none"


def _section(engine):
    title, newest = ENGINE_TITLES[engine], known_releases(engine)[-1]
    tried = defaultdict(set)
    for release, cells in read_cells(f"{engine}-trials", known_releases(engine)).items():
        tried[release] = {key[:2] for key in cells}
    counts = [
        f"{len(tried[release])} on {version}"
        for release, version in zip(known_releases(engine), VERSIONS[engine], strict=True)
        if tried[release]
    ]
    yield f"## {title}\n"
    yield f"Asked: {', '.join(VERSIONS[engine])}, about {sum(map(len, read(engine).values()))} layouts."
    yield f"Borne out on a GPU: {', '.join(counts) or 'none'}.\n"
    yield f"The experts' kernel in {VERSIONS[engine][-1]} on one GPU, in bold where it has run:\n"
    yield f"| Checkpoint | Loads in | {' | '.join(f'sm_{sm}' for sm in _SHOWN)} |"
    yield "|---" * (2 + len(_SHOWN)) + "|"
    for name, (family, *layouts) in CHECKPOINTS.items():
        table = Table(engine, family)
        kernels = [_kernel(table, layouts, Cell(newest, sm, ON_ONE_GPU, AUTO)) for sm in _SHOWN]
        yield f"| {name} | {_loading_releases(table, layouts)} | {' | '.join(kernels)} |"
    yield ""


def page():
    written = PAGE.read_text().partition(MARK)[0]
    return written + MARK + "\n" + "\n".join(line for engine in VERSIONS for line in _section(engine))


if __name__ == "__main__":
    PAGE.write_text(page())
