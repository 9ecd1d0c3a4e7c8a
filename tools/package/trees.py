"""Lays the built programs out in a folder that can be moved."""

import os
import shutil
import subprocess
from pathlib import Path

from environment import PREFIX, copy_licenses, loaded_by, owners, packages, plugins_of, uses_wheel

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ("stretto", "stretto-rank", "stretto-probe")
# Their code is compiled into the programs.
HEADER_ONLY = ("cli11", "libboost-headers", "nlohmann_json", "tomlplusplus")
# Where a build for CUDA looks for PyTorch's wheel, which is too large to carry along.
WHEEL_FOLDER = "site-packages/torch/lib"


def search_in(binary: Path, folders: tuple[str, ...]) -> None:
    # An RPATH, unlike a RUNPATH, also serves the libraries' own needs, and comes before the
    # LD_LIBRARY_PATH of a cluster's modules, which often holds an older libstdc++.
    search = ":".join(f"$ORIGIN/{folder}" for folder in folders)
    subprocess.run(["patchelf", "--force-rpath", "--set-rpath", search, binary], check=True)


def relocate(tree: Path, folders: tuple[str, ...]) -> None:
    for name in PROGRAMS:
        search_in(tree / "bin" / name, tuple(f"../{folder}" for folder in folders))


def copy_libraries(libraries: set[Path], tree: Path) -> None:
    # UCX would look for a transport in the environment too, wherever that path exists.
    here = bytes(PREFIX)
    nowhere = b"/dev/null".ljust(len(here), b"/")[: len(here)]
    copies: dict[Path, Path] = {}
    for library in sorted(libraries):
        place = tree / library.relative_to(PREFIX)
        place.parent.mkdir(parents=True, exist_ok=True)
        # Two copies of libomp, which is also libgomp, would each start threads.
        if (first := copies.setdefault(library.resolve(), place)) != place:
            place.symlink_to(os.path.relpath(first, place.parent))
        else:
            place.write_bytes(library.read_bytes().replace(here, nowhere))


def add_licenses(tree: Path, carried: set[Path]) -> None:
    folder = tree / "share/licenses/stretto"
    copy_licenses([*owners(carried), *(packages()[name] for name in HEADER_ONLY)], folder)
    shutil.copy(ROOT / "LICENSE", folder)


def installed_tree(build: Path, tree: Path) -> None:
    """All that `cmake --install` gives, for a prefix whose lib/ holds the other libraries."""
    command: list[str | Path] = ["cmake", "--install", build, "--prefix", tree]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    relocate(tree, ("lib",))
    add_licenses(tree, set())


def standalone_tree(build: Path, tree: Path) -> None:
    """The programs and every library that they load, but for glibc and PyTorch's wheel."""
    programs = [build / "bin" / name for name in PROGRAMS]
    libraries = loaded_by(programs)
    libraries |= plugins_of(libraries)
    copy_libraries(libraries, tree)
    (tree / "bin").mkdir()
    for program in programs:
        shutil.copy(program, tree / "bin")
    relocate(tree, ("lib", WHEEL_FOLDER) if uses_wheel() else ("lib",))
    add_licenses(tree, libraries)
