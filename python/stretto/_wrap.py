"""The one call that hands a model and its optimizer to an engine."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from _stretto import _native
from _stretto.torch_internals import attributes_now, original_of_compiled

from . import _meta
from ._actors.actor import Strategy
from ._actors.cell import start_strategy
from ._engine import Engine
from ._errors import UsageError, choose, whole_number
from ._hooks import copy_without_additions, is_marked, override, uncompiled
from ._layout import Layout
from ._mesh import Mesh
from ._model_parallel import ModelParallel
from ._optimizer_check import takes_pieces
from ._overrides import NOT_THE_MODELS, adapt_model, adopt
from ._pipeline import Blocks, is_sequence
from ._plan import Plan
from ._precision import accept_wider_arguments
from ._proxies import Proxies
from ._recording import Recorded
from ._shards import Shards
from ._stages import Stages
from ._units import Units, choose_units, innermost
from ._world import World, join

_COMPUTE_TYPES = {"bf16": torch.bfloat16, "fp16": torch.half}


def wrap(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    sharding: Literal["ddp", "zero1", "zero2", "fsdp", "auto"] = "fsdp",
    memory: int | None = None,
    wire: Literal["fp32", "bf16", "int8"] = "fp32",
    reproducible: bool = False,
    repeat_every: int = 128,
    units: Units = None,
    precision: Literal["fp32", "bf16", "fp16"] | None = None,
    recompute: bool = False,
    clip: float | None = None,
    seed: int | None = None,
    shard_group: int | None = None,
    offload: bool = False,
    tensor: int = 1,
    plan: Plan | None = None,
    expert: int = 1,
    context: int = 1,
    pipeline: int | None = None,
    schedule: Literal["gpipe", "1f1b", "interleaved", "zero-bubble"] = "1f1b",
    chunks: int = 2,
    stages: Sequence[int] = (),
    initialise: _meta.Initialise | None = None,
    strategy: Strategy | None = None,
    world: World | None = None,
) -> Engine:
    """Shards a model and its optimizer over the ranks. Both are changed in place.

    Every rank calls it alike, and starts from rank 0's weights, on its own device.

    Args:
        optimizer: One, several, or none. Those that are made later need no further call.
        sharding: What is sharded among the ranks: nothing, the optimizer's state, the gradients
            too, or the parameters as well. All give the same numbers. "auto" is "fsdp", which
            measures its first two steps, and then spends spare memory on a shorter step.
        memory: For "auto", the most bytes that a rank may take. By default, from what is free.
        wire: The type in which gradients travel, and with "int8" gathered weights too. The narrow
            ones change the numbers.
        reproducible: `Engine.run` gives the same bits on any number of data ranks and in any
            sharding mode, for the same microbatches, threads and processor.
        repeat_every: With `reproducible`, `Engine.run` repeats one microbatch in this many on
            another rank, to find one that computes wrongly. 0 is never.
        units: What fsdp gathers at once, and `recompute` runs again: classes of modules, or the
            least number of parameters. By default, the items of the outermost ModuleLists and
            Sequentials.
        precision: The type of parameters and of the model's first argument, if not the model's
            own. Other arguments stay as they are. Master weights have at least fp32.
        recompute: Activation checkpointing: the innermost units keep only their inputs, and run
            again in backward.
        clip: The greatest global norm of the gradient.
        seed: Makes random numbers inside units follow the step and microbatch, not the rank.
        shard_group: HSDP: shard within groups of this many ranks, and replicate across them.
        offload: Keep master weights and the optimizer in host memory.
        tensor: The number of ranks among which the layers of `plan` are split.
        plan: Maps names of modules, in which `*` is any one part, to styles such as "colwise" and
            "rowwise". By default, that of the model of transformers.
        expert: The number of data ranks among which a mixture's experts are placed.
        context: The number of data ranks among which each sequence is split.
        pipeline: The number of ranks among which the items of an nn.Sequential, or the layers of
            a model of transformers, are split. It then trains by `Engine.run`.
        schedule: The order of a pipeline's passes.
        chunks: The stages of each rank under "interleaved".
        stages: How many items or layers each stage has. By default, they are balanced.
        initialise: For a model on the meta device: fills one module's tensors. By default, they
            get the values that building the model on the CPU would have given them.
        strategy: Exchanges the gradients and weights in a way of your own.
        world: The ranks. By default, those of `stretto.join()`.
    """
    model = original_of_compiled(model)
    optimizers = (
        [] if optimizer is None else optimizer if isinstance(optimizer, Sequence) else [optimizer]
    )
    _check(model, optimizers)
    if seed is not None and whole_number(seed, "seed") not in range(1 << 64):
        raise UsageError(f"seed is {seed}, and must be from 0 to 2**64 - 1")
    if memory is not None and sharding != "auto":
        raise UsageError('memory needs sharding="auto"')
    if memory is not None and not (isinstance(memory, int | float) and 1e6 <= memory < 1 << 63):
        raise UsageError(f"memory is {memory!r}, and must be a number of bytes, such as 8 * 2**30")
    if not isinstance(clip, int | float | None):
        raise UsageError(f"clip is {clip!r}, and must be a number")
    if pipeline is None and (stages or schedule != "1f1b"):
        raise UsageError("schedule and stages need a pipeline: give its number of ranks")
    for name, size in ("tensor", tensor), ("expert", expert), ("context", context):
        if not 1 <= whole_number(size, name) < 1 << 16:
            raise UsageError(f"{name} is {size}, and must be a number of ranks")
    draws = int(seed or 0)
    if reproducible and seed is None:
        draws = _meta.first_ranks_seed(world := world or join())
        # A pipeline calls only units, and never the model as a whole.
        seed = None if pipeline is None else draws
    options = _native.Options(
        choose(_native.Sharding, sharding, "sharding"),
        whole_number(shard_group or 0, "shard_group"),
        choose(_native.Precision, precision or "fp32", "precision"),
        clip or 0,
        None if seed is None else int(seed),
        bool(offload),
        1 if pipeline is None else whole_number(pipeline, "pipeline"),
        choose(_native.Schedule, schedule, "schedule"),
        whole_number(chunks, "chunks"),
        [whole_number(each, "an entry of stages") for each in stages],
        int(memory or 0),
        choose(_native.Wire, wire, "wire"),
        tensor,
        expert,
        context,
        bool(reproducible),
        whole_number(repeat_every, "repeat_every"),
    )
    is_on_meta = _meta.is_on_meta(model)
    if initialise and not is_on_meta:
        raise UsageError("initialise is for a model that was built on the meta device")
    if is_on_meta and not initialise:
        _meta.expect_recorded(model)

    parallel = ModelParallel.of(model, plan, tensor, expert, context)
    # The engine makes a unit of each block by itself.
    has_items = pipeline is not None and is_sequence(model)
    own_units = set(model.children()) if has_items else set()
    chosen = choose_units(model, units) - own_units
    every_unit = chosen | own_units
    has_axes = tensor * expert * context > 1
    needs_units = sharding in ("fsdp", "auto") or recompute or seed is not None or has_axes
    if units is None and not needs_units:
        chosen = set()  # They would only restrict how the model may use its parameters.
    if recompute and not every_unit:
        raise UsageError("recompute needs units: give the class of the model's blocks as `units`")
    recomputed = innermost(every_unit) if recompute else set()
    proxies = Proxies(chosen, parallel.plan.splits, parallel.experts)
    dtype = _COMPUTE_TYPES.get(precision or "")
    blocks: Blocks | Stages | None = None
    if pipeline is not None:
        blocks = (
            Blocks(model, proxies, recomputed, dtype)
            if has_items
            else Stages(model, proxies, options)
        )

    world = world or join()
    if world.size % (context * tensor * max(pipeline or 1, 1)) != 0 and context > 1:
        raise UsageError(
            f"{context} context ranks do not divide the data ranks of {world.size} ranks"
        )
    for each in optimizers if (pipeline or 1) > 1 else ():
        takes_pieces(each, torch.device("cpu") if offload else world.device, is_pipeline=True)
    if precision == "fp32":
        model.float()
    given = dict(model.named_parameters(remove_duplicate=False))
    own_dtypes = {name: each.dtype for name, each in given.items()}
    shapes = parallel.whole_shapes(model)
    writes = _meta.add_placeholders(model) if is_on_meta else {}
    cell = None if strategy is None else start_strategy(strategy)
    if cell is not None:
        options.use_strategy(world._native, cell.name)
    if blocks is None:
        native = _native.Engine.of_module(world._native, proxies.of(model), options)
    else:
        native = blocks.build(world._native, options)
    if cell is not None:
        weakref.finalize(native, cell.stop).atexit = False  # type: ignore[misc]
    if is_on_meta:
        from_seed = _meta.first_ranks_seed(world) if seed is None else seed
        _meta.Materialiser(native, model, every_unit, writes, from_seed, shapes).fill(initialise)

    attributes = {module: attributes_now(module) for module in model.modules()}
    shards = Shards(native, Mesh.of(native, world, expert, context), shapes)
    if isinstance(blocks, Stages):
        blocks.hook()
    parallel.apply(model, native, shards, defers_gradients=schedule == "zero-bubble")
    for entry in (own_units or [model]) if has_axes else ():
        override(entry, "forward", partial(parallel.begin_together, shards))
    if dtype is not None:
        accept_wider_arguments(model, every_unit, dtype)
    # A stage's call of the model is that of a unit, around those of its layers.
    enclosing = every_unit | {model} if isinstance(blocks, Stages) else every_unit
    layout = Layout(
        native, model, proxies, enclosing, recomputed, seed is not None, blocks is not None
    )
    layout.open(shards, own_dtypes)
    engine = Engine(native, world, model, layout, blocks)
    adapt_model(model, engine, dtype)
    if reproducible and blocks is None:
        override(model, "forward", uncompiled(partial(_draw_by_microbatch, native, model, draws)))
    copy_without_additions(model, attributes)
    for each in optimizers:
        _point_at(each, given, model)
        adopt(each, engine).shard_state()
    return engine


def _draw_by_microbatch(
    native: _native.Engine,
    model: nn.Module,
    seed: int,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not (model.training or torch.is_grad_enabled()):
        return forward(*args, **kwargs)
    outputs: list[Any] = []
    native.draw_by_microbatch(seed, lambda: outputs.append(forward(*args, **kwargs)))
    return outputs.pop()


def _point_at(optimizer: Optimizer, given: dict[str, nn.Parameter], model: nn.Module) -> None:
    """Parameters on the meta device have been replaced."""
    now = dict(model.named_parameters(remove_duplicate=False))
    new: dict[Tensor, Tensor] = {
        old: now[name] for name, old in given.items() if now[name] is not old
    }
    for group in optimizer.param_groups:
        group["params"] = [new.get(each, each) for each in group["params"]]
    for old in new:
        optimizer.state.pop(old, None)


def _check(model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"wrap takes a module, not a {type(model).__name__}")
    parameters = set(model.parameters())
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise UsageError(f"wrap takes optimizers, not a {type(optimizer).__name__}")
        if any(x not in parameters for group in optimizer.param_groups for x in group["params"]):
            raise UsageError(NOT_THE_MODELS)
    for module in model.modules():
        if is_marked(module):
            raise UsageError(f"a {type(module).__name__} is wrapped already: wrap each model once")
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            raise UsageError(
                f"wrap takes the place of {type(module).__name__}: give it the plain model"
            )
        if isinstance(module, nn.SyncBatchNorm) and module.process_group is not None:
            raise UsageError("a SyncBatchNorm spans the engine's ranks: give it no process_group")
    for name, parameter in model.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter):
            raise UsageError(f"{name!r} is lazy, and has no shape yet: run the model once first")
        if type(parameter.data) not in (torch.Tensor, Recorded):
            raise UsageError(
                f"{name!r} is a {type(parameter).__name__}: wrap takes plain parameters"
            )
