"""Which tokenizer and chat template the engine will use, and whether they are sound."""

import os
from pathlib import Path

from ckptfix.engines import flags
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.registry import engine_for
from ckptfix.findings import Finding
from ckptfix.mappers.reading import Reading
from ckptfix.storage.checkpoint import CONFIG
from ckptfix.storage.sources import Folder, Source
from ckptfix.validators.tokenizer import check_tokenizer


def flagged_tokenizer(deployment: Deployment) -> Folder | None:
    """Return the tokenizer that the engine's flags name, if that is a folder here."""
    named = flags.value_of(deployment.engine_flags, engine_for(deployment).tokenizer_flag)
    return Folder(Path(named)) if named and os.path.isdir(named) else None  # noqa: PTH112 - it never raises.


def check_served_tokenizer(reading: Reading, own: Source, deployment: Deployment, quick: bool) -> list[Finding]:
    """Check the tokenizer that the flags name, or else the checkpoint's `own`."""
    engine = engine_for(deployment)
    source = flagged_tokenizer(deployment) if engine.brings_tokenizer(deployment) else own
    if source is None:
        return []
    findings = check_tokenizer(reading, source, quick or source.path(CONFIG) is None)
    brings_template = flags.has(deployment.engine_flags, "--chat-template")
    return [item for item in findings if not (brings_template and item.code == "chat-template-invalid")]


def unjudged_tokenizer(deployment: Deployment) -> list[str]:
    """Name the flags that bring a tokenizer or a template which is not read."""
    given, flag = deployment.engine_flags, engine_for(deployment).tokenizer_flag
    texts = []
    if flags.has(given, flag) and flagged_tokenizer(deployment) is None:
        texts.append(f"the tokenizer that {flag} names: it is not a folder on this machine")
    if flags.has(given, "--chat-template"):
        texts.append("the template that --chat-template names")
    return texts
