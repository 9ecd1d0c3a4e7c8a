"""Lightning and Fabric on Stretto.

trainer = lightning.Trainer(strategy=stretto.lightning.Strategy())
fabric = lightning.Fabric(strategy=stretto.lightning.FabricStrategy())
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from lightning.fabric import strategies as fabric_strategies
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.pytorch import strategies
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn
from torch.optim import Optimizer

from ._hooks import Function, override
from ._libraries import engine_of, expect_methods, is_launched, join_on, take_options, wrap_once
from ._overrides import adopt_if_wrapped
from ._recovery import Recovery
from ._replay import RandomState, Replayed


class _Launched(TorchElasticEnvironment):
    """The launcher says how many ranks there are, whatever `devices` and `num_nodes` say."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        pass


class _Ranks:
    """What both strategies change in Lightning's DDP."""

    parallel_devices: list[torch.device]
    local_rank: int
    global_rank: int
    world_size: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._options = take_options(kwargs)
        if is_launched():
            kwargs.setdefault("cluster_environment", _Launched())
        super().__init__(*args, **kwargs)
        if unknown := vars(self)["_ddp_kwargs"].keys() - {"find_unused_parameters"}:
            raise TypeError(f"{type(self).__name__} has no argument {min(unknown)!r}")

    @property
    def root_device(self) -> torch.device:
        devices = self.parallel_devices
        if devices[0].type == "cpu":
            return devices[0]
        if self.local_rank < len(devices):
            return devices[self.local_rank]
        return torch.device(devices[0].type, self.local_rank)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def _wrap(self, model: nn.Module) -> None:
        join_on(self.root_device)
        wrap_once(model, self._options)


class FabricStrategy(_Ranks, fabric_strategies.DDPStrategy):
    """For `Fabric(strategy=...)`. It takes the options of `stretto.wrap`, and of DDPStrategy those
    that start the ranks."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._backward_sync_control = _SyncControl()

    def setup_module(self, module: nn.Module) -> nn.Module:
        self._wrap(module)
        return module

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        adopt_if_wrapped(optimizer)
        return optimizer


class _SyncControl:
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        return engine_of(module).no_sync() if enabled else nullcontext()


class Strategy(_Ranks, strategies.DDPStrategy):
    """For `Trainer(strategy=...)`. It takes the options of `stretto.wrap`, and of DDPStrategy those
    that start the ranks."""

    _fitting: "_Fitting | None" = None

    def setup(self, trainer: Any) -> None:
        self.accelerator.setup(trainer)
        if trainer.state.fn == TrainerFn.FITTING and self._layer_sync:
            self._layer_sync.apply(self.model)
        self.precision_plugin.convert_module(self.model)
        self._wrap(self.model)
        self.model_to_device()  # That only tells the module where it is.
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
            self._fitting = self._fitting or _Fitting(trainer)
        self.setup_precision_plugin()

    def process_dataloader(self, dataloader: Any) -> Any:
        is_training = self.lightning_module.trainer.training
        return Replayed(dataloader, self.global_rank) if is_training else dataloader

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with engine_of(self.model).no_sync():
            yield

    def teardown(self) -> None:
        """Unlike Lightning's own, it leaves the model and the optimizers in their shards."""
        for each in (self.cluster_environment, self.precision_plugin, self.accelerator):
            each.teardown()
        self.checkpoint_io.teardown()


class _Fitting:
    """Takes snapshots before the first batch after a step is fetched, when validation and
    schedulers are done. Lightning's own restart skips or repeats some of those. So a recovery
    starts the epoch afresh, with its hooks, and then puts the state in place."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._is_recovering = False
        expect_methods("lightning", self._loop, {"run": [], "on_iteration_done": []})
        of_epochs = dict.fromkeys(("on_run_start", "advance"), ("data_fetcher",))
        expect_methods("lightning", self._loop.epoch_loop, of_epochs)
        override(self._loop, "run", self._run)
        override(self._loop.epoch_loop, "on_run_start", self._start_epoch)
        override(self._loop.epoch_loop, "advance", self._advance)

    def _run(self, original: Function) -> None:
        self._recovery = Recovery([self._trainer.lightning_module], self._describe)
        try:
            saved = self._recovery.restore()
            self._is_recovering = saved is not None
            if self._is_recovering:
                progress = self._loop.epoch_progress
                counts = dict.fromkeys(vars(progress.total), saved["checkpoint"]["epoch"])
                progress.load_state_dict({"total": counts, "current": counts})
                self._forget_restart()
            self._last_step = self._trainer.global_step
            original()
        finally:
            self._recovery.close()

    def _forget_restart(self) -> None:
        for each in (self._loop, self._loop.epoch_loop, self._loop.epoch_loop.val_loop):
            each.on_iteration_done()

    def _advance(self, original: Function, data_fetcher: Any) -> None:
        if self._trainer.global_step > self._last_step:
            self._last_step = self._trainer.global_step
            self._recovery.step()
        original(data_fetcher)

    def _describe(self) -> dict[str, Any]:
        epoch_loop, passes = self._loop.epoch_loop, self._loop._combined_loader._iterator.iterators
        unused = self._loop._data_fetcher.fetched - epoch_loop.batch_progress.current.completed
        return {
            "checkpoint": self._trainer._checkpoint_connector.dump_checkpoint(weights_only=False),
            "loop": epoch_loop.state_dict(),
            "metrics": dict(self._trainer.callback_metrics),
            "positions": [each.position(unused) for each in passes],
        }

    def _start_epoch(self, original: Function, data_fetcher: Any) -> None:
        if not self._is_recovering:
            original(data_fetcher)
            return
        self._is_recovering = False
        saved = self._recovery.restore_again()
        generators = RandomState()
        self._load(saved["checkpoint"])
        self._trainer.callback_metrics.update(saved["metrics"])
        self._loop.epoch_loop.load_state_dict(saved["loop"])
        loaders = self._loop._combined_loader.flattened
        for each, position in zip(loaders, saved["positions"], strict=True):
            each.resume(position)
        iter(data_fetcher)
        original(data_fetcher)
        self._forget_restart()
        generators.restore()
        self._last_step = self._trainer.global_step

    def _load(self, checkpoint: dict[str, Any]) -> None:
        # The logger has made a new folder, in which the best checkpoint would be forgotten.
        for each in self._trainer.checkpoint_callbacks:
            if isinstance(each, ModelCheckpoint):
                each.dirpath = checkpoint["callbacks"][each.state_key]["dirpath"]
        connector = self._trainer._checkpoint_connector
        connector._loaded_checkpoint = checkpoint
        self._trainer.lightning_module.on_load_checkpoint(checkpoint)
        connector.restore_datamodule()
        connector.restore_callbacks()
        connector.restore_precision_plugin_state()
        connector.restore_lr_schedulers()
        connector._loaded_checkpoint = {}
