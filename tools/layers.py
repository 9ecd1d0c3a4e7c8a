"""Checks that the folders depend on each other one way only."""

import re
from collections import defaultdict
from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

# Each layer may include only itself and those before it.
LAYERS = [
    "stretto/runtime",
    "stretto/transports",
    "stretto/launch",
    "stretto/actors",
    "stretto/tensors",
    "stretto/strategies",
    "stretto/training",
    "stretto/testing",
    "apps",
]
TORCH_FREE_LAYERS = LAYERS[:4]
MAX_LOOSE_FILES = 15
PROJECT_INCLUDE = re.compile(r'^#include [<"]((?:stretto|apps)/[^">]+)', re.M)
TORCH_INCLUDE = re.compile(r"^#include <(?:torch|ATen|c10)/", re.M)


def layer_of(path: Path) -> str | None:
    """The header stretto/testing.hpp belongs to the folder of its name."""
    return next((layer for layer in LAYERS if path.with_suffix("").is_relative_to(layer)), None)


def folder_of(path: Path, layer: str) -> Path:
    return path.parent if path.is_relative_to(layer) else Path(layer)


def layer_faults(root: Path, files: Iterable[Path]) -> list[str]:
    faults = []
    included: dict[Path, set[Path]] = defaultdict(set)
    loose: dict[Path, int] = defaultdict(int)
    for path in (file.relative_to(root) for file in files):
        if (layer := layer_of(path)) is None:
            continue
        text, folder = (root / path).read_text(), folder_of(path, layer)
        loose[folder] += 1
        if layer in TORCH_FREE_LAYERS and TORCH_INCLUDE.search(text):
            faults.append(f"{path}: {layer}/ may not include LibTorch")
        for header in map(Path, PROJECT_INCLUDE.findall(text)):
            other = layer_of(header)
            if other is None or LAYERS.index(other) > LAYERS.index(layer):
                faults.append(f"{path}: {layer}/ may not include {header}")
            elif folder_of(header, other) != folder:
                included[folder].add(folder_of(header, other))
    try:
        TopologicalSorter(included).prepare()
    except CycleError as cycle:
        ring = " includes ".join(f"{folder}/" for folder in reversed(cycle.args[1]))
        faults.append(f"folders may not include each other, but {ring}")
    return faults + [
        f"{folder}/ has subfolders, and {count} loose files; at most {MAX_LOOSE_FILES} may stay"
        for folder, count in loose.items()
        if count > MAX_LOOSE_FILES and any(other.parent == folder for other in loose)
    ]
