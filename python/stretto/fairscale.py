"""FairScale's names, on Stretto's engine. Only the import changes.

Arguments that tune FairScale's buckets, streams and flattening are taken, and have no effect.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.optim import SGD, Optimizer

from ._errors import UsageError
from ._hooks import is_marked, override
from ._libraries import engine_of, join_on, wrap_once
from ._parameters import slot_of
from ._recompute import run_recomputed
from ._world import World

__all__ = [
    "OSS",
    "FullyShardedDataParallel",
    "ShardedDataParallel",
    "ShardedGradScaler",
    "auto_wrap",
    "checkpoint_wrapper",
    "default_auto_wrap_policy",
    "enable_wrap",
    "wrap",
]


def _ranks_of(group: distributed.ProcessGroup | None, device: torch.device) -> World:
    world = join_on(device)
    return world.subset(distributed.get_process_group_ranks(group)) if group else world


def _device_of(module: nn.Module) -> torch.device:
    return next((each.device for each in module.parameters()), torch.device("cpu"))


def _forwarded(name: str) -> Any:
    return property(
        lambda self: getattr(self.optim, name), lambda self, x: setattr(self.optim, name, x)
    )


class OSS(Optimizer):
    """An optimizer with a sharded state. Beside ShardedDataParallel, the engine shards it. Beside
    PyTorch's DDP or no wrapper, there is no engine, and PyTorch's ZeroRedundancyOptimizer does."""

    param_groups = _forwarded("param_groups")
    state = _forwarded("state")
    defaults = _forwarded("defaults")

    def __init__(
        self,
        params: Iterable[Any],
        optim: Callable[..., Optimizer] = SGD,
        group: distributed.ProcessGroup | None = None,
        broadcast_buffer_size: int = -1,
        broadcast_fp16: bool = False,
        force_broadcast_object: bool = False,
        **default: Any,
    ) -> None:
        self.optim: Any = optim(params, **default)
        self.group = group
        self._default = default
        self._is_without_engine = False

    def _parameters(self) -> list[Tensor]:
        return [each for group in self.param_groups for each in group["params"]]

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        if not self._is_without_engine and not any(map(slot_of, self._parameters())):
            from torch.distributed.optim import ZeroRedundancyOptimizer

            whole, self._is_without_engine = self.optim, True
            self.optim = ZeroRedundancyOptimizer(
                whole.param_groups, type(whole), self.group, **self._default
            )
            if whole.state:
                self.optim.load_state_dict(whole.state_dict())
        return self.optim.step(closure)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optim.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optim.add_param_group(param_group)

    def clip_grad_norm(
        self,
        max_norm: float,
        norm_type: float = 2.0,
        filter_params_fn: Callable[[list[Tensor]], Iterable[Tensor]] | None = None,
    ) -> Tensor:
        """The norm is that of the filtered parameters, and all are scaled."""
        parameters = self._parameters()
        counted = [x.grad for x in (filter_params_fn or list)(parameters) if x.grad is not None]
        norm = nn.utils.get_total_norm(counted, norm_type)
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return norm

    def consolidate_state_dict(self, recipient_rank: int = 0) -> None:
        """With an engine there is nothing to do, since any rank can read the whole state."""
        if self._is_without_engine:
            everyone = range(distributed.get_world_size(self.group))
            for rank in everyone if recipient_rank == -1 else [recipient_rank]:
                self.optim.consolidate_state_dict(rank)

    def state_dict(self, all_ranks: bool = False) -> dict[str, Any]:
        if all_ranks:
            self.consolidate_state_dict(-1)
        return dict(self.optim.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optim.load_state_dict(state_dict)

    def refresh_trainable(self) -> None:
        """The engine notices by itself."""


class _Wrapper(nn.Module):
    module: nn.Module

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.module.zero_grad(set_to_none)


class ShardedDataParallel(_Wrapper):
    """ZeRO-2."""

    def __init__(
        self,
        module: nn.Module,
        sharded_optimizer: OSS | Sequence[OSS],
        process_group: distributed.ProcessGroup | None = None,
        broadcast_buffers: bool = True,
        sync_models_at_startup: bool = True,
        reduce_buffer_size: int = 0,
        auto_refresh_trainable: bool = True,
        reduce_fp16: bool = False,
        warn_on_trainable_params_changed: bool = True,
    ) -> None:
        super().__init__()
        self.module = module
        given = [sharded_optimizer] if isinstance(sharded_optimizer, OSS) else sharded_optimizer
        world = _ranks_of(process_group, _device_of(module))
        wrap_once(module, {"sharding": "zero2", "world": world}, [each.optim for each in given])

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def no_sync(self) -> AbstractContextManager[None]:
        return engine_of(self).no_sync()

    def reduce(self) -> None:
        """A gradient is reduced when it is first used."""

    def refresh_trainable(self) -> None:
        """The engine notices by itself."""

    def sync_buffers(self, blocking: bool = False) -> None:
        """Every step does."""


class FullyShardedDataParallel(_Wrapper):
    """FSDP. Those inside another are its units, and the outermost shards all when it is first
    called, since only then is it known to be the outermost."""

    _TUNING = frozenset(
        """process_group_reduce_scatter disable_reshard_on_root fp32_reduce_scatter buffer_dtype
        flatten_parameters move_grads_to_cpu bucket_cap_mb no_broadcast_optim_state verbose
        state_dict_device clear_autocast_cache force_input_to_fp32 state_dict_on_rank_0_only
        gradient_predivide_factor allow_reset_parameters""".split()  # noqa: SIM905
    )

    def __init__(
        self,
        module: nn.Module,
        process_group: distributed.ProcessGroup | None = None,
        *,
        reshard_after_forward: bool = True,
        mixed_precision: bool = False,
        compute_dtype: torch.dtype | None = None,
        compute_device: torch.device | None = None,
        move_params_to_cpu: bool = False,
        cpu_offload: bool = False,
        **tuning: Any,
    ) -> None:
        if unknown := tuning.keys() - self._TUNING:
            raise TypeError(f"FullyShardedDataParallel has no argument {min(unknown)!r}")
        super().__init__()
        self.module = module
        self.process_group = process_group
        self._device = compute_device
        self._is_root = True
        self._autocast = (compute_dtype or torch.half) if mixed_precision else None
        self._options: dict[str, Any] = {
            "sharding": "fsdp" if reshard_after_forward else "zero2",
            "offload": move_params_to_cpu or cpu_offload,
        }
        for inner in self._instances()[1:]:
            inner._is_root = False
            self._options["units"] = FullyShardedDataParallel
        nn.Module.register_state_dict_post_hook(self, partial(_rename, "module.", ""))
        nn.Module.register_load_state_dict_pre_hook(self, partial(_rename, "", "module."))

    def _instances(self) -> list["FullyShardedDataParallel"]:
        return [each for each in self.modules() if isinstance(each, FullyShardedDataParallel)]

    def _wrap_now(self) -> None:
        if self._is_root and not is_marked(self.module):
            on_gpu = self._options["offload"] and torch.cuda.is_available()
            device = self._device or (torch.device("cuda") if on_gpu else _device_of(self))
            world = _ranks_of(self.process_group, torch.device(device))
            wrap_once(self.module, self._options | {"world": world})

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._wrap_now()
        if self._autocast is None:
            return self.module(*args, **kwargs)
        with torch.autocast(_device_of(self).type, self._autocast):
            return self.module(*args, **kwargs)

    def no_sync(self) -> AbstractContextManager[None]:
        return engine_of(self).no_sync()

    def summon_full_params(
        self, recurse: bool = True, volatile: bool = False
    ) -> AbstractContextManager[None]:
        """A parameter can be read and written at any time."""
        return nullcontext()

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        return nn.utils.clip_grad_norm_(self.parameters(), max_norm, norm_type)

    def set_gradient_divide_factors(self, pre: float, post: float, recursive: bool) -> None:
        """The engine sums in fp32, and divides once."""

    def local_state_dict(self) -> dict[str, Any]:
        """The whole, so that any number of ranks can load it."""
        return self.state_dict()

    def load_local_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        if any("flat_param" in key for key in state_dict):
            raise UsageError(
                "these are FairScale's own shards: join them with its consolidate_shard_weights"
            )
        return self.load_state_dict(state_dict, strict)

    def _in_fairscales_order(self) -> list[int]:
        """It numbers each wrapper's own parameters in turn, from the outermost on."""
        parameters = {each: place for place, each in enumerate(self.parameters())}
        instances = self._instances()
        owners = {x: number for number, each in enumerate(instances) for x in each.parameters()}
        return [parameters[each] for each in sorted(parameters, key=owners.__getitem__)]

    def gather_full_optim_state_dict(self, optim: Optimizer, **_: Any) -> dict[str, Any] | None:
        """None on all ranks but the first. The optimizer has the model's parameters, in order."""
        if distributed.get_rank(self.process_group) != 0:
            return None
        whole, order = optim.state_dict(), self._in_fairscales_order()
        state = {n: whole["state"][x] for n, x in enumerate(order) if x in whole["state"]}
        return whole | {"state": state}

    def get_shard_from_optim_state_dict(self, full: Mapping[str, Any]) -> dict[str, Any]:
        """What the optimizer's load_state_dict takes."""
        order = self._in_fairscales_order()
        # FairScale keeps a counter for each rank.
        state = {
            order[number]: {key: x[0] if isinstance(x, list) else x for key, x in each.items()}
            for number, each in full["state"].items()
        }
        return {"state": state, "param_groups": full["param_groups"]}


