"""Put an engine's Python code in a folder, for PYTHONPATH: python install_engine.py ENGINE-VERSION FOLDER

Its compiled modules are left out, as the pretended GPU stands in for them.
"""

import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

# The wheel of any machine will do, since only its Python is used.
PLATFORMS = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 40)]
# The engines pin these two, and what they load depends on them.
PINNED = ("compressed-tensors", "humming-kernels")
TORCHVISION = "torchvision==0.28.0"


def unpack(requirement, folder):
    with tempfile.TemporaryDirectory() as downloads:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check", "--no-deps"]
        subprocess.run([*download, *PLATFORMS, "--dest", downloads, requirement], check=True)
        with zipfile.ZipFile(next(Path(downloads).iterdir())) as wheel:
            wheel.extractall(folder, [name for name in wheel.namelist() if not is_compiled(name)])


def is_compiled(name):
    return bool({".so", ".cubin"} & set(Path(name).suffixes)) or name == "vllm/vllm-rs"


def main():
    (engine, version), folder = sys.argv[1].split("-", 1), Path(sys.argv[2])
    unpack(f"{engine}=={version}", folder)
    (package,) = metadata.distributions(name=engine, path=[str(folder)])
    for requirement in package.requires:
        if requirement.startswith(PINNED):
            unpack(requirement, folder)
    if engine == "sglang":  # It is compiled, and SGLang uses only what orjson has too.
        (folder / "meteorjson.py").write_text("from orjson import *\n")
        return
    # The vision models import torchvision, which would register the operations that were left out.
    unpack(TORCHVISION, folder)
    (folder / "torchvision" / "_meta_registrations.py").write_text("")


if __name__ == "__main__":
    main()
