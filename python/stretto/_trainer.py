"""Puts a `transformers.Trainer` on Stretto. Its accelerator shards, and this adds recovery."""

import functools
from typing import Any, TypeVar

from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from ._errors import UsageError
from ._hooks import Function, override
from ._libraries import engine_of, expect_methods, join_on, take_options, wrap_once
from ._recovery import Recovery
from ._replay import Position, Replayed

Trainer = TypeVar("Trainer")

_RUN_EPOCH = ["epoch", "train_dataloader", "steps_in_epoch", "num_update_steps_per_epoch"]
_RUN_EPOCH += ["resume_from_checkpoint", "epochs_trained", "steps_trained_in_current_epoch"]
_METHODS = {
    "_run_epoch": _RUN_EPOCH,
    "_maybe_log_save_evaluate": [],
    "_load_rng_state": [],
    "_load_from_checkpoint": [],
    "_load_optimizer_and_scheduler": [],
    "get_resumed_dataloader": [],
    "create_accelerator_and_postprocess": [],
}
# What lasts from one step to the next. Those from `_step` on are TRL's.
_ATTRIBUTES = """_tr_loss _total_loss_scalar _globalstep_last_logged _initial_global_step
    current_flos _step _buffered_inputs _metrics _total_train_tokens""".split()  # noqa: SIM905
# Of TrainerState, those that follow from the ranks.
_OF_THE_JOB = {"is_local_process_zero", "is_world_process_zero", "max_steps", "num_train_epochs"}
_SNAPSHOT = "a snapshot"


def wrap_trainer(trainer: Trainer, **options: Any) -> Trainer:
    """Has a `transformers.Trainer` or a subclass, such as TRL's, shard its model and recover from
    failures. It is changed in place. `options` are those of `wrap`, without a pipeline.

    Given the class itself, it returns one whose trainers are wrapped. Those never move the whole
    model to a rank's device, as a Trainer does when it is made.
    """
    from .accelerate import Accelerator

    own: Any = trainer
    if isinstance(trainer, type):
        return _wrapping_class(own, options)  # type: ignore[no-any-return]
    chosen = take_options(options)
    if options:
        raise UsageError(f"wrap_trainer has no option {next(iter(options))!r}")
    if not hasattr(own, "accelerator") or not hasattr(own, "args"):
        raise UsageError(f"wrap_trainer takes a Trainer, not a {type(own).__name__}")
    if isinstance(own.accelerator, Accelerator):
        raise UsageError("this trainer is wrapped already")
    expect_methods("transformers", own, _METHODS)
    if own.args.n_gpu > 1:
        raise UsageError("each rank has one GPU: start the script with `stretto run` or torchrun")
    if own.args.device.type == "cpu" and own.args.world_size < join_on(own.args.device).size:
        _set_up_for_cpus(own)

    def change_accelerator(make: Function) -> None:
        make()
        own.accelerator.__class__ = Accelerator
        own.accelerator._take(chosen)

    change_accelerator(lambda: None)
    # Each trial of a search for hyperparameters has a new one.
    override(own, "create_accelerator_and_postprocess", change_accelerator)

    # `train` makes a new model by model_init, which the accelerator then wraps.
    if own.model_init is None:
        wrap_once(own.model, chosen, [own.optimizer] if own.optimizer else [])
    if isinstance(reference := getattr(own, "ref_model", None), nn.Module):
        layout = chosen.keys() & {"sharding", "shard_group", "units", "precision", "memory"}
        wrap_once(reference.requires_grad_(False), {name: chosen[name] for name in layout})
    _Training(own)
    return trainer


