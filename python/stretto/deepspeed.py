"""Reads a DeepSpeed config.

options = stretto.deepspeed.options("ds_config.json")
optimizer = options.optimizer(model.parameters())
stretto.wrap(model, optimizer, **options)
"""

import json
import math
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ._errors import UsageError

_MOST_BYTES = 1 << 20
_BATCH = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_SHARDINGS = {0: "ddp", 1: "zero1", 2: "zero2", 3: "fsdp"}
# These tune DeepSpeed's buffers, logs and files, or how it rounds.
_OF_ZERO = """stage3_* *_bucket_size allgather_partitions overlap_comm reduce_scatter
    contiguous_gradients sub_group_size round_robin_gradients memory_efficient_linear
    ignore_unused_parameters zero_hpz_partition_size mics_hierarchical_params_gather
    *_persistence_threshold max_live_parameters max_reuse_distance gather_*_on_model_save
    offload_*.pin_memory offload_*.buffer_* offload_*.fast_init offload_*.ratio
    offload_*.nvme_path"""
_OTHERS = """steps_per_print wall_clock_breakdown dump_state memory_breakdown prescale_gradients
    gradient_predivide_factor communication_data_type sparse_gradients disable_allgather log_level
    zero_allow_untested_optimizer zero_force_ds_cpu_optimizer tensorboard.* wandb.* comet.*
    csv_monitor.* flops_profiler.* comms_logger.* aio.* checkpoint.* activation_checkpointing.*
    data_types.grad_accum_dtype fp16.* bf16.* optimizer.legacy_fusion"""
_MEANINGLESS = [*_OTHERS.split(), *(f"zero_optimization.{each}" for each in _OF_ZERO.split())]
# A feature that Stretto lacks may be named with one of these.
_OFF = (None, False, "none", "auto")
_USUAL = (("last_batch_iteration", -1), ("bias_correction", True))
_CHOOSES_KERNEL = ("torch_adam", "foreach", "fp32_optimizer_states")


