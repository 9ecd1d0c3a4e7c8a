"""The check that the folders depend on each other one way."""

import subprocess

from layers import layer_faults


def faults_of(root, files):
    for name, includes in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("".join(f"#include {header}\n" for header in includes))
    return layer_faults(root, [root / name for name in files])


def test_a_layer_includes_only_those_below_it(tmp_path):
    files = {
        "stretto/actors/a.hpp": ['"stretto/launch/b.hpp"'],
        "stretto/launch/b.hpp": ["<ATen/ATen.h>"],
        "stretto/training/c.cpp": ['"apps/train/d.hpp"', "<torch/torch.h>"],
    }
    assert faults_of(tmp_path, files) == [
        "stretto/launch/b.hpp: stretto/launch/ may not include LibTorch",
        "stretto/training/c.cpp: stretto/training/ may not include apps/train/d.hpp",
    ]


def test_folders_do_not_include_each_other(tmp_path):
    files = {
        "apps/one/a.hpp": ['"apps/two/b.hpp"'],
        "apps/two/c.cpp": ['"apps/one/a.hpp"'],
    }
    [fault] = faults_of(tmp_path, files)
    assert "apps/one/ includes apps/two/" in fault


def test_only_a_leaf_has_many_files(tmp_path):
    files = {f"apps/one/{number}.cpp": [] for number in range(16)}
    assert faults_of(tmp_path, files) == []
    [fault] = faults_of(tmp_path, files | {"apps/one/inner/a.cpp": []})
    assert "apps/one/ has subfolders, and 16 loose files" in fault


def test_the_command_loads_neither_libtorch_nor_ucx(stretto):
    libraries = subprocess.run(["ldd", stretto], capture_output=True, text=True, check=True).stdout
    assert "libfmt" in libraries
    assert not [name for name in ("libtorch", "libc10", "libuc") if name in libraries]
