"""The folder in which `serve` keeps conversions and the results of its checks, each named by its content."""

import fcntl
import os
import re
import secrets
import shutil
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import TypeVar

import xxhash
from pydantic import ConfigDict, TypeAdapter, ValidationError

from ckptfix.context import Context
from ckptfix.engines.deployment import Deployment
from ckptfix.findings import usage_error
from ckptfix.options import ConversionOptions
from ckptfix.storage.checkpoint import MANIFEST
from ckptfix.storage.documents import encode_document
from ckptfix.storage.locating import refuse_url
from ckptfix.storage.model_files import model_files
from ckptfix.storage.sources import Folder, Inode, PathLike, Source, portable_name
from ckptfix.storage.staging import work_folder_beside
from ckptfix.storage.writer import hash_file
from ckptfix.targets import RECIPE_REVISION
from ckptfix.units import parse_bytes

Result = TypeVar("Result")
DEFAULT_SIZE = "200GB"
_MOST_READ_IN_A_DRY_RUN = 1 << 32


def digest(**facts: object) -> str:
    """Name a set of facts."""
    return xxhash.xxh3_128_hexdigest(encode_document(facts))[:24]


def _adapter(kind: type[Result]) -> TypeAdapter[list[Result]]:
    """In a list, as pydantic takes no settings for a bare dataclass. A broken model's figures may be infinite."""
    return TypeAdapter(list[kind], config=ConfigDict(ser_json_inf_nan="constants"))  # type: ignore[valid-type]


def _mark_used(path: Path) -> None:
    """In the access time, so that a start which finds everything changes nothing that a backup would copy."""
    with suppress(OSError):
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))


def _bytes_in(path: Path) -> int:
    size = 0
    with suppress(OSError):  # Another replica may be removing it.
        size = sum(file.lstat().st_size for file in (path, *path.rglob("*")) if not file.is_dir())
    return size


