"""The conda environment that Stretto was built in, and what its programs load from there."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

PREFIX = Path(os.environ["CONDA_PREFIX"]).resolve()
BUILD = Path(os.environ["STRETTO_BUILD_DIR"])


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    license: str
    files: tuple[Path, ...]
    unpacked: Path
    """Its folder in conda's cache, which may have been cleaned since."""


@cache
def packages() -> dict[str, Package]:
    records = (json.loads(path.read_text()) for path in (PREFIX / "conda-meta").glob("*.json"))
    return {
        record["name"]: Package(
            record["name"],
            record["version"],
            record.get("license", "unknown"),
            tuple(PREFIX / name for name in record["files"]),
            Path(record["extracted_package_dir"]),
        )
        for record in records
    }


def cache_entry(name: str) -> str:
    """A variable of the build's CMake cache."""
    lines = (BUILD / "CMakeCache.txt").read_text().splitlines()
    return next(line.partition("=")[2] for line in lines if line.startswith(f"{name}:"))


def uses_wheel() -> bool:
    return "libtorch" not in packages()


def owners(files: set[Path]) -> list[Package]:
    return [package for package in packages().values() if not files.isdisjoint(package.files)]


def named_by(binary: Path) -> set[Path]:
    """The environment's libraries that it links, by the names that it asks for."""
    names = subprocess.check_output(["patchelf", "--print-needed", binary], text=True).split()
    return {path for name in names if (path := PREFIX / "lib" / name).exists()}


def loaded_by(programs: list[Path], but_for: tuple[str, ...] = ()) -> set[Path]:
    """Those, and all that they link in turn, but for names that start so.

    ldd would list only one of a file's names.
    """
    found = list(programs)
    for binary in found:
        found.extend(x for x in named_by(binary) - {*found} if not x.name.startswith(but_for))
    return set(found).difference(programs)


def plugins_of(libraries: set[Path]) -> set[Path]:
    """What these open once they run: UCX its transports, and MKL its kernels for each CPU.

    The transports' own libraries, for RDMA and CUDA, are left to the machine: they go with its
    drivers.
    """
    patterns = {
        "libucs.": ["lib/ucx/libuc[mt]_*.so.0", "etc/ucx/ucx.conf"],
        "libmkl_core.": [f"lib/libmkl_{kind}*.so.*" for kind in ("avx", "def", "mc3", "vml_")],
    }
    return {
        path
        for library in libraries
        for start, globs in patterns.items()
        if library.name.startswith(start)
        for pattern in globs
        for path in PREFIX.glob(pattern)
    }


def copy_licenses(used: list[Package], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    lines = sorted({f"{package.name} {package.version}: {package.license}\n" for package in used})
    (folder / "packages.txt").write_text("".join(lines))
    for package in used:
        if (texts := package.unpacked / "info/licenses").is_dir():
            shutil.copytree(texts, folder / package.name, dirs_exist_ok=True)
