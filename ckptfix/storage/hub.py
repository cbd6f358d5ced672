"""Checkpoints on the Hugging Face Hub. The client library supplies the token, the cache and offline mode."""

import logging
from collections.abc import Container, Iterator
from contextlib import contextmanager
from glob import escape
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors

from ckptfix.findings import CkptfixError, EnvironmentFailure, Finding, finding
from ckptfix.secrecy import without_secrets
from ckptfix.storage.sources import Folder, Inode, Place, Source, belongs, name_of

_TIMEOUT = 30
_BUSY = (408, 429, 500, 502, 503, 504)
# The more specific kinds come first: a gated repository is also one that is "not found".
_EXPLANATIONS: tuple[tuple[type[Exception], str, str], ...] = (
    (
        errors.GatedRepoError,
        "The repository is gated.",
        "Accept its terms on the Hub, then set HF_TOKEN or run: hf auth login",
    ),
    (errors.RevisionNotFoundError, "The repository has no such revision.", "Check what follows the @."),
    (
        errors.RepositoryNotFoundError,
        "There is no such folder here, and the Hub has no such repository, or it is private.",
        "Check the path or id. For a private repository, set HF_TOKEN.",
    ),
    (
        errors.OfflineModeIsEnabled,
        "There is no such folder here, HF_HUB_OFFLINE is set, and the cache does not hold the repository.",
        "Check the path, or unset HF_HUB_OFFLINE.",
    ),
)


def _hide_secrets(record: logging.LogRecord) -> bool:
    record.msg = without_secrets(record.getMessage())
    record.args = None
    return True


# The client logs each retry with its URL, and HF_ENDPOINT may hold a password.
for _handler in hub.logging.get_logger().handlers:
    _handler.addFilter(_hide_secrets)


def _reason(error: Exception) -> str:
    """The Hub's own words where it gave any, as the client's first line has only the status."""
    said = getattr(error, "server_message", None) or error
    return (without_secrets(str(said)).strip().splitlines() or [type(error).__name__])[0][:300]


def _explained(error: Exception) -> tuple[str, str | None]:
    for kind, detail, fix in _EXPLANATIONS:
        if isinstance(error, kind):
            return detail, fix
    if (status := getattr(getattr(error, "response", None), "status_code", None)) in _BUSY:
        return f"The Hub is busy or failing (HTTP {status}).", "Wait a while, and run the command again."
    if status is not None:
        return f"The Hub refused (HTTP {status}): {_reason(error)}", "Deal with what the Hub says, and run it again."
    return f"The Hub could not be reached, or refused: {_reason(error)}", None


@contextmanager
def _hub_failures(name: str) -> Iterator[None]:
    try:
        yield
    except CkptfixError:
        raise
    except Exception as error:  # The client's network errors come from requests or httpx, by version.
        if isinstance(error, OSError) and error.errno is not None and error.filename:
            raise
        detail, fix = _explained(error)
        raise EnvironmentFailure(finding("hub-failed", name, detail, fix=fix)) from None


class HubRepository:
    """One commit of a repository. Shards are read by byte range, and small files through the cache."""

    def __init__(self, repository: str, revision: str | None) -> None:
        self.repository, self.revision = repository, revision
        self.place = Place(repository, revision)
        self.name = name_of(self.place)
        self.commit = ""
        self.sizes: dict[str, int] = {}
        self.dangling: list[str] = []

    def or_cached(self) -> Source:
        """This repository with its files listed, or its cached snapshot where the Hub is out of reach."""
        with _hub_failures(self.name):
            try:
                self._list_files()
            except Exception as error:
                if isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
                    raise
                config = hub.try_to_load_from_cache(self.repository, "config.json", revision=self.revision)
                if not isinstance(config, str):
                    raise
                snapshot = Path(config).parent
                if not any(snapshot.glob("*.safetensors")):
                    raise
                return Folder(snapshot, self.place, snapshot.name, self._stood_in(snapshot.name, error))
        return self

    def _stood_in(self, commit: str, error: Exception) -> Finding:
        """It is no cause for a warning where the user asked for offline mode, or for that very commit."""
        why = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else f"The Hub gave no answer ({_reason(error)})"
        is_expected = constants.HF_HUB_OFFLINE or self.revision == commit
        detail = f"{why}, so the cached snapshot {commit[:12]} stood in for the Hub."
        return finding("hub-snapshot-used", self.name, detail, severity="info" if is_expected else None)

    def _list_files(self) -> None:
        if constants.HF_HUB_OFFLINE:
            raise errors.OfflineModeIsEnabled
        listing = hub.model_info(self.repository, revision=self.revision, files_metadata=True, timeout=_TIMEOUT)
        self.commit = listing.sha or self.revision or "main"
        for file in listing.siblings or ():
            if belongs(name := file.rfilename):
                self.sizes[name] = hub.HfFileSystem().size(self._hub_path(name)) if file.size is None else file.size

    def _hub_path(self, file: str) -> str:
        return f"{self.repository}@{self.commit}/{file}"

    def path(self, file: str) -> None:
        return None

    def read(self, file: str, offset: int, count: int) -> bytes:
        with _hub_failures(self.name):
            if not file.endswith(".safetensors"):
                cached = Path(hub.hf_hub_download(self.repository, file, revision=self.commit))
                return cached.read_bytes()[offset : offset + count]
            with hub.HfFileSystem().open(self._hub_path(file), cache_type="none", size=self.sizes[file]) as stream:
                stream.seek(offset)
                data: bytes = stream.read(count)
            if len(data) != count:
                raise ConnectionError(f"{file}: asked for a range of {count} bytes and got {len(data)}")
            return data

    def stamp(self, linked: Container[Inode] = ()) -> str:
        return self.commit

    def download(self) -> Folder:
        wanted = [escape(file) for file in self.sizes]
        with _hub_failures(self.name):
            # Asking by the revision's name lets the cache record it, which offline mode needs later.
            snapshot = hub.snapshot_download(self.repository, revision=self.revision, allow_patterns=wanted)
        return Folder(Path(snapshot), self.place, Path(snapshot).name)
