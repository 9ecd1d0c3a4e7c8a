"""Lays an engine out again when its model gains, loses, resizes or unfreezes a parameter."""

from dataclasses import dataclass

import torch
from torch import nn

from _stretto import _native
from _stretto.torch_internals import attributes_now

from ._errors import UsageError
from ._hooks import copy_without_additions, is_marked
from ._optimizers import Optimizers
from ._parameters import Parameters
from ._proxies import Proxies
from ._shards import Shards


@dataclass
class Layout:
    engine: _native.Engine
    model: nn.Module
    proxies: Proxies
    units: set[nn.Module]
    recomputed: set[nn.Module]
    is_seeded: bool
    has_blocks: bool

    def open(self, shards: Shards, own_dtypes: dict[str, torch.dtype]) -> None:
        self._device = shards.ranks.device
        self.shards = shards
        self.optimizers = Optimizers(shards, shards.ranks)
        self._parameters = Parameters(self.shards, self.model, self.units)
        if not self.has_blocks:
            self._parameters.before_training = self._follow_model
        self._take(own_dtypes)

    def sync(self) -> None:
        """Brings the engine up to date with what the program has assigned to the model."""
        self._follow_model()
        self.proxies.sync_buffers()

    def _take(self, own_dtypes: dict[str, torch.dtype]) -> None:
        self.shards.open(self.model, own_dtypes, self.optimizers.callbacks())
        self._parameters.take()
        # The engine recomputes no block of a pipeline, and _pipeline.py does.
        recomputed = self.recomputed & self.proxies.units
        self.proxies.hook(self.model, self._parameters, self._device, recomputed, self.is_seeded)
        slots = {id(slot.parameter): slot for slot in self.shards.slots}
        named = self.model.named_parameters(remove_duplicate=False)
        self.slots_by_name = {name: slots[id(each)] for name, each in named if id(each) in slots}

    def _follow_model(self) -> None:
        if not self._parameters.has_changed():
            return
        if self.has_blocks or self.shards.mesh.is_split:
            raise UsageError(
                "a parameter of a split model was added, removed, replaced or unfrozen after "
                "stretto.wrap: do that before"
            )
        self._parameters.give_back()
        new = {each: attributes_now(each) for each in self.model.modules() if not is_marked(each)}
        # One that has been frozen may train again, and keeps its master weights for that.
        paused = [
            x.parameter for x in self.shards.slots if x.can_train and not x.parameter.requires_grad
        ]
        with torch.no_grad(), self.shards.taken_out({id(each) for each in self.model.parameters()}):
            named = self.model.named_parameters(remove_duplicate=False)
            own_dtypes = {name: each.dtype for name, each in named}
            for each in paused:
                each.requires_grad_()
            _old_proxies = self.proxies.start_again()
            self.engine.lay_out_again(self.proxies.of(self.model))
            for each in paused:
                each.requires_grad_(False)
            self._take(own_dtypes)
        copy_without_additions(self.model, new)
        self.optimizers.forget_layout()
