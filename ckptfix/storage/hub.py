"""Checkpoints on the Hugging Face Hub. The client library supplies the token, the cache and offline mode."""

import logging
import threading
from collections.abc import Callable, Container, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from glob import escape
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import constants, errors, utils

from ckptfix.findings import CkptfixError, EnvironmentFailure, Finding, finding
from ckptfix.secrecy import without_secrets
from ckptfix.storage.sources import Folder, Inode, Place, Source, belongs, name_of

Result = TypeVar("Result")
_TIMEOUT = 30
_SLOWEST_BYTES_A_SECOND = 50_000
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
    record.msg, record.args = without_secrets(record.getMessage()), None
    return True


# The client logs each retry with its URL, and HF_ENDPOINT may hold a password.
for _handler in logging.getLogger(hub.__name__).handlers:
    _handler.addFilter(_hide_secrets)


def _reason(error: Exception) -> str:
    return (without_secrets(str(error)).strip().splitlines() or [type(error).__name__])[0][:200]


def _explained(error: Exception) -> tuple[str, str | None]:
    for kind, detail, fix in _EXPLANATIONS:
        if isinstance(error, kind):
            return detail, fix
    if (status := getattr(getattr(error, "response", None), "status_code", None)) in _BUSY:
        return f"The Hub is busy or failing (HTTP {status}).", "Wait a while, and run the command again."
    if isinstance(error, TimeoutError):
        return f"The Hub is too slow: {error}.", "Check the network, and run the command again."
    return f"The Hub could not be reached, or refused: {_reason(error)}", None


def _in_time(size: int, fetch: Callable[[], Result]) -> Result:
    """Give a whole reply a deadline. The client's timeout is for each read, and a trickle never reaches it."""
    seconds, outcome = _TIMEOUT + size / _SLOWEST_BYTES_A_SECOND, Future[Result]()

    def run() -> None:
        try:
            outcome.set_result(fetch())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError(f"a reply was not complete after {seconds:.0f} s")
    return outcome.result()


@contextmanager
def _streamed(url: str, headers: dict[str, str]) -> Iterator[tuple[Any, Iterator[bytes]]]:
    """Yield a reply and its body in pieces, after the client's own retries. Before 1.0 it was built on requests."""
    options: Any = {"headers": headers, "timeout": _TIMEOUT, "retry_on_status_codes": _BUSY}
    if hasattr(utils, "http_stream_backoff"):
        with utils.http_stream_backoff("GET", url, **options) as reply:
            yield reply, reply.iter_bytes()
    else:
        with closing(utils.http_backoff("GET", url, stream=True, **options)) as old_reply:
            yield old_reply, old_reply.iter_content(1 << 16)  # type: ignore[attr-defined]


def _first_bytes(pieces: Iterator[bytes], count: int, connection: ExitStack) -> bytes:
    """The reader closes the connection itself: another thread would wait for it, deadline or not."""
    data = bytearray()
    with connection:
        while len(data) < count and (piece := next(pieces, None)) is not None:
            data += piece
    return bytes(data[:count])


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
        listing = _in_time(0, partial(hub.model_info, self.repository, revision=self.revision, files_metadata=True))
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
                download = partial(hub.hf_hub_download, self.repository, file, revision=self.commit)
                return Path(_in_time(self.sizes[file], download)).read_bytes()[offset : offset + count]
            headers = {**utils.build_hf_headers(), "Range": f"bytes={offset}-{offset + count - 1}"}
            with ExitStack() as held:
                reply, pieces = held.enter_context(_streamed(self._url(file), headers))
                utils.hf_raise_for_status(reply)
                # A server that ignores Range sends the file from its start, where the header is.
                skipped = 0 if reply.status_code == 206 else offset
                receive = partial(_first_bytes, pieces, skipped + count, held.pop_all())
            data = _in_time(skipped + count, receive)[skipped:]
            if len(data) != count:
                raise ConnectionError(f"{file}: asked for {count} bytes and got {len(data)}")
            return data

    def stamp(self, linked: Container[Inode] = ()) -> str:
        return self.commit

    def download(self) -> Folder:
        wanted = [escape(file) for file in self.sizes]
        with _hub_failures(self.name):
            # Asking by the revision's name lets the cache record it, which offline mode needs later.
            snapshot = hub.snapshot_download(self.repository, revision=self.revision, allow_patterns=wanted)
        return Folder(Path(snapshot), self.place, Path(snapshot).name)
