"""The values of a message that the native module has no encoding for. It calls these."""

import io
import pickle
from typing import Any

import torch
from torch import Tensor, nn

from .._sharded_tensor import plain


def plain_tensor(value: object) -> Tensor | None:
    """The values of a dense tensor or parameter, which travel as they are. Else None."""
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return None
    if value.is_nested or value.is_quantized or value.is_meta:
        return None
    values = plain(value.detach())
    return values if type(values) is Tensor else None


def dumps(value: object) -> tuple[bytes, list[Tensor]]:
    """The tensors inside it stay out of the pickle."""
    tensors: list[Tensor] = []
    # Each is held, so that no other takes its id.
    places: dict[int, tuple[int, object]] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, each: object) -> int | None:
            # A module's parameter must arrive as one. It pickles its values as a plain tensor.
            if type(each) is nn.Parameter:
                return None
            if id(each) not in places:
                if (values := plain_tensor(each)) is None:
                    return None
                places[id(each)] = len(tensors), each
                tensors.append(values)
            return places[id(each)][0]

    file = io.BytesIO()
    Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue(), tensors


def loads(pickled: bytes, tensors: list[Tensor]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Tensor:
            return tensors[place]

    return Unpickler(io.BytesIO(pickled)).load()
