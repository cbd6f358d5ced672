"""Checkpoints on the Hugging Face Hub. The client library supplies the token, the cache and offline mode."""

from collections.abc import Iterator
from contextlib import contextmanager
from glob import escape
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from ckptfix.findings import CkptfixError, EnvironmentFailure, finding
from ckptfix.storage.sources import Folder, Place, Source, belongs, name_of

_TIMEOUT = 30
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


@contextmanager
def _hub_failures(name: str) -> Iterator[None]:
    try:
        yield
    except CkptfixError:
        raise
    except Exception as error:  # The client's network errors come from requests or httpx, by version.
        if isinstance(error, OSError) and error.errno is not None and error.filename:
            raise
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
        known = [(detail, fix) for kind, detail, fix in _EXPLANATIONS if isinstance(error, kind)]
        detail, fix = known[0] if known else (f"The Hub could not be reached, or refused: {reason}", None)
        raise EnvironmentFailure(finding("hub-failed", name, detail, fix=fix)) from error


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
                return Folder(snapshot, self.place, snapshot.name)
        return self

    def _list_files(self) -> None:
        if constants.HF_HUB_OFFLINE:
            raise errors.OfflineModeIsEnabled
        listing = hub.model_info(self.repository, revision=self.revision, files_metadata=True, timeout=_TIMEOUT)
        self.commit = listing.sha or self.revision or "main"
        for file in listing.siblings or ():
            if belongs(file.rfilename):
                size = hub.get_hf_file_metadata(self._url(file.rfilename)).size if file.size is None else file.size
                self.sizes[file.rfilename] = size or 0

    def _url(self, file: str) -> str:
        return hub.hf_hub_url(self.repository, file, revision=self.commit)

    def path(self, file: str) -> None:
        return None

    def read(self, file: str, offset: int, count: int) -> bytes:
        with _hub_failures(self.name):
            if not file.endswith(".safetensors"):
                cached = hub.hf_hub_download(self.repository, file, revision=self.commit)
                return Path(cached).read_bytes()[offset : offset + count]
            headers = {**build_hf_headers(), "Range": f"bytes={offset}-{offset + count - 1}"}
            reply = get_session().get(self._url(file), headers=headers, timeout=_TIMEOUT)
            hf_raise_for_status(reply)
            data: bytes = reply.content if reply.status_code == 206 else reply.content[offset : offset + count]
            if len(data) != count:
                raise ConnectionError(f"{file}: asked for {count} bytes and got {len(data)}")
            return data

    def stamp(self, is_linked: bool = False) -> str:
        return self.commit

    def download(self) -> Folder:
        wanted = [escape(file) for file in self.sizes]
        with _hub_failures(self.name):
            # Asking by the revision's name lets the cache record it, which offline mode needs later.
            snapshot = hub.snapshot_download(self.repository, revision=self.revision, allow_patterns=wanted)
        return Folder(Path(snapshot), self.place, Path(snapshot).name)
