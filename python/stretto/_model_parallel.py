"""Applies tensor, expert and context ranks to a model, once nothing has refused them."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from _stretto import _native
from _stretto.torch_internals import parameter_dict

from ._context_parallel import ContextParallel, check_context
from ._errors import UsageError
from ._expert_parallel import find_experts, place_experts
from ._generators import torch_generators
from ._hooks import Function, override, uncompiled
from ._mesh import Mesh, is_same_on_all
from ._nested import tensors_in
from ._plan import Plan, TensorPlan, is_linear
from ._shards import Shards, checksum
from ._tensor_parallel import TensorParallel, multiply
from ._transformer import Stack, prompt_method


@dataclass
class ModelParallel:
    plan: TensorPlan
    experts: set[nn.Module]
    # The layers whose sequences are split.
    stack: Stack | None
    _has_checked_inputs: bool = False

    @classmethod
    def of(
        cls, model: nn.Module, plan: Plan | None, tensor: int, expert: int, context: int
    ) -> "ModelParallel":
        """It does not change the model."""
        if prompt_method(model) == "PREFIX_TUNING" and tensor * context > 1:
            raise UsageError(
                "prefix tuning gives attention whole keys and values: use sharding in place of "
                "tensor and context ranks"
            )
        stack = Stack.of(model, "context ranks take") if context > 1 else None
        if stack is not None:
            check_context(stack, context, tensor)
        return cls(
            TensorPlan.read(model, plan, tensor) if tensor > 1 else TensorPlan(),
            find_experts(model, expert) if expert > 1 else set(),
            stack,
        )

    def whole_shapes(self, model: nn.Module) -> dict[str, torch.Size]:
        """Of the parameters that are split. Call it before the engine has them."""
        split = {parameter_dict(module)[key] for module, key in self.plan.splits}
        split |= {each for module in self.experts for each in module.parameters()}
        named = model.named_parameters(remove_duplicate=False)
        return {name: each.shape for name, each in named if each in split}

    def apply(
        self, model: nn.Module, engine: _native.Engine, shards: Shards, defers_gradients: bool
    ) -> None:
        mesh = shards.mesh
        for module in model.modules() if defers_gradients else ():
            if is_linear(module) and module not in self.plan.linears:
                override(module, "forward", uncompiled(partial(multiply, engine, module)))
        TensorParallel(self.plan, engine, mesh.tensor)
        place_experts(self.experts, mesh.expert)
        if self.stack is not None:
            ContextParallel(self.stack, mesh.context, lambda: shards.is_alone)

    def begin_together(
        self, shards: Shards, original: Function, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Stands around the forward with which a microbatch enters this rank."""
        mesh = shards.mesh
        if shards.is_alone:
            return original(*args, **kwargs)
        if mesh.expert.size > 1 and not shards.is_in_run:
            shards.expect_every_rank()
        if not self._has_checked_inputs and not shards.is_in_run:
            self._has_checked_inputs = True
            _expect_same_inputs(mesh, (args, kwargs))
        if mesh.tensor.size > 1 and torch.is_grad_enabled():
            _draw_alike(mesh)
        return original(*args, **kwargs)


def _expect_same_inputs(mesh: Mesh, arguments: object) -> None:
    own = sum(map(checksum, tensors_in(arguments)[:1]))
    for axis, ranks in ("tensor", mesh.tensor), ("context", mesh.context):
        if not is_same_on_all(ranks, own):
            raise UsageError(
                f"{axis} ranks gave the model different inputs: share out the data over "
                "engine.data_ranks, as in stretto.Sampler(..., world=engine.data_ranks)"
            )


def _draw_alike(mesh: Mesh) -> None:
    """Tensor ranks must drop out the same elements of the activations that they all have."""
    for generator in torch_generators(mesh.tensor.device):
        generator.set_state(mesh.tensor.broadcast(generator.get_state()))
