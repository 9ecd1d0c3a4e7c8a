"""Shows the engine a model: as a tree of native modules with the same names and tensors."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from . import _native
from ._errors import UsageError
from ._hooks import Unit, synchronise
from ._torch_internals import buffer_dict, child_dict, is_persistent_buffer


@dataclass
class Mirrors:
    """Nothing changes the model until `hook`, so one that the engine refuses stays as it was."""

    units: set[nn.Module]
    _made: dict[nn.Module, _native.Mirror] = field(default_factory=dict)
    _buffers: list[tuple[nn.Module, str, Tensor]] = field(default_factory=list)

    def of(self, module: nn.Module) -> _native.Mirror:
        if module in self._made:
            return self._made[module]
        is_norm = isinstance(module, nn.SyncBatchNorm)
        # A norm is too small to be worth a unit.
        kind = _native.UnitMirror if module in self.units else _native.Mirror
        mirror = self._made[module] = _native.NormMirror() if is_norm else kind()
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            mirror.add_parameter(name, parameter)
        for name, buffer in saved_buffers(module):
            mirror.add_buffer(name, buffer)
            self._buffers.append((module, name, buffer))
        for name, child in child_dict(module).items():
            if child is not None:
                mirror.add_child(name, self.of(child))
        if isinstance(module, nn.SyncBatchNorm) and isinstance(mirror, _native.NormMirror):
            mirror.configure(module.num_features, module.eps, module.momentum)
        return mirror

    def hook(self, device: torch.device, recomputed: set[nn.Module], seeded: bool) -> None:
        for module, mirror in self._made.items():
            for buffer in module.buffers(recurse=False):
                buffer.data = buffer.to(device)
            if isinstance(mirror, _native.UnitMirror):
                Unit(module, mirror, module in recomputed, seeded)
            elif isinstance(module, nn.SyncBatchNorm) and isinstance(mirror, _native.NormMirror):
                synchronise(module, mirror)

    def follow_buffers(self) -> None:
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
    """Its own that are part of a state_dict. Ranks agree on these, and checkpoints hold them."""
    own = module.named_buffers(recurse=False, remove_duplicate=False)
    return [(name, each) for name, each in own if is_persistent_buffer(module, name)]
