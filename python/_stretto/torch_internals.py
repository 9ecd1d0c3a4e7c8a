"""Everything that the packages use of PyTorch beyond its public interface, under plain names.

Any of it may change in a release of PyTorch, and then this file is the one to repair.
stretto/tensors/torch_internals.hpp does the same for C++.
"""

import copy
import functools
import inspect
import multiprocessing
import os
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.nn.modules.module import _IncompatibleKeys
from torch.optim import Optimizer
from torch.optim.optimizer import _foreach_supported_types
from torch.utils import _foreach_utils, _pytree
from torch.utils._python_dispatch import TorchDispatchMode

Function = Callable[..., Any]
Subclass = TypeVar("Subclass", bound=Tensor)

# Modules. The dicts are the module's own, so a write to one skips the hooks of `setattr`.

# The methods through which a module can be called. The second is None unless it is compiled.
CALL_METHODS = ("_call_impl", "_compiled_call_impl", "forward")
# The method behind `to`, `cpu`, `half` and their like.
CONVERT_METHOD = "_apply"


def assert_on_device(holds: Tensor, message: str) -> None:
    """It does not wait for a GPU."""
    torch._assert_async(holds, message)


def parameter_dict(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_dict(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def child_dict(module: nn.Module) -> dict[str, nn.Module | None]:
    """Unlike `named_children`, it has a module that is registered twice under both names."""
    return module._modules


def is_persistent_buffer(module: nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set


def reset_method_of(module: nn.Module) -> Any:
    """Its `reset_parameters`, which some modules keep private, or None."""
    return getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))


_PRE_HOOKS = ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs")


def attributes_now(module: nn.Module) -> dict[str, Any]:
    return vars(module) | {name: vars(module)[name].copy() for name in _PRE_HOOKS}


def forward_pre_hook_keys(attributes: dict[str, Any]) -> set[int]:
    return set(attributes[_PRE_HOOKS[0]])


def without_forward_pre_hooks(attributes: dict[str, Any], keys: set[int]) -> dict[str, Any]:
    return attributes | {
        name: OrderedDict(each for each in attributes[name].items() if each[0] not in keys)
        for name in _PRE_HOOKS
    }


def load_state_dict_result(missing: list[str], unexpected: list[str]) -> Any:
    return _IncompatibleKeys(missing, unexpected)


# torch.compile.

# Sets the compiler for the Python frames that start from now on, and returns the one before. None
# turns it off. This is no wrapper, since the compiler would compile a wrapper's frame.
swap_compiler = set_eval_frame


def is_being_compiled() -> bool:
    """Whether torch.compile is looking at the code's inputs, as well as tracing it."""
    return torch._guards.TracingContext.try_get() is not None


def is_compiled(module: nn.Module) -> bool:
    """By its method `compile`."""
    return module._compiled_call_impl is not None


def original_of_compiled(module: nn.Module) -> nn.Module:
    """The module that the result of `torch.compile` calls, or else the module itself."""
    return getattr(module, "_orig_mod", module)


# Optimizers.


def step_pre_hooks(optimizer: Optimizer) -> list[Function]:
    return list(optimizer._optimizer_step_pre_hooks.values())


def step_post_hooks(optimizer: Optimizer) -> list[Function]:
    return list(optimizer._optimizer_step_post_hooks.values())


@contextmanager
def without_step_hooks(optimizer: Optimizer) -> Iterator[None]:
    attributes = vars(optimizer)
    names = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
    hooks = {name: attributes[name] for name in names}
    attributes.update({name: {} for name in names})
    try:
        yield
    finally:
        attributes.update(hooks)


def mark_stepped(optimizer: Optimizer) -> None:
    """Otherwise a scheduler would warn that it is stepped first."""
    vars(optimizer)["_opt_called"] = True


def leave_unscaling_to_scaler(optimizer: Optimizer) -> None:
    """A GradScaler would have a fused optimizer unscale the gradients, inside its kernel."""
    vars(optimizer)["_step_supports_amp_scaling"] = False


def copy_without_hooks(optimizer: Optimizer) -> Optimizer:
    """A shallow copy with the `step` of its class. Optimizers have no common constructor."""
    twin = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if name != "step":
            own = copy.copy(value) if isinstance(value, list | dict | set) else value
            vars(twin)[name] = OrderedDict() if name.endswith("_hooks") else own
    return twin


# Autograd.


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def next_sequence_number() -> int:
    """A thread numbers the nodes of its graphs in the order in which it makes them."""
    return torch._C._autograd._get_sequence_nr()


def was_computed_since(tensor: Tensor, sequence_number: int) -> bool:
    return tensor.grad_fn is not None and tensor.grad_fn._sequence_nr() >= sequence_number


def version_of(tensor: Tensor) -> int:
    """Counts the in-place changes to the tensor and its views."""
    return tensor._version


# Subclasses of Tensor.

# Inside it, operations do not call the `__torch_function__` of subclasses.
without_torch_function = DisableTorchFunctionSubclass
# As a `__torch_function__`, it leaves all operations to `__torch_dispatch__`.
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only


DispatchMode: Any = TorchDispatchMode
# The descriptors of `data` and `grad`, for a subclass that hides them.
DATA: Any = vars(torch._C.TensorBase)["data"]
GRAD: Any = vars(torch._C.TensorBase)["grad"]


def tensor_without_memory(
    kind: type[Subclass], *layout: Any, dtype: torch.dtype, device: torch.device
) -> Subclass:
    """`layout` is a shape, which strides and an offset may follow."""
    if torch.is_inference_mode_enabled():
        # It may become a view of a tensor that was made outside that mode.
        with torch.inference_mode(False):
            return tensor_without_memory(kind, *layout, dtype=dtype, device=device)
    make: Callable[..., Subclass] = Tensor._make_wrapper_subclass
    return make(kind, *layout, dtype=dtype, device=device)


def has_own_dispatch(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def instance_of(kind: type[Subclass], values: Tensor, requires_grad: bool) -> Subclass:
    """It calls no constructor of the subclass."""
    return Tensor._make_subclass(kind, values, requires_grad)


def use_foreach_on(kind: type[Tensor]) -> None:
    """Has clipping and optimizers pass all tensors of this class to one operator."""
    _foreach_utils._foreach_supported_types.append(kind)
    _foreach_supported_types.append(kind)


def norm_of_each(tensors: list[Tensor], order: float) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, order))