def _rename(old: str, new: str, _: nn.Module, state: dict[str, Any], prefix: str, *__: Any) -> None:
    for key in [each for each in state if each.startswith(prefix + old)]:
        state[prefix + new + key.removeprefix(prefix + old)] = state.pop(key)


class ShardedGradScaler(torch.GradScaler):
    """PyTorch's, which sees whole gradients here."""

    def __init__(self, *args: Any, process_group: object = None, **kwargs: Any) -> None:
        super().__init__("cuda" if torch.cuda.is_available() else "cpu", *args, **kwargs)


def checkpoint_wrapper(module: nn.Module, offload_to_cpu: bool = False) -> nn.Module:
    """Activation checkpointing of the module, which is changed in place."""

    def forward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with torch.autograd.graph.save_on_cpu() if offload_to_cpu else nullcontext():
            return run_recomputed(module, original, args, kwargs)

    override(module, "forward", forward)
    return module


Policy = Callable[..., bool]
_settings: list[tuple[Policy, dict[str, Any]]] = []


def default_auto_wrap_policy(
    module: nn.Module,
    recurse: bool,
    unwrapped_params: int,
    module_is_root: bool,
    min_num_params: int = 10**8,
    force_leaf_modules: Iterable[type[nn.Module]] | None = None,
    exclude_wrap_modules: Iterable[type[nn.Module]] | None = None,
    skip_params_check_for_root: bool = False,
) -> bool:
    """Whether to look inside a module, or without `recurse`, to wrap it."""
    if recurse:
        spared = [nn.MultiheadAttention] if force_leaf_modules is None else force_leaf_modules
    else:
        containers = [nn.ModuleList, nn.ModuleDict]
        spared = containers if exclude_wrap_modules is None else exclude_wrap_modules
    is_exempt = module_is_root and skip_params_check_for_root and not recurse
    is_large = is_exempt or unwrapped_params >= min_num_params
    return is_large and not isinstance(module, tuple(spared))


