"""From what the user typed to a local folder or a Hub repository."""

import os
import re
from pathlib import Path

from ckptfix.findings import usage_error
from ckptfix.storage.sources import Folder, PathLike, Source

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?", re.ASCII)


def locate(place: PathLike, role: str = "CKPT") -> Source:
    """Find a checkpoint from a folder, a file in that folder, or a Hub id. Nothing is downloaded yet."""
    text = os.fspath(place)
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - Path.expanduser raises on an unknown user.
    if text and os.path.lexists(path):
        return Folder(path if path.is_dir() else path.parent)
    hub_id = _HUB_ID.fullmatch(text) if isinstance(place, str) else None
    if hub_id is None:
        raise usage_error(text, f"{role} is not a folder, a file in one, or a Hub id (org/name).", "Check the path.")
    from ckptfix.storage.hub import HubRepository  # The Hub's client is slow to import.

    return HubRepository(hub_id[1], hub_id[2]).or_cached()
