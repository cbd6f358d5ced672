"""From what the user typed to a local folder or a Hub repository."""

import os
import re
from pathlib import Path

from ckptfix.findings import Finding, usage_error
from ckptfix.storage.sources import Folder, PathLike, Source

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?", re.ASCII)
# pathlib leaves one of a URL's two slashes.
_URL = re.compile(r"([a-z][a-z0-9+.-]{1,20}):/", re.ASCII | re.IGNORECASE)


def refuse_url(place: PathLike, role: str) -> None:
    """Refuse a URL where a folder is meant. It is not quoted, as it may hold a secret."""
    if not (url := _URL.match(os.fspath(place))):
        return
    if url[1] == "file":
        fix = "Give the path alone."
    elif role in ("DST", "--cache"):
        fix = "Name a local folder and upload that afterwards, or mount the bucket and name the mount."
    else:
        fix = "Copy it to a local folder, or mount the bucket. For the Hub, give the id alone: org/name[@revision]."
    raise usage_error(role, f"{role} is a URL ({url[1]}://), and ckptfix reads and writes only folders.", fix)


def locate(place: PathLike, role: str = "CKPT", revision: str | None = None) -> Source:
    """Find a checkpoint from a folder, a file in that folder, or a Hub id. Nothing is downloaded yet."""
    refuse_url(place, role)
    text = os.fspath(place)
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - Path.expanduser raises on an unknown user.
    if text and os.path.lexists(path):
        return Folder(path if path.is_dir() else path.parent)
    hub_id = _HUB_ID.fullmatch(text) if isinstance(place, str) else None
    if hub_id is None:
        raise usage_error(text, f"{role} does not exist, and is no Hub id (org/name).", "Check the path.")
    if hub_id[2] and revision not in (None, hub_id[2]):
        raise usage_error(text, f"{role} and the engine's --revision name two revisions.", "Leave one out.")
    from ckptfix.storage.hub import HubRepository  # The Hub's client is slow to import.

    return HubRepository(hub_id[1], hub_id[2] or revision).or_cached()


def notes_on(*sources: Source | None) -> list[Finding]:
    """Return what a report should say of how these checkpoints were found."""
    return [source.note for source in sources if isinstance(source, Folder) and source.note]