@dataclass(frozen=True)
class Cache:
    """Replicas may share one. An entry never changes, and anything that no server is using may be deleted."""

    root: Path
    most_bytes: int
    dry_run: bool = False

    @classmethod
    def at(cls, folder: PathLike | None, size: str | int | None, dry_run: bool) -> "Cache":
        """Return the cache that was named, or else the user's own."""
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ckptfix", "models")
        named = folder or os.environ.get("CKPTFIX_MODEL_CACHE") or default
        refuse_url(named, "--cache")
        if size is None:
            size = os.environ.get("CKPTFIX_MODEL_CACHE_SIZE") or DEFAULT_SIZE
        if not (most_bytes := parse_bytes(size)):
            raise usage_error("--cache-size", f"--cache-size is {str(size)[:40]!r}; write it like {DEFAULT_SIZE}.")
        root = Path(os.path.expanduser(named)).absolute()  # noqa: PTH111 - Path.expanduser raises on an unknown user.
        return cls(root, most_bytes, dry_run)

    @property
    def _records(self) -> Path:
        """The results, and a lock for each conversion, whose access time says when that was last used."""
        return self.root / ".records"

    def recall(self, name: str) -> bytes | None:
        """Return a result that was kept."""
        with suppress(OSError):
            data = (self._records / name).read_bytes()
            _mark_used(self._records / name)
            return data
        return None

    def keep(self, name: str, data: bytes) -> None:
        """Store a result whole. A cache that is read-only or full only costs the next start its time."""
        if self.dry_run:
            return
        with suppress(OSError):
            self._records.mkdir(parents=True, exist_ok=True)
            unfinished = self._records / f"{name}.{secrets.token_hex(4)}"
            unfinished.write_bytes(data)
            unfinished.replace(self._records / name)

    def recall_result(self, name: str, kind: type[Result]) -> Result | None:
        """Return a dataclass that was kept."""
        with suppress(ValidationError, IndexError):
            return _adapter(kind).validate_json(self.recall(name) or b"[]")[0]
        return None

    def keep_result(self, name: str, result: object) -> None:
        """Store a dataclass."""
        self.keep(name, _adapter(type(result)).dump_json([result]))

    def conversions(
        self, source: Source, reference: Source | None, options: ConversionOptions, deployment: Deployment
    ) -> Iterator[Path]:
        """Yield the conversions of these very bytes under these options, and then names for a new one, without end."""
        inputs = {"source": source.stamp(), "compared": reference.stamp() if reference else None}
        content = digest(**inputs, **options.recorded(None), recipe=RECIPE_REVISION)
        readable = re.sub(r"[^A-Za-z0-9]+", "-", portable_name(source)).strip("-")[:80] or "model"

        def name(attempt: int) -> Path:
            return self.root / f"{readable}-{content}-{digest(**deployment.settings(), attempt=attempt)[:8]}"

        made = sorted(path.parent for path in self.root.glob(f"[!.]*-{content}-*/{MANIFEST}"))
        yield from sorted(made, key=lambda path: path != name(0))
        yield from (path for path in map(name, count()) if path not in made)

    @contextmanager
    def holding(self, conversion: Path) -> Iterator[None]:
        """Keep a conversion from being dropped. The lock passes to an engine that takes this process's place."""
        lock = self._records / f"{conversion.name}.lock"
        if self.dry_run:
            yield
            return
        if not lock.exists():
            self._records.mkdir(parents=True, exist_ok=True)
            lock.touch()
        with lock.open("rb") as stream:
            fcntl.flock(stream, fcntl.LOCK_SH)
            os.set_inheritable(stream.fileno(), True)
            _mark_used(lock)
            yield

    def _drop(self, lock: Path) -> None:
        """Raises OSError if a server holds the conversion. The lock file stays, as another may have it open."""
        conversion = self.root / lock.stem
        with lock.open("ab") as stream:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            aside = work_folder_beside(conversion)
            shutil.rmtree(aside, ignore_errors=True)
            if conversion.exists():
                shutil.rmtree(conversion.rename(aside))  # So that a kill leaves no half of it under its name.

    def trim(self) -> list[str]:
        """Drop what was used longest ago until the rest is within the limit, and name the conversions dropped."""
        if self.dry_run:
            return []
        entries = []
        for record in self._records.glob("*"):
            conversion = self.root / record.stem
            parts = (conversion, work_folder_beside(conversion)) if record.suffix == ".lock" else (record,)
            with suppress(OSError):
                entries.append((record.stat().st_atime_ns, sum(map(_bytes_in, parts)), record))
        total = sum(size for _, size, _ in entries)
        dropped = []
        # Results are small and cost minutes, so they go only if they alone are over the limit.
        results = sum(size for _, size, record in entries if record.suffix != ".lock")
        for _, size, record in sorted(entries):
            with suppress(OSError):
                if record.suffix == ".lock" and size and total > self.most_bytes:
                    self._drop(record)
                    dropped.append(record.stem)
                    total -= size
                elif record.suffix != ".lock" and results > self.most_bytes:
                    record.unlink()
                    total, results = total - size, results - size
        return dropped


class _ByContent(Folder):
    """A folder whose stamp is a hash of the model's files. They are read again only once one has been touched."""

    follows_links = True

    def __init__(self, folder: Folder, cache: Cache, context: Context) -> None:
        super().__init__(folder.root, folder.place)
        self._cache, self._context = cache, context
        self._known: dict[str, str] = {}

    def _hash(self) -> str:
        now = _ByContent(self, self._cache, self._context)
        progress = self._context.progress
        files = sorted(model_files(now))
        total = sum(now.sizes[file] for file in files)
        if self._cache.dry_run and total > _MOST_READ_IN_A_DRY_RUN:
            return super().stamp()
        progress.start("Hashing the source", total)
        hashes = self._context.team.map(partial(hash_file, advance=progress.advance), list(map(now.path, files)))
        return digest(files=dict(zip(files, hashes, strict=True)))

    def stamp(self, linked: Container[Inode] = ()) -> str:
        times = super().stamp()
        if times not in self._known:
            name = f"{digest(folder=str(self.root.resolve()), times=times)}.content"
            kept = self._cache.recall(name)
            self._known[times] = kept.decode(errors="replace") if kept else self._hash()
            if not kept and super().stamp() == times:
                self._cache.keep(name, self._known[times].encode())
        return self._known[times]


def by_content(source: Source, cache: Cache, context: Context) -> Source:
    """Return the source with a stamp that only its content decides, as a Hub commit's does already."""
    return _ByContent(source, cache, context) if isinstance(source, Folder) and not source.commit else source
