"""Packs a finished build into dist/. `./dev package` and `./dev gpu-bundle` call it."""

import argparse
import bz2
import gzip
import lzma
import os
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Callable
from functools import partial
from io import BufferedIOBase
from pathlib import Path

import conda_package
from environment import BUILD, cache_entry, uses_wheel
from python_wheel import build_wheel, package_tree
from trees import ROOT, installed_tree, standalone_tree

# gzip's higher levels take several times as long over LibTorch and MKL.
COMPRESSORS: dict[str, Callable[[Path], BufferedIOBase]] = {
    ".bz2": partial(bz2.BZ2File, mode="w"),
    ".gz": partial(gzip.GzipFile, mode="w", compresslevel=1),
    ".xz": partial(lzma.LZMAFile, mode="w", preset=3),
}


def without_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


def archive(folder: Path, target: Path) -> None:
    """Packs what the folder holds. The target appears whole or not at all."""
    draft = target.with_suffix(".partial")
    with COMPRESSORS[target.suffix](draft) as file, tarfile.open(fileobj=file, mode="w") as tar:
        for path in sorted(folder.iterdir()):
            tar.add(path, path.name, filter=without_owner)
    announce(draft.replace(target))


def announce(file: Path) -> None:
    print(f"{file}: {file.stat().st_size / 2**20:.1f} MiB")


def version() -> str:
    return cache_entry("CMAKE_PROJECT_VERSION")


def pack_tarball(scratch: Path, out: Path) -> None:
    name = f"stretto-{version()}" + ("-cuda" if uses_wheel() else "")
    standalone_tree(BUILD, scratch / name)
    archive(scratch, out / f"{name}-linux-x86_64.tar.gz")


def pack_conda(scratch: Path, out: Path) -> None:
    name = f"stretto-{version()}-{conda_package.BUILD_STRING}"
    requirements = conda_package.requirements(BUILD)
    installed_tree(BUILD, scratch)
    conda_package.describe(scratch, version(), requirements)
    archive(scratch, out / f"{name}.tar.bz2")
    # conda installs a package's file without what it depends on.
    (out / f"{name}.requirements.txt").write_text("".join(f"{line}\n" for line in requirements))


def pack_wheel(scratch: Path, out: Path) -> None:
    build_wheel(BUILD, scratch, scratch / "wheel")
    for wheel in (scratch / "wheel").iterdir():
        announce(Path(shutil.move(wheel, out / wheel.name)))


def pack_gpu_bundle(scratch: Path, out: Path) -> None:
    tree = scratch / "stretto-gpu"
    package_tree(BUILD, tree / "packages", ("lib",))
    (tree / "bin").symlink_to("packages/_stretto/bin")
    shutil.copytree(ROOT / "bench", tree / "bench", ignore=shutil.ignore_patterns("__pycache__"))
    (tree / "check.py").symlink_to("bench/check_gpus.py")
    archive(scratch, out / "stretto-gpu.tar.xz")


def main() -> None:
    # A conda package cannot depend on a wheel.
    packagers = [pack_tarball, pack_wheel] + ([] if uses_wheel() else [pack_conda])
    if os.environ.get("STRETTO_ENV") == "wheel":
        packagers = [pack_wheel]
    kinds = {"package": packagers, "gpu-bundle": [pack_gpu_bundle]}
    kind, *arguments = sys.argv[1:]
    parser = argparse.ArgumentParser(prog=f"./dev {kind}")
    parser.add_argument("--out", type=Path, default=ROOT / "dist", metavar="DIR", help="(dist)")
    out = parser.parse_args(arguments).out
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out: {error}")
    for pack in kinds[kind]:
        with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
            pack(Path(scratch), out)


if __name__ == "__main__":
    main()
