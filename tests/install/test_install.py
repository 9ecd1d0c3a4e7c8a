"""Stretto as its users get it: from `./dev package`, or from a git URL."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
README_EXAMPLE = ROOT / "examples/first_trainer.cpp"


def succeed(*words, **options):
    result = subprocess.run(words, capture_output=True, text=True, timeout=900, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def dist(stretto, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    succeed(sys.executable, ROOT / "tools/package/pack.py", "package", "--out", folder)
    yield folder
    shutil.rmtree(folder)


def unpack(dist, pattern, folder, *flags):
    (archive,) = dist.glob(pattern)
    folder.mkdir()
    succeed("tar", "-xf", archive, "-C", folder, *flags)
    return folder


def configure(folder, *flags):
    project = shutil.copytree(HERE / "project", folder / "project")
    shutil.copy(README_EXAMPLE, project)
    # As in the manual, no compiler is named, so CMake takes the system's if there is one.
    succeed("cmake", project, "-B", folder / "build", "-GNinja", *flags)
    return folder / "build"


def test_a_project_builds_the_readmes_example_and_its_tests_on_the_conda_package(dist, tmp_path):
    prefix = unpack(dist, "stretto-*.tar.bz2", tmp_path / "a prefix")
    headers = {path.name: path.read_text() for path in (prefix / "include").rglob("*.hpp")}
    assert not {"node.hpp", "coordinator.hpp", "collectives.hpp"} & headers.keys()
    assert not any(word in text for text in headers.values() for word in ("boost/asio", "<ucp/"))
    for path in prefix.rglob("*.cmake"):
        assert str(ROOT) not in path.read_text() and sys.prefix not in path.read_text()
    depends = json.loads((prefix / "info/index.json").read_text())["depends"]
    assert {"libtorch", "ucx", "libstdcxx"} <= {line.split()[0] for line in depends}
    # Those that it depends on, as conda would put them beside it.
    for library in Path(sys.prefix, "lib").glob("*.so*"):
        (prefix / "lib" / library.name).symlink_to(library)
    (prefix / "lib/ucx").symlink_to(Path(sys.prefix, "lib/ucx"))

    build = configure(tmp_path, f"-Dstretto_ROOT={prefix}", "-DCMAKE_CXX_COMPILER_LAUNCHER=ccache")
    succeed("cmake", "--build", build, env=os.environ | {"CCACHE_BASEDIR": str(tmp_path)})
    output = succeed(prefix / "bin/stretto", "run", "-n2", "--", build / "readme")
    assert float(re.findall(r"loss (\S+)", output)[-1]) < 0.05
    assert "[  PASSED  ] 1 test." in succeed(build / "trainer_test")
    assert str(prefix / "bin/stretto").encode() in (build / "trainer_test").read_bytes()


def test_the_tarball_trains_on_nothing_but_glibc(dist, tmp_path):
    tree = unpack(dist, "stretto-*.tar.gz", tmp_path / "my tööls", "--strip-components=1")
    variables = {"LD_DEBUG": "libs", "LD_DEBUG_OUTPUT": str(tmp_path / "loader")}
    flags = ["-n2", "--model=gpt2-tiny", "--steps=3", "--seq-len=32", "--global-batch=8"]
    flags += [f"--data={ROOT / 'LICENSE'}", "--out=run"]
    succeed(tree / "bin/stretto", "train", *flags, cwd=tmp_path, env=variables)
    assert (tmp_path / "run/model/model.safetensors").exists()
    succeed(tree / "bin/stretto", "demo", "--steps=40", cwd=tmp_path, env=variables)

    said = "".join(path.read_text() for path in tmp_path.glob("loader.*"))
    loaded = {Path(path).resolve() for path in re.findall(r"calling init: (/.*)", said)}
    assert tree / "lib/ucx/libuct_cma.so.0" in loaded
    outside = {path for path in loaded if not path.is_relative_to(tree)}
    assert not any(path.is_relative_to(sys.prefix) for path in outside)
    assert not any(path.name.startswith(("libstdc++", "libgcc", "libgomp")) for path in outside)
    shutil.rmtree(tree)


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    """A repository of the working tree."""
    origin = tmp_path_factory.mktemp("origin")
    for name in ("apps", "bench", "cmake", "examples", "python", "stretto", "tests", "tools"):
        shutil.copytree(ROOT / name, origin / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("CMakeLists.txt", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, origin)
    git = ["git", "-C", origin, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init", "--initial-branch=main"], ["add", "."], ["commit", "--message=All"]):
        succeed(*git, *words, env={"PATH": os.environ["PATH"]})
    return origin


def test_a_project_fetches_it_from_a_git_url(origin, tmp_path):
    """Building all of Stretto again would take minutes, so this compiles the project's own file."""
    build = configure(
        tmp_path, f"-DSTRETTO_URL=file://{origin}", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"
    )
    commands = json.loads((build / "compile_commands.json").read_text())
    (own,) = (each for each in commands if each["file"].endswith(README_EXAMPLE.name))
    assert "-Wall" not in own["command"] and "pch" not in own["command"]
    succeed("sh", "-c", own["command"] + " -fsyntax-only", cwd=own["directory"])