def _wrapping_class(base: Any, options: dict[str, Any]) -> Any:
    expect_methods("transformers", base, {"_move_model_to_device": []})

    @functools.wraps(base.__init__)
    def initialise(trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        base.__init__(trainer, *args, **kwargs)
        wrap_trainer(trainer, **options)

    methods = {"__init__": initialise, "_move_model_to_device": lambda *_, **__: None}
    return type(base.__name__, (base,), methods)


def _set_up_for_cpus(trainer: Any) -> None:
    """Without `use_cpu`, each rank has taken itself for the whole job."""
    args = trainer.args
    if hasattr(args, "generation_batch_size"):
        raise UsageError(f"on CPUs, give {type(args).__name__} use_cpu=True")
    args.use_cpu = True
    del args._setup_devices
    args._setup_devices  # noqa: B018  It is a cached property.
    trainer.create_accelerator_and_postprocess()
    trainer.state.is_local_process_zero = trainer.is_local_process_zero()
    trainer.state.is_world_process_zero = trainer.is_world_process_zero()


class _Training:
    """Takes snapshots once a step has been logged, evaluated and saved, or an epoch has ended."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._recovery: Recovery | None = None
        self._source: object = None
        self._saved: dict[str, Any] | None = None
        override(trainer, "train", self._train)
        override(trainer, "_run_epoch", self._run_epoch)
        override(trainer, "_maybe_log_save_evaluate", self._after_step)
        override(trainer, "get_resumed_dataloader", self._skip)
        override(trainer, "_load_rng_state", self._load_generators)

    def _train(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            self._end()

    def _begin(self, loader: Any, checkpoint: str | None, steps_per_epoch: int) -> None:
        self._end()
        trainer = self._trainer
        self._source, self._loader = loader, Replayed(loader, trainer.args.process_index)
        reference = getattr(trainer, "ref_model", None)
        models = [trainer.model, reference] if isinstance(reference, nn.Module) else [trainer.model]
        self._recovery = Recovery(models, self._describe)
        self._saved = self._recovery.restore()
        if self._saved is not None and self._saved["step"] < trainer.state.global_step:
            # The script has resumed from a checkpoint that is newer.
            self._saved = None
            trainer._load_from_checkpoint(checkpoint)
            trainer._load_optimizer_and_scheduler(checkpoint)
        elif self._saved is not None:
            self._load(self._saved)
            self._fit_to_ranks(self._saved, steps_per_epoch)
        self._last_step = trainer.state.global_step

    def _end(self) -> None:
        if self._recovery is not None:
            self._recovery.close()
        self._recovery = self._source = None

    def _run_epoch(self, original: Function, /, **arguments: Any) -> None:
        if arguments["train_dataloader"] is not self._source:
            names = "train_dataloader", "resume_from_checkpoint", "num_update_steps_per_epoch"
            self._begin(*(arguments[name] for name in names))
        self._epoch, self._batches = arguments["epoch"], arguments["steps_in_epoch"]
        self._is_between_epochs = False
        self._loader.latest = None
        if self._saved is not None:
            if self._epoch < self._saved["epoch"]:
                return
            position, self._saved = self._saved["position"], None
            self._loader.resume(position)
            arguments |= {
                "resume_from_checkpoint": _SNAPSHOT,
                "epochs_trained": self._epoch,
                "steps_trained_in_current_epoch": position.done,
            }
        self._is_recovering = arguments["resume_from_checkpoint"] is _SNAPSHOT
        original(**arguments | {"train_dataloader": self._loader})
        self._is_between_epochs = True
        if not self._trainer.control.should_training_stop:
            self._step()

    def _skip(self, original: Function, loader: Replayed, batches: int) -> Any:
        if self._is_recovering:
            return loader
        # A subclass has its own way, and the next snapshot is then at the end of the epoch.
        if original.__module__ != "transformers.trainer":
            return original(loader.original, batches)
        loader.resume(Position(batches))
        return loader

    def _load_generators(self, original: Function, checkpoint: str | None) -> None:
        if checkpoint is not _SNAPSHOT:
            original(checkpoint)

    def _after_step(self, original: Function, /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        control = self._trainer.control
        if self._recovery is None or control.should_training_stop or control.should_epoch_stop:
            return
        if self._trainer.state.global_step > self._last_step:
            self._last_step = self._trainer.state.global_step
            if self._loader.latest and self._loader.latest.done < self._batches:
                self._step()

    def _step(self) -> None:
        assert self._recovery is not None
        self._recovery.step()

    def _samples(self) -> int:
        """In one batch of every rank."""
        args = self._trainer.args
        return int(args.train_batch_size * engine_of(self._trainer.model).world.size)

    def _stateful(self) -> list[Any]:
        trainer = self._trainer
        return [x for x in (trainer.lr_scheduler, trainer.accelerator.scaler) if x is not None]

    def _callbacks(self) -> list[Any]:
        return [
            each for each in self._trainer.callback_handler.callbacks if hasattr(each, "from_state")
        ]

    def _describe(self) -> dict[str, Any]:
        trainer, loader = self._trainer, self._loader
        running = None if self._is_between_epochs else loader.latest
        return {
            "step": trainer.state.global_step,
            "steps": trainer.state.max_steps,
            "epoch": self._epoch + self._is_between_epochs,
            "position": running.position() if running else loader.next_pass(),
            "samples": self._samples(),
            "state": {k: x for k, x in vars(trainer.state).items() if k not in _OF_THE_JOB},
            "attributes": {k: x for k, x in vars(trainer).items() if k in _ATTRIBUTES},
            "stateful": [each.state_dict() for each in self._stateful()],
            "callbacks": [each.state().get("attributes", {}) for each in self._callbacks()],
        }

    def _load(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        vars(trainer.state).update(saved["state"])
        vars(trainer).update(saved["attributes"])
        for each, state in zip(self._stateful(), saved["stateful"], strict=True):
            each.load_state_dict(state)
        for each, attributes in zip(self._callbacks(), saved["callbacks"], strict=True):
            vars(each).update(attributes)
        trainer.args.ignore_data_skip = False

    def _fit_to_ranks(self, saved: dict[str, Any], steps_per_epoch: int) -> None:
        """On fewer ranks, it goes back to the last whole step that skips no sample. If epochs then
        have more steps, the counter and the schedule move to the same share of the run."""
        trainer, accumulated = self._trainer, self._trainer.args.gradient_accumulation_steps
        if saved["samples"] != self._samples():
            done = saved["position"].done * saved["samples"] // self._samples()
            saved["position"].done = done - done % accumulated
        if saved["steps"] == trainer.state.max_steps:
            return
        step = saved["epoch"] * steps_per_epoch + saved["position"].done // accumulated
        for name in ("_globalstep_last_logged", "_initial_global_step"):
            vars(trainer)[name] += step - saved["step"]
        trainer.state.global_step = step
        if trainer._created_lr_scheduler and isinstance(trainer.lr_scheduler, LambdaLR):
            trainer.lr_scheduler.last_epoch = step - 1
            trainer.lr_scheduler.step()
