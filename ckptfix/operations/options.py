"""Check and parse the options of the public functions."""

import os
import shlex
from collections.abc import Iterable
from pathlib import Path

from ckptfix.codes import CODES
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.registry import RULES, engine_for
from ckptfix.findings import usage_error
from ckptfix.models.matrix import GATE_UP_ORDERS, GateUp
from ckptfix.remedies import Invocation, as_argument, flags_of
from ckptfix.secrecy import without_logins
from ckptfix.storage.sources import Folder, PathLike, Source
from ckptfix.targets import TARGETS
from ckptfix.targets.options import SHARD_BYTES, Options
from ckptfix.transforms.misreadings import Misreading
from ckptfix.units import parse_bytes


def as_list(values: str | Iterable[str] | None) -> list[str]:
    """Return the values of a repeatable option, for which Python callers may give one string."""
    return [values] if isinstance(values, str) else list(values or ())


def as_words(engine_flags: str | Iterable[str] | None) -> list[str]:
    """Return the engine's flags as arguments. Python callers may give them as one line."""
    try:
        return shlex.split(engine_flags) if isinstance(engine_flags, str) else list(map(str, engine_flags or ()))
    except ValueError as error:
        raise usage_error("engine_flags", f"The engine's flags are not a whole command line: {error}.") from None


def parse_ignore(ignore: str | Iterable[str] | None) -> list[str]:
    """Return the codes and rules that --ignore names, or refuse an unknown one."""
    codes = sorted({code for entry in as_list(ignore) for code in entry.split(",")})
    if unknown := [code for code in codes if code not in CODES and code not in RULES]:
        raise usage_error("--ignore", f"{unknown[0][:60]!r} is not a finding code or a rule.", "Run: ckptfix explain")
    return codes


def check_min_cosine(min_cosine: float | None, has_reference: bool) -> None:
    """Refuse a --min-cosine that is out of range, or that has no reference to apply to."""
    if min_cosine is not None and not (isinstance(min_cosine, int | float) and 0 <= min_cosine <= 1):
        raise usage_error("--min-cosine", "--min-cosine must be a number from 0 to 1.")
    if min_cosine is not None and not has_reference:
        raise usage_error("--min-cosine", "--min-cosine needs a --reference that has weights.")


def parse_size(size: str | int) -> int:
    """Count the bytes in a number with an optional unit: 5GB is 5 x 10^9, and 5GiB is 5 x 2^30."""
    if not (count := parse_bytes(size)):
        raise usage_error("--max-shard-size", f"--max-shard-size is {str(size)[:40]!r}; write it like 5GB or 500MiB.")
    return count


def gate_up_option(value: str | None, option: str) -> GateUp | None:
    """Return an order of gate and up, or refuse an unknown one."""
    for order in (*GATE_UP_ORDERS, None):
        if value == order:
            return order
    raise usage_error(option, f"{option} is {str(value)[:40]!r}; it must be one of {', '.join(GATE_UP_ORDERS)}.")


def conversion_options(
    *,
    to: str,
    gate_up: str | None,
    source_gate_up: str | None,
    pad_hidden: int | None,
    pad_intermediate: int | None,
    weight_only: bool,
    allow_lossy: bool,
    undo: Iterable[str],
    min_cosine: float | None,
    ignore: Iterable[str],
    max_shard_size: str | int,
    link: bool,
) -> Options:
    """Check the options that `convert` and `serve` share."""
    if to not in ("auto", *TARGETS):
        raise usage_error("--to", f"--to is {str(to)[:40]!r}; it must be one of auto, {', '.join(TARGETS)}.")
    return Options(
        to=to,
        gate_up=gate_up_option(gate_up, "--gate-up"),
        source_gate_up=gate_up_option(source_gate_up, "--source-gate-up"),
        pad_hidden=pad_hidden,
        pad_intermediate=pad_intermediate,
        weight_only=bool(weight_only),
        allow_lossy=bool(allow_lossy),
        max_shard_size=parse_size(max_shard_size),
        link=True if link else None,
        undo=[str(Misreading.parse(text)) for text in as_list(undo)] or None,
        min_cosine=min_cosine,
        ignore=parse_ignore(ignore) or None,
    )


def invocation_of(source: Source, reference: Source | None, options: Options, deployment: Deployment) -> Invocation:
    """Spell a run's options again, for its remedies."""
    return Invocation(
        source=source.name,
        reference=reference.name if reference else None,
        shared_flags={**deployment.flags(), **flags_of(source_gate_up=options.source_gate_up, ignore=options.ignore)},
        convert_flags=flags_of(
            to=None if options.to == "auto" else options.to,
            gate_up=options.gate_up,
            pad_hidden=options.pad_hidden,
            pad_intermediate=options.pad_intermediate,
            weight_only=options.weight_only,
            reference=as_argument(reference.name) if reference else None,
            allow_lossy=options.allow_lossy,
            undo=options.undo,
            min_cosine=options.min_cosine,
            max_shard_size=None if options.max_shard_size == SHARD_BYTES else options.max_shard_size,
            link=options.link,
        ),
        engine_flags=engine_for(deployment).flags_by_option(deployment),
    )


def other_models(deployment: Deployment, *ours: str) -> list[str]:
    """Return the models that the engine's flags name, less those that are one of ours."""
    known = {os.path.realpath(name.partition("@")[0]) for name in ours} | set(map(os.path.realpath, ours))
    named = engine_for(deployment).named_models(deployment)
    return [without_logins(name) for name in named if os.path.realpath(os.path.expanduser(name)) not in known]  # noqa: PTH111


def unjudged_models(deployment: Deployment, *ours: str) -> list[str]:
    """Say that a model in the engine's flags was not the one judged."""
    return [
        f"{name[:200]}, the model that the engine's flags name: the command here serves this checkpoint in its place"
        for name in other_models(deployment, *ours)
    ]


def check_report_path(report: PathLike | None, *sources: Source | None) -> None:
    """Refuse now a --report that cannot be written, and not after minutes of checking."""
    if report is None:
        return
    path, folders = Path(report), [source for source in sources if isinstance(source, Folder)]
    files = {folder.path(file).resolve() for folder in folders for file in folder.sizes if not file.endswith(".html")}
    path.parent.stat()
    if path.is_dir() or path.resolve() in files:
        raise usage_error("--report", "--report names a folder, or a file of the checkpoint.", "Name a new .html file.")
