"""Accelerate on Stretto.

from stretto.accelerate import Accelerator
"""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import accelerate
import torch
from torch import nn
from torch.optim import Optimizer

from ._errors import UsageError
from ._hooks import is_marked
from ._libraries import engine_of, expect_methods, join_on, take_options, wrap_once
from ._overrides import adopt_if_wrapped

expect_methods("accelerate", accelerate.Accelerator, {"prepare_model": ["evaluation_mode"]})


class Accelerator(accelerate.Accelerator):
    """Accelerate's class, which shards the models that it prepares. Beside its own arguments, it
    takes the options of `stretto.wrap`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = take_options(kwargs)
        # Or Accelerate would take each CPU rank for a job of its own.
        if not torch.cuda.is_available() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            kwargs["cpu"] = True
        super().__init__(*args, **kwargs)
        self._take(options)

    def _take(self, options: dict[str, Any]) -> None:
        if self.distributed_type.value not in ("NO", "MULTI_CPU", "MULTI_GPU"):
            raise UsageError(
                f"Accelerate is set to {self.distributed_type.value}, whose place Stretto takes: "
                "turn that off"
            )
        ranks = join_on(self.device).size
        if ranks != self.num_processes:
            raise UsageError(
                f"the job has {ranks} ranks, and Accelerate was set up for {self.num_processes}: "
                "on CPUs, give its first Accelerator or PartialState cpu=True"
            )
        self._options = options

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        optimizers = [_innermost(each) for each in args if isinstance(each, Optimizer)]
        for each in args:
            if isinstance(each, nn.Module):
                wrap_once(each, self._options, optimizers)
        return super().prepare(*args, **kwargs)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if not evaluation_mode:
            wrap_once(model, self._options)
        if is_marked(model):
            device_placement = False
        # That adds autocast and torch.compile, but no DDP.
        return super().prepare_model(model, device_placement, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        adopt_if_wrapped(_innermost(optimizer))
        return super().prepare_optimizer(optimizer, device_placement=False)

    def wait_for_everyone(self) -> None:
        self._finish()
        super().wait_for_everyone()

    @contextmanager
    def join_uneven_inputs(
        self, joinables: Any, even_batches: bool | None = None
    ) -> Iterator[None]:
        if not self.distributed_type.value.startswith("MULTI_"):
            with super().join_uneven_inputs(joinables, even_batches):
                yield
            return
        samplers: list[Any] = [getattr(each, "batch_sampler", None) for each in self._dataloaders]
        before = [(each, each.even_batches) for each in samplers if hasattr(each, "even_batches")]
        if even_batches is not None and len(before) < len(samplers):
            warnings.warn("even_batches is only supported for map-style datasets", stacklevel=3)
        for sampler, was_even in before:
            sampler.even_batches = was_even if even_batches is None else even_batches
        try:
            yield
            self._finish()
        finally:
            for sampler, was_even in before:
                sampler.even_batches = was_even

    def _finish(self) -> None:
        for each in filter(is_marked, self._models):
            engine_of(each).finish()


def _innermost(optimizer: Optimizer) -> Optimizer:
    while isinstance(optimizer, accelerate.optimizer.AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer
