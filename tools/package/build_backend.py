"""How pip builds Stretto.

For a PyTorch from PyPI, `./dev` fetches a compiler and the libraries, and the wheel carries those
that it needs. For conda's PyTorch, or with `-Ctoolchain=system`, CMake uses what is installed.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from scikit_build_core import build as with_cmake
from scikit_build_core.build import build_editable, build_sdist, get_requires_for_build_editable

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_wheel",
]

ROOT = Path(__file__).resolve().parents[2]
Settings = dict[str, str | list[str]]


def installed_torch() -> Path | None:
    """pip hides what is installed from a build, by these two variables."""
    variables = os.environ | {"PYTHONPATH": "", "PYTHONNOUSERSITE": ""}
    code = "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    found = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True)
    return None if found.returncode else Path(os.fsdecode(found.stdout.strip()))


def settings_for_cmake(config_settings: Settings | None) -> Settings | None:
    """None if the build is to fetch its own toolchain."""
    settings = dict(config_settings or {})
    torch = installed_torch()
    is_condas = torch is not None and not (torch / "include/ATen").is_dir()
    return settings if settings.pop("toolchain", None) == "system" or is_condas else None


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    if (settings := settings_for_cmake(config_settings)) is not None:
        return with_cmake.get_requires_for_build_wheel(settings)
    return ["py-rattler<0.31"] + ([] if installed_torch() else ["torch>=2.11"])


def build_wheel(
    wheel_directory: str,
    config_settings: Settings | None = None,
    metadata_directory: str | None = None,
) -> str:
    if (settings := settings_for_cmake(config_settings)) is not None:
        return with_cmake.build_wheel(wheel_directory, settings, metadata_directory)
    variables = os.environ | {"STRETTO_ENV": "wheel", "STRETTO_PYTHON": sys.executable}
    with tempfile.TemporaryDirectory() as out:
        subprocess.run(["bash", ROOT / "dev", "package", "--out", out], env=variables, check=True)
        (wheel,) = Path(out).iterdir()
        shutil.move(wheel, Path(wheel_directory, wheel.name))
    return wheel.name
