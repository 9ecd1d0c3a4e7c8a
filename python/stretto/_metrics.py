"""Curves for TensorBoard, and timelines for Perfetto."""

import os
from collections.abc import Mapping
from typing import SupportsFloat

from torch import Tensor

from _stretto import _native

from ._engine import Engine
from ._world import World, as_number, join


class SummaryWriter:
    """Every rank makes one, and the first writes. What is added is in the file at once.

    What earlier writers put in the folder at `first_step` or later is dropped, so that curves do
    not double back after a resume.
    """

    def __init__(
        self, folder: str | os.PathLike[str], first_step: int = 0, *, world: World | None = None
    ) -> None:
        self._native = _native.SummaryWriter.open((world or join())._native, folder, first_step)

    def add_scalar(self, tag: str, value: SupportsFloat, step: int) -> None:
        self._native.add_scalar(tag, as_number(value), step)

    def add_scalars(self, tag: str, curves: Mapping[str, SupportsFloat], step: int) -> None:
        """Several curves in one chart."""
        self._native.add_scalars(tag, {name: as_number(x) for name, x in curves.items()}, step)

    def add_text(self, tag: str, markdown: str, step: int) -> None:
        self._native.add_text(tag, markdown, step)

    def add_histogram(self, tag: str, values: Tensor, step: int) -> None:
        self._native.add_histogram(tag, values, step)

    def add_parameter_histograms(self, tag: str, engine: Engine, step: int) -> None:
        """One for each parameter, tagged "TAG/NAME". Every rank calls it, between steps."""
        self._native.add_parameter_histograms(tag, engine._native, step)

    def export_scalars(self, file: str | os.PathLike[str]) -> None:
        """Writes the folder's scalars as JSON."""
        self._native.export_scalars(file)


class Trace:
    """Records what each rank computes, sends and waits for. A process has one at a time."""

    def __init__(self, *, world: World | None = None) -> None:
        self._native = _native.Trace((world or join())._native)

    def save(self, file: str | os.PathLike[str]) -> None:
        """Ends it. Every rank calls it, and the first writes one timeline of all."""
        self._native.save(file)
