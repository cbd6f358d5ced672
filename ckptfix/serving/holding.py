"""Set up `hold.py` for one server, and let its clients in."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ckptfix.engines.engine import HOLD_MODULE
from ckptfix.serving import hold


@dataclass(frozen=True)
class Hold:
    """A private folder on the engine's Python path, and the secret by which the probe gets through."""

    folder: Path
    secret: str = field(repr=False)

    @property
    def env(self) -> dict[str, str]:
        path = os.pathsep.join(filter(None, (str(self.folder), os.environ.get("PYTHONPATH"))))
        return {"PYTHONPATH": path, hold.SECRET_VARIABLE: self.secret}

    @property
    def headers(self) -> dict[str, str]:
        return {hold.HEADER: self.secret}

    def let_clients_in(self) -> None:
        (self.folder / hold.RELEASE_FILE).touch()


@contextmanager
def holding_clients() -> Iterator[Hold]:
    """Yield a hold, whose folder lasts as long as the block."""
    with tempfile.TemporaryDirectory(prefix="ckptfix-hold-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        shutil.copyfile(hold.__file__, folder / f"{HOLD_MODULE}.py")
        package = folder / f"{HOLD_MODULE}-1.dist-info"
        package.mkdir()
        (package / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {HOLD_MODULE}\nVersion: 1\n")
        entry = f"{HOLD_MODULE} = {HOLD_MODULE}:{hold.register_warmup.__name__}"
        (package / "entry_points.txt").write_text(f"[sglang.srt.plugins]\n{entry}\n")
        yield Hold(folder, secrets.token_hex(16))
