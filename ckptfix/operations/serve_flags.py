"""Read the flags of `serve` without waiting for the engine's parser, which takes as long as importing the engine."""

import os
import shutil
from dataclasses import dataclass

from ckptfix.engines import installed
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.registry import engine_for
from ckptfix.engines.resolution import installed_version, resolve_deployment
from ckptfix.findings import UsageError
from ckptfix.operations.cache import Cache, digest
from ckptfix.options import ServeOptions
from ckptfix.secrecy import HIDDEN, shown_command
from ckptfix.storage.documents import Document


def _name(engine: str, release: str, words: tuple[str, ...], filed: tuple[str, ...]) -> str:
    """An engine in another environment is known by its program, which each installation writes anew."""
    program = shutil.which(engine)
    here = [installed_version(engine), program, os.stat(program).st_mtime_ns if program else None]  # noqa: PTH116
    return f"{digest(engine=engine, release=release, here=here, words=shown_command([*words, *filed]))}.flags"


def _is_secret(flag: str, value: str | None) -> bool:
    return value is not None and shown_command([flag, value]) != [flag, value]


@dataclass(frozen=True)
class FlagReader:
    """Keeps what the parser has accepted in the cache, less the secrets."""

    options: ServeOptions
    cache: Cache

    def _recall(self, engine: str, release: str, words: tuple[str, ...], filed: tuple[str, ...]) -> Document | None:
        return self.cache.recall_result(_name(engine, release, words, filed), dict)

    def _ask(self, engine: str, release: str, words: tuple[str, ...], filed: tuple[str, ...]) -> Document | None:
        if kept := self._recall(engine, release, words, filed):
            return kept
        answer = installed.ask_parser(engine, release, words, filed)
        if answer and "values" in answer:
            values = {flag: HIDDEN if _is_secret(flag, value) else value for flag, value in answer["values"].items()}
            self.cache.keep_result(_name(engine, release, words, filed), answer | {"values": values})
        return answer

    def by_the_engine(self) -> Deployment:
        """Return the deployment as the engine's parser reads it. Raises UsageError."""
        return resolve_deployment(vars(self.options), self.options.engine_flags, ask=self._ask)

    def at_once(self) -> Deployment | None:
        """Return the deployment as it most likely is, or None where the parser may well refuse a flag."""
        try:
            deployment = resolve_deployment(vars(self.options), self.options.engine_flags, ask=self._recall)
        except UsageError:
            return None
        known = engine_for(deployment).command_line.spellings.known
        return deployment if all(flag.name in known for flag in deployment.engine_flags) else None
