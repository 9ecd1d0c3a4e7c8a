"""Shows the engine a model, as a tree of native proxy modules with the same names and tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from _stretto import _native
from _stretto.torch_internals import buffer_dict, child_dict, is_persistent_buffer

from ._errors import UsageError
from ._hooks import Calls, Hooked, synchronise
from ._units import has_forward


@dataclass
class Proxies:
    """Nothing changes the model until `hook`, so one that the engine refuses stays as it was."""

    units: set[nn.Module]
    splits: Mapping[tuple[nn.Module, str], tuple[int, int]]
    experts: set[nn.Module]
    _made: dict[nn.Module, _native.ModuleProxy] = field(default_factory=dict)
    _buffers: list[tuple[nn.Module, str, Tensor]] = field(default_factory=list)
    _hooked: dict[nn.Module, Hooked | None] = field(default_factory=dict)

    def start_again(self) -> object:
        """For a model that has changed. Keep the result until the engine has the new proxies."""
        old, self._made, self._buffers = self._made, {}, []
        return old

    def of(self, module: nn.Module) -> _native.ModuleProxy:
        if module in self._made:
            return self._made[module]
        is_norm = isinstance(module, nn.SyncBatchNorm)
        # A norm is too small to be worth a unit.
        kind = _native.UnitProxy if module in self.units else _native.ModuleProxy
        proxy = self._made[module] = _native.NormProxy() if is_norm else kind()
        self.fill(proxy, module)
        for name, child in child_dict(module).items():
            if child is not None:
                proxy.add_child(name, self.of(child))
        if isinstance(module, nn.SyncBatchNorm) and isinstance(proxy, _native.NormProxy):
            proxy.configure(module.num_features, module.eps, module.momentum)
        return proxy

    def fill(
        self, proxy: _native.ModuleProxy, module: nn.Module, with_buffers: bool = True
    ) -> None:
        """Gives it the module's own tensors."""
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            proxy.add_parameter(name, parameter)
            if split := self.splits.get((module, name)):
                proxy.split(name, *split)
        if module in self.experts:
            proxy.hold_experts()
        for name, buffer in saved_buffers(module) if with_buffers else ():
            proxy.add_buffer(name, buffer)
            self._buffers.append((module, name, buffer))

    def add_entry(self, model: nn.Module) -> None:
        """Has a model hooked of which the engine has been shown only parts."""
        self._made[model] = _native.ModuleProxy()

    def hook(
        self,
        model: nn.Module,
        calls: Calls,
        device: torch.device,
        recomputed: set[nn.Module],
        seeded: bool,
    ) -> None:
        """Beside units, it hooks the model and its children, which a program may call itself."""
        outermost = {model, *model.children()}
        for buffer in model.buffers():
            buffer.data = buffer.to(device)
        for module, proxy in self._made.items():
            is_new = module not in self._hooked
            if isinstance(module, nn.SyncBatchNorm):
                if is_new:
                    synchronise(module, partial(self._norm_proxy, module))
                    self._hooked[module] = None
                continue
            is_unit = isinstance(proxy, _native.UnitProxy)
            is_entry = (
                module in outermost
                and has_forward(module)
                and any(True for _ in module.parameters())
            )
            if is_new and (is_unit or is_entry):
                self._hooked[module] = Hooked(module, calls, module in recomputed, seeded)
            if isinstance(proxy, _native.UnitProxy) and (hooked := self._hooked[module]):
                hooked.proxy, hooked.parts = proxy, list(module.modules())

    def _norm_proxy(self, module: nn.Module) -> _native.NormProxy:
        proxy = self._made[module]
        assert isinstance(proxy, _native.NormProxy)
        return proxy

    def sync_buffers(self) -> None:
        """A forward may assign a new tensor to a buffer. The engine's own then takes its value."""
        for module, name, known in self._buffers:
            current = buffer_dict(module)[name]
            if current is known:
                continue
            if current is None or (current.shape, current.dtype) != (known.shape, known.dtype):
                raise UsageError(
                    f"the buffer {name!r} of a {type(module).__name__} has changed its shape or "
                    "type: register it with persistent=False, and each rank keeps its own"
                )
            known.data.copy_(current.detach())
            buffer_dict(module)[name] = known


def saved_buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    """The module's own persistent buffers. Ranks agree on these, and checkpoints hold them."""
    own = module.named_buffers(recurse=False, remove_duplicate=False)
    return [(name, each) for name, each in own if is_persistent_buffer(module, name)]
