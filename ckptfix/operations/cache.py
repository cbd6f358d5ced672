"""The folder in which `serve` keeps conversions and the probe's expected values, and their names there."""

import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path

import xxhash

from ckptfix import __version__
from ckptfix.engines.deployment import Deployment
from ckptfix.storage.checkpoint import MANIFEST
from ckptfix.storage.documents import Document, encode_document
from ckptfix.storage.locating import refuse_url
from ckptfix.storage.sources import Folder, PathLike, Source, portable_name
from ckptfix.targets.options import Options


def _digest(document: Document) -> str:
    return xxhash.xxh3_64_hexdigest(encode_document(document))[:12]


def _name(source: Source, **facts: object) -> str:
    """Two folders may have one name, so the whole path tells them apart."""
    is_local = isinstance(source, Folder) and not source.commit
    place = str(source.root.resolve()) if is_local and isinstance(source, Folder) else source.name
    readable = re.sub(r"[^A-Za-z0-9]+", "-", portable_name(source)).strip("-")[:80] or "model"
    return f"{readable}-{_digest({'source': place, **facts})}"


@dataclass(frozen=True)
class Cache:
    """Replicas may share one. Nothing in it is ever removed, and anything in it may be deleted."""

    root: Path

    @classmethod
    def at(cls, folder: PathLike | None) -> "Cache":
        """Return the cache that was named, or else the user's own."""
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ckptfix", "models")
        named = folder or os.environ.get("CKPTFIX_MODEL_CACHE") or default
        refuse_url(named, "--cache")
        return cls(Path(os.path.expanduser(named)).absolute())  # noqa: PTH111 - Path.expanduser raises on an unknown user.

    def conversion(self, source: Source, options: Options, deployment: Deployment) -> Path:
        """Each deployment has a folder of its own, so that none replaces what another's server is loading."""
        return self.root / f"{_name(source, **asdict(options))}-{_digest(deployment.settings())}"

    def others_like(self, conversion: Path) -> list[Path]:
        """List the conversions of the same source and options that were made for other deployments."""
        manifests = self.root.glob(f"{conversion.name.rpartition('-')[0]}-*/{MANIFEST}")
        return sorted(path.parent for path in manifests if path.parent != conversion)

    def expected_values(self, served: Source, prompts: bytes) -> Path:
        """Name the probe's file for a checkpoint as it is now."""
        facts = {"stamp": served.stamp(), "prompts": xxhash.xxh3_64_hexdigest(prompts), "ckptfix": __version__}
        return self.root / f"{_name(served, **facts)}.expected.json"
