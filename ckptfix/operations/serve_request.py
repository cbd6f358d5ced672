"""From the options of `serve` to its request, and to the checkpoint that is chosen for it."""

import os
import shutil
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ckptfix.context import Context
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.registry import engine_for
from ckptfix.findings import EnvironmentFailure, finding, usage_error
from ckptfix.forward.prompts import read_prompts
from ckptfix.live.expected import read_expected
from ckptfix.operations.cache import Cache, by_content
from ckptfix.operations.loading import check_report_path, locate_inputs, other_models
from ckptfix.operations.serve_flags import FlagReader
from ckptfix.operations.serve_source import ServeRequest
from ckptfix.operations.serve_tokens import without_probe
from ckptfix.operations.serve_trial import Choice, choose_for_trial
from ckptfix.options import ServeOptions
from ckptfix.secrecy import HIDDEN
from ckptfix.serving.endpoint import endpoint_of
from ckptfix.storage.sources import Folder, Source

_HAS_SAFE_PATH = sys.version_info >= (3, 11)


def _find_program(deployment: Deployment) -> str:
    """An environment that was not activated still has the engine beside ckptfix."""
    name = engine_for(deployment).command_line.programs[0][0]
    if program := shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts")):
        return program
    raise EnvironmentFailure(finding("engine-missing", name))


def _safe_path(*sources: Source | None) -> dict[str, str]:
    """The engines start Python with -m, which imports from the working folder."""
    roots = [source.root.resolve() for source in sources if isinstance(source, Folder)]
    if not any(Path.cwd().is_relative_to(root) for root in roots):
        return {}
    if not _HAS_SAFE_PATH and any(Path.cwd().rglob("*.py*")):
        detail = "The working folder is in the checkpoint, and before Python 3.11 the engine would import its code."
        raise usage_error("SRC", detail, "Run the command from another folder.")
    return {"PYTHONSAFEPATH": "1"}


def _request(options: ServeOptions, deployment: Deployment, cache: Cache, context: Context) -> ServeRequest:
    """Refuse now whatever would stop the start after an hour of converting."""
    if not deployment.has_engine:
        raise usage_error("--vllm", "serve needs an engine, and --vllm is none.", "Leave it out.")
    source, reference = locate_inputs(options.src, "SRC", options, deployment.engine_flags)
    check_report_path(options.report, source, reference)
    if any(HIDDEN in word for word in options.engine_flags):
        detail = f"The engine's flags hold {HIDDEN}, which stands for a secret in a printed command."
        raise usage_error("ENGINE FLAGS", detail, "Put the key or the password back in its place.")
    if others := other_models(deployment, source.name, os.fspath(options.src)):
        detail = f"The engine's flags name another model than SRC: {others[0][:200]}."
        raise usage_error("--model", detail, "Give the model as SRC alone, and take it out of the flags or their file.")
    if obstacle := endpoint_of(deployment).obstacle:
        without_probe(options, obstacle)
    return ServeRequest(
        source=by_content(source, cache, context),
        reference=by_content(reference, cache, context) if reference else None,
        options=options,
        deployment=deployment,
        cache=cache,
        env=_safe_path(source, reference),
        program="" if options.dry_run else _find_program(deployment),
    )


def request_and_choice(options: ServeOptions, held: ExitStack, context: Context) -> tuple[ServeRequest, Choice]:
    """Convert while the engine is imported for its parser. Should that read the flags otherwise, choose again."""
    cache = Cache.at(options.cache, options.cache_size, options.dry_run)
    prompts = read_prompts(options.prompts)
    expected = None if options.expected is None else read_expected(Path(options.expected))

    def choose(deployment: Deployment) -> tuple[ServeRequest, Choice]:
        request = replace(_request(options, deployment, cache, context), prompts=prompts, expected=expected)
        return request, choose_for_trial(request, held, context)

    reader = FlagReader(options, cache)
    with ThreadPoolExecutor(1) as beside:
        by_the_engine = beside.submit(reader.by_the_engine)
        request, first = choose(reader.at_once() or by_the_engine.result())
    if by_the_engine.result() == request.deployment:
        return request, first
    request, choice = choose(by_the_engine.result())
    if first.report.converted and first.report.checkpoint == choice.report.checkpoint:
        choice = replace(choice, report=replace(choice.report, converted=True))
    return request, choice