def expect_pip_to_install(folder, *arguments, **variables):
    """Into a virtual environment that sees this one's PyTorch. Returns its command."""
    python, command = (folder / "a venv/bin" / name for name in ("python", "stretto"))
    succeed(
        sys.executable, "-m", "venv", "--without-pip", "--system-site-packages", folder / "a venv"
    )
    succeed(
        python,
        "-m",
        "pip",
        "install",
        "--no-index",
        *arguments,
        env=os.environ | {"PYTHONPATH": ""} | variables,
    )
    example = ROOT / "examples/python/first_trainer.py"
    output = succeed(command, "run", "-n2", "--", python, example, cwd=folder, env={})
    assert float(re.findall(r"loss (\S+)", output)[-1]) < 0.05
    assert (folder / "model.pt").exists()
    script = [python, ROOT / "tests/backend/plain_script.py", "ddp"]
    assert succeed(command, "run", "-n2", "--", *script, env={}).count("ddp matches") == 2
    (metadata,) = folder.glob("a venv/lib/*/site-packages/stretto-*.dist-info")
    assert metadata.stem.removeprefix("stretto-") in succeed(command, "--version")
    return command


def test_pip_installs_the_wheel(dist, tmp_path):
    command = expect_pip_to_install(tmp_path, *dist.glob("stretto-*.whl"))
    # Under their usual names they would stand in for those of Python's ssl module.
    carried = [path.name for path in tmp_path.glob("a venv/lib/*/site-packages/_stretto/lib/*")]
    assert "libssl-stretto.so.3" in carried and not {"libssl.so.3", "libcrypto.so.3"} & {*carried}
    # The loader would share these between it and the libstdc++ that PyTorch has loaded.
    (own,) = tmp_path.glob("a venv/lib/*/site-packages/_stretto/lib/libstdc++-stretto.*")
    assert " UNIQUE " not in succeed("readelf", "--dyn-syms", "--wide", own)
    # As if it were in the conda environment itself.
    for library in Path(sys.prefix, "lib").glob("*.so*"):
        (tmp_path / "a venv/lib" / library.name).symlink_to(library)
    succeed(command, "demo", "--steps=40", cwd=tmp_path, env={})


def test_pip_builds_it_from_a_git_url(origin, tmp_path):
    """With the flags and relative paths of this build, so that ccache has every object."""
    _, *flags = Path(os.environ["STRETTO_BUILD_DIR"], "setup").read_text().split()
    settings = ["-Cbuild-dir=build", *(f"-Ccmake.args={flag}" for flag in flags)]
    source = f"git+file://{origin}"
    folders = {"TMPDIR": str(tmp_path), "CCACHE_BASEDIR": str(tmp_path)}
    expect_pip_to_install(tmp_path, "--no-build-isolation", *settings, source, **folders)


def test_the_programs_need_no_python(stretto):
    for program in Path(stretto).parent.iterdir():
        assert "python" not in succeed("patchelf", "--print-needed", program)
