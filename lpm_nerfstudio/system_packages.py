"""What pip cannot install. `make` runs this before there is an environment, so it imports only Python's own library."""

import ctypes
import os
import shutil
import subprocess
import sys

LIBRARIES = {
    "libusb-1.0.so.0": "libusb-1.0-0",
    "libGL.so.1": "libgl1",
    "libEGL.so.1": "libegl1",
    "libgomp.so.1": "libgomp1",
    "libglib-2.0.so.0": "libglib2.0-0",
}
"""What `ns-export` loads through open3d and pymeshlab, and Debian's package for each."""


def missing_libraries() -> list[str]:
    return [package for name, package in LIBRARIES.items() if sys.platform == "linux" and not _loads(name)]


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def install_advice(packages: list[str]) -> str:
    installer = {"win32": "winget install", "darwin": "brew install"}.get(sys.platform, "sudo apt-get install")
    return " ".join([installer, *packages])


def install_missing(programs: list[str]) -> None:
    """Each program is in a Debian package of its own name. Without root and apt, this only names what is missing."""
    missing = missing_libraries() + [program for program in programs if shutil.which(program) is None]
    if not missing:
        return
    if shutil.which("apt-get") is None or os.geteuid() != 0:
        raise SystemExit(f"Some system packages are missing. Install them: {install_advice(missing)}")
    unattended = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    for words in ["update"], ["install", "--no-install-recommends", *missing]:
        if subprocess.call(["apt-get", "-qq", *words], env=unattended):
            raise SystemExit(f"apt-get could not install {' '.join(missing)}. Install them, and try again.")


if __name__ == "__main__":
    install_missing(sys.argv[1:])
