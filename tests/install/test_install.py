"""An installed Stretto, as another project uses it."""

import shutil
import subprocess
from pathlib import Path

HERE = Path(__file__).parent


def succeed(*words):
    result = subprocess.run(words, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_project_tests_its_trainer_against_an_install_that_has_moved(stretto, tmp_path):
    succeed("cmake", "--install", Path(stretto).parents[1], "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "a prefix")
    assert {"stretto", "stretto-rank"} <= {path.name for path in (prefix / "bin").iterdir()}
    headers = {path.name: path.read_text() for path in (prefix / "include").rglob("*.hpp")}
    assert not {"node.hpp", "coordinator.hpp", "collectives.hpp"} & headers.keys()
    assert not any(word in text for text in headers.values() for word in ("boost/asio", "<ucp/"))
    assert not any(str(HERE.parents[1]) in path.read_text() for path in prefix.rglob("*.cmake"))

    project, build = shutil.copytree(HERE / "project", tmp_path / "project"), tmp_path / "build"
    compilers = ["-DCMAKE_C_COMPILER=clang", "-DCMAKE_CXX_COMPILER=clang++"]
    succeed("cmake", project, "-B", build, "-GNinja", *compilers, f"-DCMAKE_PREFIX_PATH={prefix}")
    succeed("cmake", "--build", build)
    assert "[  PASSED  ] 1 test." in succeed(build / "trainer_test")
    assert str(prefix / "bin/stretto").encode() in (build / "trainer_test").read_bytes()