@functools.cache
def name_of_operator(operator: Any) -> str:
    """Without its namespace and its overload."""
    return str(operator._schema.name).partition("::")[2]


@functools.cache
def _written_places(operator: Any) -> list[tuple[int, str]]:
    arguments = enumerate(operator._schema.arguments)
    return [(place, x.name) for place, x in arguments if x.alias_info and x.alias_info.is_write]


def written_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Those that an operator which `__torch_dispatch__` has got changes."""
    places = _written_places(operator)
    return [args[place] if place < len(args) else kwargs.get(name) for place, name in places]


def writes_in_place(operator: Any) -> bool:
    """Whether an operator that `__torch_dispatch__` has got changes one of its arguments."""
    return bool(operator._schema.is_mutable)


def set_is_parameter(tensor: Tensor, is_parameter: bool) -> None:
    """Decides `isinstance(tensor, nn.Parameter)` for a subclass of Tensor."""
    vars(tensor)["_is_param"] = is_parameter


# Other processes.


def default_store() -> Any:
    """The key-value store of the default process group."""
    return dist.distributed_c10d._get_default_store()


def group_being_made_on(backend: str) -> dist.ProcessGroup | None:
    """The group that PyTorch is asking a back end for, if that one is to serve all its devices."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "_new_process_group_helper":
            return frame.f_locals.get("pg") if frame.f_locals.get("backend") == backend else None
    return None


def tcp_store_under(store: Any) -> Any:
    """The TCPStore inside the prefixes that process groups put around it, or None for another."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store if isinstance(store, torch._C._distributed_c10d.TCPStore) else None


# What init_process_group puts before all keys, in a store that it has made itself.
DEFAULT_GROUP_PREFIX = "default_pg/"


def is_store_torchruns() -> bool:
    """Whether torchrun serves the store that `init_process_group` connects to, and not rank 0."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def spawn_error_file() -> Path | None:
    """Where `mp.spawn` puts what this process raises, which then never reaches the interpreter."""
    process = multiprocessing.current_process()
    target = getattr(process, "_target", None)
    is_spawned = getattr(target, "__module__", None) == "torch.multiprocessing.spawn"
    return Path(vars(process)["_args"][-1]) if is_spawned else None
