"""Chooses a model's units: the modules that FSDP gathers at once, and recomputation runs again."""

from collections.abc import Iterable, Iterator

from torch import nn

from ._errors import UsageError

Units = type[nn.Module] | Iterable[type[nn.Module]] | int | None

# Their forward reads their children's weights without calling them.
_INDIVISIBLE = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


def choose_units(model: nn.Module, units: Units) -> set[nn.Module]:
    if units is None:
        return set(_repeated_blocks(model))
    if isinstance(units, int):
        if units < 1 or isinstance(units, bool):
            raise UsageError(f"units is {units}: give a class, or a least number of parameters")
        chosen: set[nn.Module] = set()
        _choose_by_size(model, units, chosen)
        return chosen - {model}
    return _of_classes(
        model,
        tuple(units) if isinstance(units, Iterable) and not isinstance(units, str) else (units,),
    )


def innermost(units: set[nn.Module]) -> set[nn.Module]:
    return {unit for unit in units if len(units.intersection(unit.modules())) == 1}


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward and not isinstance(
        module, nn.ParameterList | nn.ParameterDict
    )


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The items of the outermost lists and sequences."""
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        if not (is_list and has_forward(child)):
            yield from _repeated_blocks(child)
        elif next(child.parameters(), None) is not None:
            yield child


def _choose_by_size(module: nn.Module, least: int, chosen: set[nn.Module]) -> int:
    """Returns the number of its parameters that lie in no unit."""
    if isinstance(module, _INDIVISIBLE) or nn.utils.parametrize.is_parametrized(module):
        left = sum(parameter.numel() for parameter in module.parameters())
    else:
        left = sum(parameter.numel() for parameter in module.parameters(recurse=False))
        left += sum(_choose_by_size(child, least, chosen) for child in module.children())
    if left < least or not has_forward(module):
        return left
    chosen.add(module)
    return 0


def _of_classes(model: nn.Module, classes: tuple[type[nn.Module], ...]) -> set[nn.Module]:
    inside = [module for module in model.modules() if module is not model]
    for kind in classes:
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise UsageError(f"units takes classes of modules or a number, and got {kind!r}")
        matches = [module for module in inside if isinstance(module, kind)]
        if not matches:
            known = ", ".join(sorted({type(module).__name__ for module in inside}))
            raise UsageError(f"units names {kind.__name__}, and the model holds only: {known}")
        if not all(map(has_forward, matches)):
            raise UsageError(f"a {kind.__name__} is never called: make units of what it holds")
    return {module for module in inside if isinstance(module, classes)}
