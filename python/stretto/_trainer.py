"""Puts a `transformers.Trainer` on Stretto. Its accelerator shards, and this adds recovery."""

from typing import Any, TypeVar

from torch import nn

from ._errors import UsageError
from ._hooks import Function, override
from ._libraries import engine_of, expect_methods, join_on, take_options, wrap_once
from ._recovery import Recovery
from ._replay import Position, Replayed

Trainer = TypeVar("Trainer")

_RUN_EPOCH = ["epoch", "train_dataloader", "steps_in_epoch", "resume_from_checkpoint"]
_METHODS = {
    "_run_epoch": [*_RUN_EPOCH, "epochs_trained", "steps_trained_in_current_epoch"],
    "_maybe_log_save_evaluate": [],
    "_load_rng_state": [],
    "get_resumed_dataloader": [],
    "create_accelerator_and_postprocess": [],
}
# What lasts from one step to the next. Those from `_step` on are TRL's.
_ATTRIBUTES = """_tr_loss _total_loss_scalar _globalstep_last_logged current_flos _step
    _buffered_inputs _metrics _total_train_tokens""".split()  # noqa: SIM905
# Of TrainerState, those that follow from the ranks.
_OF_THE_JOB = {"is_local_process_zero", "is_world_process_zero", "max_steps", "num_train_epochs"}
_SNAPSHOT = "a snapshot"


def wrap_trainer(trainer: Trainer, **options: Any) -> Trainer:
    """Has a `transformers.Trainer` or a subclass, such as TRL's, shard its model and recover from
    failures. It is changed in place. `options` are those of `wrap`, without a pipeline.
    """
    from .accelerate import Accelerator

    own: Any = trainer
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
    own.accelerator.__class__ = Accelerator
    own.accelerator._take(chosen)

    # `train` makes a new model by model_init, which the accelerator then wraps.
    if own.model_init is None:
        wrap_once(own.model, chosen, [own.optimizer] if own.optimizer else [])
    if isinstance(reference := getattr(own, "ref_model", None), nn.Module):
        layout = chosen.keys() & {"sharding", "shard_group", "units", "precision"}
        wrap_once(reference.requires_grad_(False), {name: chosen[name] for name in layout})
    _Training(own)
    return trainer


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

    def _begin(self, loader: Any) -> None:
        self._end()
        trainer = self._trainer
        self._source, self._loader = loader, Replayed(loader, trainer.args.process_index)
        reference = getattr(trainer, "ref_model", None)
        models = [trainer.model, reference] if isinstance(reference, nn.Module) else [trainer.model]
        self._recovery = Recovery(models, self._describe)
        self._saved = self._recovery.restore()
        if self._saved is not None:
            self._load(self._saved)
        self._last_step = trainer.state.global_step

    def _end(self) -> None:
        if self._recovery is not None:
            self._recovery.close()
        self._recovery = self._source = None

    def _run_epoch(self, original: Function, /, **arguments: Any) -> None:
        if arguments["train_dataloader"] is not self._source:
            self._begin(arguments["train_dataloader"])
        self._epoch, self._batches = arguments["epoch"], arguments["steps_in_epoch"]
        self._is_between_epochs = False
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

    def _skip(self, _: Function, loader: Replayed, batches: int) -> Replayed:
        if not self._is_recovering:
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
            if self._loader.position().done < self._batches:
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
        return {
            "epoch": self._epoch + self._is_between_epochs,
            "position": loader.next_pass() if self._is_between_epochs else loader.position(),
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
        if saved["samples"] != self._samples():
            # On fewer ranks, it goes back to the last whole step that skips no sample.
            done = saved["position"].done * saved["samples"] // self._samples()
            saved["position"].done = done - done % trainer.args.gradient_accumulation_steps
