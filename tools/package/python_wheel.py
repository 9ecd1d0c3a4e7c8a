"""Makes the Python package's wheel from a finished build, with the libraries that PyTorch lacks."""

import contextlib
import importlib.metadata
import re
import shutil
import struct
import subprocess
from pathlib import Path

import scikit_build_core.build
from environment import cache_entry, loaded_by, plugins_of
from trees import PROGRAMS, ROOT, add_licenses, copy_libraries, search_in

PYTORCH_LIBRARIES = ("libc10", "libtorch")
# From the package's folder: its own libraries, those of a conda environment, and a wheel's.
LIBRARY_FOLDERS = ("lib", "../../..", "../torch/lib")


def unshare_symbols(library: Path) -> None:
    """Makes its GNU_UNIQUE symbols weak, since the loader keeps one of each for the whole process.

    Two copies of libstdc++ would share the numbers of some locale facets and not of others, and a
    stream that reads or writes a number would call the wrong facet.
    """
    dynsym, gnu_unique, weak = 11, 10, 2
    elf = bytearray(library.read_bytes())
    sections, section_bytes, count = struct.unpack_from("<Q10xHH", elf, 0x28)
    for header in range(sections, sections + count * section_bytes, section_bytes):
        kind, start, size, symbol_bytes = struct.unpack_from("<4xI16xQQ16xQ", elf, header)
        if kind == dynsym:
            for info in range(start + 4, start + size, symbol_bytes):
                if elf[info] >> 4 == gnu_unique:
                    elf[info] = weak << 4 | elf[info] & 0xF
    library.write_bytes(elf)


def use_own_cxx_library(module: Path, folder: Path) -> None:
    """PyTorch's wheel loads the system's libstdc++, which may be older. So ours is renamed."""
    usual, own = "libstdc++.so.6", "libstdc++-stretto.so.6"
    shutil.copy(folder / usual, folder / own)
    unshare_symbols(folder / own)
    subprocess.run(["patchelf", "--set-soname", own, folder / own], check=True)
    for binary in (module, *folder.glob("libfmt.*")):
        subprocess.run(["patchelf", "--replace-needed", usual, own, binary], check=True)


def use_own_openssl(binaries: list[Path], folder: Path) -> None:
    """Python's ssl module needs its own, which can find certificates. So ours is renamed."""
    for library in [*folder.glob("libcrypto.so.*"), *folder.glob("libssl.so.*")]:
        own = library.rename(library.with_name(library.name.replace(".so", "-stretto.so")))
        subprocess.run(["patchelf", "--set-soname", own.name, own], check=True)
        for binary in (*binaries, *folder.glob("libssl*")):
            replace = ["patchelf", "--replace-needed", library.name, own.name, str(binary)]
            subprocess.run(replace, check=True)


def package_tree(build: Path, sources: Path, folders: tuple[str, ...] = LIBRARY_FOLDERS) -> None:
    """Fills `sources` with the package, whose programs look for their libraries in `folders`."""
    shutil.copytree(ROOT / "python", sources, ignore=shutil.ignore_patterns("__pycache__"))
    install = ["cmake", "--install", str(build), "--component=python", f"--prefix={sources}"]
    subprocess.run(install, check=True, stdout=subprocess.DEVNULL)

    package = sources / "_stretto"
    (module,) = package.glob("_native.*.so")
    programs = [package / "bin" / name for name in PROGRAMS]
    libraries = loaded_by([module, *programs], but_for=PYTORCH_LIBRARIES)
    libraries |= plugins_of(libraries)
    copy_libraries(libraries, package)
    add_licenses(package, libraries)
    use_own_cxx_library(module, package / "lib")
    use_own_openssl([module, *programs], package / "lib")
    search_in(module, LIBRARY_FOLDERS[:1])
    for program in programs:
        search_in(program, tuple(f"../{folder}" for folder in folders))


def torch_release() -> str:
    """Of the PyTorch that the build has used, as pip knows it."""
    folder = cache_entry("STRETTO_TORCH_PACKAGE")
    (torch,) = importlib.metadata.distributions(name="torch", path=[str(Path(folder).parent)])
    return torch.version.partition("+")[0]


def build_wheel(build: Path, scratch: Path, out: Path) -> None:
    for name in ("README.md", "LICENSE"):
        shutil.copy(ROOT / name, scratch)
    project = (ROOT / "pyproject.toml").read_text()
    pinned = re.sub(r'"torch>=[\d.]+"', f'"torch=={torch_release()}"', project)
    (scratch / "pyproject.toml").write_text(pinned)
    package_tree(build, scratch / "python")
    with contextlib.chdir(scratch):
        settings = {"wheel.cmake": "false", "wheel.platlib": "true"}
        scikit_build_core.build.build_wheel(str(out), {**settings})