class Options(dict[str, Any]):
    """The options of `stretto.wrap`. Its methods make the rest of what the config describes, and
    take the values that it leaves "auto" as arguments."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._unused: set[str] = set()
        self._keys = dict(_flattened(config))
        self._sections = {name: self._section(name) for name in ("optimizer", "scheduler")}
        self._batch = {key: self._take(key, int, None) for key in _BATCH if key in self._keys}
        stage = self._take("zero_optimization.stage", int, 0)
        if stage != "auto":
            if stage not in _SHARDINGS:
                raise UsageError(f"zero_optimization.stage is {stage}, and must be from 0 to 3")
            self["sharding"] = _SHARDINGS[stage]
        # That is DeepSpeed's default.
        if (clip := self._take("gradient_clipping", float, 1.0)) not in (0, "auto"):
            self["clip"] = clip
        halves = [x for x in ("fp16", "bf16") if self._take(f"{x}.enabled", bool, False) is True]
        if len(halves) > 1:
            raise UsageError("fp16.enabled and bf16.enabled cannot both be true")
        if halves:
            self["precision"] = halves[0]
        device = "zero_optimization.offload_optimizer.device"
        is_offloaded = self._take("zero_optimization.cpu_offload", bool, False) is True
        if self._keys.get(device) == "cpu":
            is_offloaded = bool(self._keys.pop(device))
        if is_offloaded:
            self["offload"] = True
        group = self._take("zero_optimization.mics_shard_size", int, -1)
        if group != "auto" and group > 0:
            self["shard_group"] = group
        self._name_the_rest()
        self._unused = {name for name, section in self._sections.items() if section}
        self._unused |= {"batch"} if set(self._batch.values()) - {"auto"} else set()

    def __del__(self) -> None:
        if self._unused:
            calls = ", ".join(f"options.{name}()" for name in sorted(self._unused))
            text = f"the DeepSpeed config has settings that take effect only through {calls}"
            warnings.warn(text, stacklevel=1)

    def _take(self, key: str, kind: type, default: Any) -> Any:
        value = self._keys.pop(key, default)
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if value == "auto" or (kind is bool and isinstance(value, bool)):
            return value
        if kind is not bool and is_number and math.isfinite(value) and value == kind(value):
            return kind(value)
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise UsageError(f'{key} is {value!r}, and must be {wanted}, or "auto"')

    def _section(self, name: str) -> dict[str, Any]:
        keys = [key for key in self._keys if key.startswith((f"{name}.type", f"{name}.params."))]
        section = {key.rpartition(".")[2]: self._keys.pop(key) for key in keys}
        known = _OPTIMIZERS if name == "optimizer" else _SCHEDULES
        if section and section.get("type") not in known:
            raise UsageError(
                f"{name}.type is {section.get('type')!r}, and Stretto reads only "
                f"{', '.join(known)}: remove the section, and make the {name} yourself"
            )
        return section

    def _name_the_rest(self) -> None:
        ignored = [x for x in self._keys if any(fnmatchcase(x, each) for each in _MEANINGLESS)]
        off = [x.removesuffix("enabled") for x, value in self._keys.items() if value is False]
        off = [each for each in off if each.endswith(".")]
        refused = [
            key
            for key, value in self._keys.items()
            if key not in ignored and value not in _OFF and not key.startswith(tuple(off))
        ]
        if refused:
            raise UsageError(f"Stretto has nothing like the config's {', '.join(refused)}")
        if ignored and os.environ.get("RANK", "0") == "0":
            text = f"these keys of the DeepSpeed config mean nothing here: {', '.join(ignored)}"
            warnings.warn(text, stacklevel=4)

    def _settings(self, name: str, given: Mapping[str, Any]) -> dict[str, Any]:
        if not self._sections[name]:
            raise UsageError(f"the config has no {name}")
        self._unused.discard(name)
        section = self._sections[name]
        own = {key: x for key, x in section.items() if (key, x) not in _USUAL}
        return _completed(own, given, f"{name}.params.")

    def optimizer(self, parameters: Iterable[Any], **auto: Any) -> Optimizer:
        settings = self._settings("optimizer", auto)
        kind = settings.pop("type")
        # DeepSpeed's Adam decays as AdamW does, and its own kernels have no decay by default.
        if settings.pop("adam_w_mode", True) and kind == "adam":
            kind = "adamw"
        if not settings.get("torch_adam"):
            settings.setdefault("weight_decay", 0)
        settings = {key: x for key, x in settings.items() if key not in _CHOOSES_KERNEL}
        if "betas" in settings:
            settings["betas"] = tuple(settings["betas"])
        try:
            return _OPTIMIZERS[kind](parameters, **settings)  # type: ignore[no-any-return]
        except TypeError as error:
            raise UsageError(f"optimizer.params does not fit: {error}") from None

    def scheduler(self, optimizer: Optimizer, **auto: Any) -> LRScheduler:
        """Step it after each step of the optimizer."""
        return _Warmup(optimizer, self._settings("scheduler", auto))

    def batch(self, ranks: int, **auto: int) -> tuple[int, int]:
        """The samples of a microbatch, and the microbatches of each rank in a step."""
        self._unused.discard("batch")
        if unknown := auto.keys() - _BATCH:
            raise UsageError(f"{min(unknown)} is none of {', '.join(_BATCH)}")
        known = {key: x for key, x in self._batch.items() if x != "auto"}
        # Any two give the third.
        sizes = _completed(known if len(known | auto) > 1 else self._batch, auto, "")
        total, micro, count = map(sizes.get, _BATCH)
        if total is None and micro is None:
            raise UsageError(f"the config gives neither {_BATCH[0]} nor {_BATCH[1]}")
        count = count or (total // (micro * ranks) if total and micro else 1)
        micro = micro or (total or 0) // (count * ranks)
        if min(micro, count) < 1 or total not in (None, micro * count * ranks):
            raise UsageError(f"{sizes} does not fit {ranks} ranks")
        return micro, count


def _completed(written: Mapping[str, Any], given: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    for key, value in written.items():
        if value == "auto" and key not in given:
            raise UsageError(f'{prefix}{key} is "auto": give it as an argument')
        other = given.get(key, value)
        if value != "auto" and value != (list(other) if isinstance(other, tuple) else other):
            raise UsageError(f"{prefix}{key} is {value} in the config, and the argument is {other}")
    return {**written, **given}


_OPTIMIZERS: dict[str, Any] = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "adagrad": torch.optim.Adagrad,
    "sgd": torch.optim.SGD,
}
_WARMUP = {"warmup_num_steps": 1000, "warmup_type": "log"}
_SCHEDULES: dict[str, dict[str, Any]] = {
    "warmuplr": _WARMUP | {"warmup_min_lr": 0, "warmup_max_lr": None},
    "warmupdecaylr": _WARMUP | {"warmup_min_lr": 0, "warmup_max_lr": 1e-3, "total_num_steps": 0},
    "warmupcosinelr": _WARMUP
    | {"warmup_min_ratio": 0, "cos_min_ratio": 1e-4, "total_num_steps": 0},
}


class _Warmup(LRScheduler):
    """DeepSpeed counts from -1, so its first step has the lowest rate, and its second that of 0."""

    def __init__(self, optimizer: Optimizer, settings: dict[str, Any]) -> None:
        self.kind = settings.pop("type")
        if unknown := settings.keys() - _SCHEDULES[self.kind].keys():
            raise UsageError(f"Stretto has nothing like scheduler.params.{min(unknown)}")
        self.settings = _SCHEDULES[self.kind] | settings
        if self.settings.get("total_num_steps") == 0:
            raise UsageError("scheduler.params needs total_num_steps")
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        return [self._rate(float(each), self.last_epoch - 1) for each in self.base_lrs]

    def _rate(self, base: float, step: int) -> float:
        settings = self.settings
        warmup = max(2, settings["warmup_num_steps"])
        rest = max(1, settings.get("total_num_steps", 0) - warmup)
        if settings["warmup_type"] == "linear":
            share = min(max(step, 0) / warmup, 1)
        else:
            share = min(math.log(max(step, 0) + 1, warmup), 1)
        if self.kind == "warmupcosinelr":
            low = settings["warmup_min_ratio"]
            if step >= warmup:
                low = settings["cos_min_ratio"]
                share = (1 + math.cos(math.pi * min(1, (step - warmup + 1) / rest))) / 2
            return float(base * (low + (1 - low) * share)) if step >= 0 else 0.0
        if self.kind == "warmupdecaylr" and step >= warmup:
            share = max(0, (settings["total_num_steps"] - step) / rest)
        low, high = settings["warmup_min_lr"], settings["warmup_max_lr"]
        return float(low + ((base if high is None else high) - low) * share)


def options(config: str | os.PathLike[str] | Mapping[str, Any]) -> Options:
    """What a DeepSpeed config asks for, from a JSON file or its contents.

    An "auto" option is left out, so that the trainer's own setting holds. Keys that mean nothing
    here are named in a warning, and any other that Stretto cannot follow is a UsageError.
    """
    if isinstance(config, Mapping):
        return Options(config)
    try:
        with Path(config).open("rb") as file:
            text = file.read(_MOST_BYTES + 1)
        if len(text) > _MOST_BYTES:
            raise ValueError("it has more than 1 MiB")
        contents = json.loads(_strict(text), object_pairs_hook=_without_repeats)
        if not isinstance(contents, dict):
            raise ValueError("it holds no object")
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"cannot read {os.fspath(config)!r} as JSON: {error}") from None
    return Options(contents)


def _strict(saved: bytes) -> str:
    """Blanks what DeepSpeed allows beyond JSON: comments, and commas that end a list."""

    def blank(pattern: str, text: str) -> str:
        string_or = rf'("(?:[^"\\]|\\.)*+"?)|{pattern}'
        return re.sub(string_or, lambda found: found[1] or re.sub(".", " ", found[0]), text)

    text = blank(r"(?://|#).*|/\*[\s\S]*?(?:\*/|\Z)", saved.decode(json.detect_encoding(saved)))
    return blank(r",(?=\s*+[]}])", text)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key.lower() in found:
            raise ValueError(f"it has the key {key!r} twice")
        found[key.lower()] = value
    return found


def _flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        key = prefix + {"bfloat16": "bf16"}.get(name.lower(), name.lower())
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{key}.")
        elif isinstance(value, str):
            word = value.strip().lower()
            is_value = re.fullmatch(r"true|false|-?(0|[1-9][0-9]*)(\.[0-9]+)?(e[-+]?[0-9]+)?", word)
            yield key, json.loads(word) if is_value else word
        elif value is not None:
            yield key, value
