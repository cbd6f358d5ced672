"""Put a vLLM release's Python code in a folder, for PYTHONPATH: python install_vllm.py VERSION FOLDER

Its compiled modules are left out, as pretend_gpu.py stands in for them.
"""

import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

# The wheel of any machine will do, since only its Python is used.
PLATFORMS = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 40)]
# vLLM pins these two, and what it loads depends on them.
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
    version, folder = sys.argv[1], Path(sys.argv[2])
    unpack(f"vllm=={version}", folder)
    (vllm,) = metadata.distributions(name="vllm", path=[str(folder)])
    for requirement in vllm.requires:
        if requirement.startswith(PINNED):
            unpack(requirement, folder)
    # The vision models import torchvision, which would register the operations that were left out.
    unpack(TORCHVISION, folder)
    (folder / "torchvision" / "_meta_registrations.py").write_text("")


if __name__ == "__main__":
    main()
