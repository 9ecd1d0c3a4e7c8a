"""Deals a global batch to the data ranks, for `Engine.run` and `Engine.evaluate`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ._errors import UsageError, whole_number
from ._mesh import Mesh, share_sizes
from ._nested import map_tensors
from ._transformer import arguments_for, loss_in

# A tensor, or a tuple of two or more.
Values = Any
Microbatches = Sequence[tuple[Values, Values]] | Sequence[Mapping[str, Any]]
LossFunction = Callable[[Values, Values], Tensor | tuple[Tensor, int]]
# What a pipeline calls: with an index for inputs and targets, and with outputs and those targets.
Load = Callable[[int], tuple[list[Tensor], list[Tensor]]]
Score = Callable[[list[Tensor], list[Tensor]], tuple[Tensor, int]]


class Deal:
    """Index i goes to data rank i modulo their number. The ranks of a context group get the same
    microbatch. Expert ranks need each other in every pass, so all get equally many, and those past
    the end count for nothing."""

    def __init__(
        self, model: nn.Module, mesh: Mesh, microbatches: Microbatches, loss: LossFunction | None
    ) -> None:
        is_indexed = all(hasattr(microbatches, each) for each in ("__len__", "__getitem__"))
        keys: list[object] = list(microbatches) if isinstance(microbatches, Mapping) else []
        if not is_indexed or any(isinstance(key, str) for key in keys):
            raise UsageError(f"give a list of microbatches, not a {type(microbatches).__name__}")
        self._model = model
        self._mesh = mesh
        self._microbatches = microbatches
        self.loss = loss
        self._real = self.count = len(microbatches) * mesh.context.size
        if mesh.expert.size > 1:
            self.count += -self.count % mesh.data.size

    def own(self) -> range:
        return range(self._mesh.data.rank, self.count, self._mesh.data.size)

    def is_real(self, index: int) -> bool:
        return index < self._real

    def arguments(self, index: int) -> tuple[dict[str, Any], int]:
        """Those of a model that computes its own loss, and the count of that."""
        microbatch = self._item(index)
        if not isinstance(microbatch, Mapping):
            raise UsageError(
                "without a loss function, each microbatch must be a dict of the model's arguments"
            )
        arguments, count = arguments_for(self._model, microbatch, self._mesh.context)
        return arguments, count if self.is_real(index) else 0

    def pair(self, index: int) -> tuple[Values, Values]:
        microbatch = self._item(index)
        if not isinstance(microbatch, tuple | list) or len(microbatch) != 2:
            raise UsageError(
                "with a loss function, each microbatch must be a pair: (inputs, targets)"
            )
        return microbatch[0], microbatch[1]

    def score(self, index: int, outputs: Values, targets: Values) -> tuple[Tensor, int]:
        """The sum and the count that the loss function gives."""
        assert self.loss is not None
        result = self.loss(outputs, targets)
        if isinstance(result, Tensor):
            samples = len(targets if isinstance(targets, Tensor) else targets[0])
            result = result * samples, samples
        total, count = result[0], whole_number(result[1], "the loss's count")
        context = self._mesh.context
        own = share_sizes(count, context.size)[context.rank] if self.is_real(index) else 0
        return total if own == count else total * (own / count), own

    def compute(self, index: int) -> tuple[Tensor, int]:
        """Calls the whole model, and returns the sum of its loss, and the count."""
        if self.loss is None:
            arguments, count = self.arguments(index)
            return loss_in(self._model(**arguments)) * count, count
        device = self._mesh.everyone.device
        inputs, targets = map_tensors(self.pair(index), lambda x: x.to(device), "containers")
        return self.score(index, self._model(inputs), targets)

    def _item(self, index: int) -> Any:
        return self._microbatches[index % self._real // self._mesh.context.size]
