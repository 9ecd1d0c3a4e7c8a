"""Makes the Python package's wheel from a finished build, with the libraries that PyTorch lacks."""

import shutil
import subprocess
import sys
from pathlib import Path

from environment import loaded_by, plugins_of
from trees import PROGRAMS, ROOT, add_licenses, copy_libraries, search_in

PYTORCH_LIBRARIES = ("libc10", "libtorch")
# From the package's folder: its own libraries, those of a conda environment, and a wheel's.
LIBRARY_FOLDERS = ("lib", "../../..", "../torch/lib")


def use_own_cxx_library(module: Path, folder: Path) -> None:
    """PyTorch's wheel loads the system's libstdc++, which may be older. So ours is renamed."""
    usual, own = "libstdc++.so.6", "libstdc++-stretto.so.6"
    shutil.copy(folder / usual, folder / own)
    subprocess.run(["patchelf", "--set-soname", own, folder / own], check=True)
    for binary in (module, *folder.glob("libfmt.*")):
        subprocess.run(["patchelf", "--replace-needed", usual, own, binary], check=True)


def use_own_openssl(binaries: list[Path], folder: Path) -> None:
    """Python's ssl module has its own, which knows where the certificates are. So ours is renamed."""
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

    package = sources / "stretto"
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


def build_wheel(build: Path, scratch: Path, out: Path) -> None:
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, scratch)
    package_tree(build, scratch / "python")
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation"]
    pip += ["--no-index", "-Cwheel.cmake=false", "-Cwheel.platlib=true"]
    subprocess.run([*pip, f"--wheel-dir={out}", str(scratch)], check=True)
