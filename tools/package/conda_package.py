"""Makes a conda package of an installed tree, so that nothing is compiled a second time."""

import hashlib
import json
import time
from pathlib import Path

from environment import Package, named_by, owners, packages
from trees import PROGRAMS

# What find_package(stretto) looks for. Torch's CMake files ask for libprotobuf.
FOR_DEVELOPERS = (
    "fmt",
    "libboost-devel",
    "libprotobuf",
    "libtorch",
    "nlohmann_json",
    "openssl",
    "ucx",
    "xxhash",
    "zlib",
)
# These keep working with programs that were built against an older version. For the others, only a
# patch release is trusted to.
STABLE = ("libgcc", "libstdcxx")
BUILD_STRING = "0"


def requirement(package: Package) -> str:
    major, minor = package.version.split(".")[:2]
    limit = "" if package.name in STABLE else f",<{major}.{int(minor) + 1}.0a0"
    variant = " cpu_*" if package.name == "libtorch" else ""
    return f"{package.name} >={package.version}{limit}{variant}"


def requirements(build: Path) -> list[str]:
    linked = owners({path for name in PROGRAMS for path in named_by(build / "bin" / name)})
    wanted = [*linked, *(packages()[name] for name in FOR_DEVELOPERS)]
    return sorted({requirement(package) for package in wanted})


def describe(tree: Path, version: str, depends: list[str]) -> None:
    """Adds the info/ folder that makes it a package."""
    files = sorted(path for path in tree.rglob("*") if path.is_file())
    paths = [
        {
            "_path": str(path.relative_to(tree)),
            "path_type": "hardlink",
            "sha256": hashlib.sha256(path.read_bytes()).hexdigest(),
            "size_in_bytes": path.stat().st_size,
        }
        for path in files
    ]
    index = {
        "name": "stretto",
        "version": version,
        "build": BUILD_STRING,
        "build_number": 0,
        "depends": ["__glibc >=2.28", *depends],
        "license": "Apache-2.0",
        "subdir": "linux-64",
        "timestamp": int(time.time() * 1000),
    }
    info = tree / "info"
    info.mkdir()
    (info / "index.json").write_text(json.dumps(index, indent=1))
    (info / "paths.json").write_text(json.dumps({"paths": paths, "paths_version": 1}, indent=1))
    (info / "files").write_text("".join(f"{entry['_path']}\n" for entry in paths))