@contextmanager
def enable_wrap(auto_wrap_policy: Policy | None = None, **arguments: Any) -> Iterator[None]:
    """Inside it, `wrap` and `auto_wrap` make a `wrapper_cls` with the other arguments."""
    _settings.append((auto_wrap_policy or default_auto_wrap_policy, arguments))
    try:
        yield
    finally:
        _settings.pop()


def wrap(module: nn.Module, **overrides: Any) -> nn.Module:
    if not _settings:
        return module
    arguments = _settings[-1][1] | getattr(module, "wrapper_config", {}) | overrides
    wrapped: nn.Module = arguments.pop("wrapper_cls")(module, **arguments)
    return wrapped


def auto_wrap(
    module: nn.Module, auto_wrap_policy: Policy | None = None, **overrides: Any
) -> nn.Module:
    """Wraps the modules that the policy chooses, from the innermost out."""
    if not _settings:
        return module
    policy = auto_wrap_policy or _settings[-1][0]

    def visit(part: nn.Module) -> tuple[nn.Module, int]:
        """Also returns how many of its parameters are in no wrapper."""
        ask = partial(policy, module=part, module_is_root=part is module)
        left = sum(each.numel() for each in part.parameters())
        if not ask(recurse=True, unwrapped_params=left):
            return part, left
        for name, child in part.named_children():
            replacement, childs_left = visit(child)
            left -= sum(each.numel() for each in child.parameters()) - childs_left
            setattr(part, name, replacement)
        is_chosen = ask(recurse=False, unwrapped_params=left)
        return (wrap(part, **overrides), 0) if is_chosen else (part, left)

    return visit(module)[0]
