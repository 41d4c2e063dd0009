"""`make dist`: an sdist and a checked manylinux wheel for this Python, in dist/."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DIST = ROOT / "dist"


def build(folder: Path) -> list[Path]:
    """The sdist, and the wheel that is made from it."""
    # auditwheel looks for patchelf on the path.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "FASTALIGN_MANYLINUX": "1"}

    def run(*arguments: object) -> None:
        command = [sys.executable, *map(str, arguments)]
        subprocess.run(command, check=True, cwd=folder, env=environment)

    run("-m", "build", "--quiet", "--outdir", folder, ROOT)
    (sdist,), (plain,) = folder.glob("*.tar.gz"), folder.glob("*.whl")
    run("-m", "auditwheel", "repair", "--wheel-dir", folder / "repaired", plain)
    (wheel,) = folder.glob("repaired/*.whl")
    run("-m", "auditwheel", "show", wheel)
    run("-m", "twine", "check", "--strict", sdist, wheel)
    # Only loading it shows that this platform's torch supplies OpenMP; see setup.py.
    shutil.unpack_archive(wheel, folder, "zip")
    run("-m", "fastalign", "check", "--backend", "cpu")
    return [sdist, wheel]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        files = build(Path(temporary))
        DIST.mkdir(exist_ok=True)
        for file in files:
            print(shutil.copy(file, DIST))
