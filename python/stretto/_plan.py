"""Reads a plan, which maps names of modules to styles, and finds how each parameter is split."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import nn

from _stretto.torch_internals import parameter_dict

from ._errors import UsageError
from ._transformer import transformer_in

Plan = Mapping[str, str]


class Split(NamedTuple):
    dimension: int
    # The dimension is this many equal matrices side by side, and a rank has a share of each.
    parts: int = 1


class Linear(NamedTuple):
    """By columns, a layer gives a share of its outputs, and by rows it takes one of its inputs."""

    by: Literal["columns", "rows"]
    # The features on that side are whole outside the layer.
    is_whole_outside: bool = False
    parts: int = 1


_LINEAR = {
    "colwise": Linear("columns"),
    "colwise_gather_output": Linear("columns", is_whole_outside=True),
    "packed_colwise": Linear("columns", parts=2),
    "rowwise": Linear("rows"),
    "rowwise_split_input": Linear("rows", is_whole_outside=True),
    "packed_rowwise": Linear("rows", parts=2),
}
_OTHERS = ("embedding_rowwise", "replicated_with_grad_allreduce", "mla_kv_a_proj", "moe_tp_experts")
# The last two say where experts lie, which `expert` decides.
_WHOLE = ("replicate", "grouped_gemm", "ep_router")


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_transposed(module)


def is_transposed(module: nn.Module) -> bool:
    """The Conv1D of transformers is a linear layer whose weight is inputs by outputs."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def features_of(layer: nn.Module) -> tuple[int, int]:
    """Its inputs and outputs."""
    rows, columns = parameter_dict(layer)["weight"].shape
    return (rows, columns) if is_transposed(layer) else (columns, rows)


@dataclass
class TensorPlan:
    """What each module does on tensor ranks. Making one does not change the model."""

    size: int = 1
    splits: dict[tuple[nn.Module, str], Split] = field(default_factory=dict)
    # Each with the number of its split features.
    linears: dict[nn.Module, tuple[Linear, int]] = field(default_factory=dict)
    embeddings: set[nn.Embedding] = field(default_factory=set)
    # The modules that have the other styles, and those around fused layers.
    others: dict[nn.Module, str] = field(default_factory=dict)
    parents: dict[nn.Module, nn.Module] = field(default_factory=dict)

    @classmethod
    def read(cls, model: nn.Module, plan: Plan | None, size: int) -> "TensorPlan":
        made = cls(size, parents={c: m for m in model.modules() for c in m.children()})
        styles = _without_cut_heads(model, dict(_matches(model, plan)), size)
        for name, style in styles.items():
            made._add(model, name, style, styles)
        made._split_ties(model)
        if not made.splits:
            raise UsageError(
                f"tensor ranks have nothing to split in a {type(model).__name__}: give a plan, as "
                'in plan={"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}, or use sharding'
            )
        return made

    def _add(self, model: nn.Module, name: str, style: str, styles: Plan) -> None:
        if style in _WHOLE:
            return
        if style not in (*_LINEAR, *_OTHERS):
            raise UsageError(
                f"{name!r} has the style {style!r}: give a plan with only "
                f"{', '.join([*_LINEAR, *_OTHERS, _WHOLE[0]])}"
            )
        path, _, key = name.rpartition(".")
        parent = model.get_submodule(path)
        if key in parameter_dict(parent):
            return self._add_parameter(name, parent, key, style)
        module = model.get_submodule(name)
        holders = [each for each in module.modules() if list(each.parameters(recurse=False))]
        embeddings = [each for each in holders if isinstance(each, nn.Embedding)]
        if embeddings and embeddings == holders and style in ("rowwise", "embedding_rowwise"):
            for each in embeddings:
                self._add_embedding(name, each)
            return None
        if style in _OTHERS[1:]:
            self.others[module] = style
            return None
        if style not in _LINEAR:
            raise _cannot_split(name, module, style)
        linear = _LINEAR[style]
        layers = _layers_in(name, module, style)
        if not linear.is_whole_outside:
            siblings = {
                child: styles.get(f"{path}.{each}".lstrip("."))
                for each, child in parent.named_children()
            }
            linear = self._fit(name, layers[0], linear, parent, siblings)
        for layer in layers:
            self._add_linear(name, layer, linear)
        return None

    def _fit(
        self,
        name: str,
        layer: nn.Module,
        linear: Linear,
        parent: nn.Module,
        siblings: dict[nn.Module, str | None],
    ) -> Linear:
        """Finds the parts of a fused layer."""
        if linear.by == "rows":
            return linear
        outputs = features_of(layer)[1]
        planned = [each for each, style in siblings.items() if style in _LINEAR]
        if isinstance(part := getattr(parent, "split_size", None), int) and outputs % part == 0:
            linear = linear._replace(parts=outputs // part)
            self.others[parent] = "split_size"
        elif len(planned) == 2 and _head_width(parent) is None:
            # Only a gate and its values, side by side, are twice what the next layer takes.
            inputs = features_of(_layers_in(name, planned[1], "rowwise")[0])[0]
            linear = linear._replace(parts=2) if outputs == 2 * inputs else linear
        return linear

    def _add_linear(self, name: str, layer: nn.Module, linear: Linear) -> None:
        by_columns = linear.by == "columns"
        dimension = int(by_columns == is_transposed(layer))
        self.linears[layer] = linear, features_of(layer)[by_columns]
        self._split(name, layer, "weight", Split(dimension, linear.parts))
        if by_columns and parameter_dict(layer).get("bias") is not None:
            self._split(name, layer, "bias", Split(0, linear.parts))

    def _add_embedding(self, name: str, embedding: nn.Embedding) -> None:
        if embedding.max_norm is not None or embedding.scale_grad_by_freq:
            raise _cannot_split(name, embedding, "embedding_rowwise")
        self.embeddings.add(embedding)
        self._split(name, embedding, "weight", Split(0))

    def _add_parameter(self, name: str, module: nn.Module, key: str, style: str) -> None:
        """The module's own forward then computes with its share. Unless that has split layers too,
        what it returns is this rank's term of a sum."""
        if style not in _LINEAR or _LINEAR[style].is_whole_outside:
            raise _cannot_split(name, parameter_dict(module)[key], style)
        if not any(map(is_linear, module.modules())):
            self.others[module] = "moe_tp_experts"
        dimensions, linear = parameter_dict(module)[key].dim(), _LINEAR[style]
        dimension = max(dimensions - (2 if linear.by == "columns" else 1), 0)
        self._split(name, module, key, Split(dimension, linear.parts))

    def _split(self, name: str, module: nn.Module, key: str, split: Split) -> None:
        features, spare = divmod(parameter_dict(module)[key].size(split.dimension), split.parts)
        if spare or features < self.size:
            raise UsageError(
                f"{self.size} tensor ranks cannot share the {features} features of {name!r}: "
                "leave it out of the plan, or use fewer"
            )
        self.splits[module, key] = split

    def _split_ties(self, model: nn.Module) -> None:
        """An embedding is split as the head that shares its weight is, and the other way round."""
        known = {parameter_dict(module)[key]: each for (module, key), each in self.splits.items()}
        for name, module in model.named_modules():
            for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                if parameter not in known or self.splits.get((module, key)) == known[parameter]:
                    continue
                is_free = (module, key) not in self.splits and known[parameter] == Split(0)
                if is_free and isinstance(module, nn.Embedding):
                    self._add_embedding(name, module)
                elif is_free and isinstance(module, nn.Linear):
                    self._add_linear(name, module, _LINEAR["colwise_gather_output"])
                else:
                    raise UsageError(
                        f"{name!r} shares its {key} with a module that the plan splits: give both "
                        "the same style, or leave both out"
                    )


def _matches(model: nn.Module, plan: Plan | None) -> Iterator[tuple[str, str]]:
    """The names of modules and parameters, each with its style."""
    names = [name for name, _ in model.named_modules()][1:]
    names += [name for name, _ in model.named_parameters()]
    rules = getattr(transformer_in(model), "_tp_plan", None) or {} if plan is None else plan
    if not isinstance(rules, Mapping) or not all(isinstance(each, str) for each in rules):
        raise UsageError(f"plan is {plan!r}, and must map names of modules to styles")
    for rule, style in rules.items():
        # A wrapper or a head may add to the beginning of the names.
        pattern = re.compile(r"(.*\.)?" + re.escape(rule).replace(r"\*", "[^.]*"))
        found = list(filter(pattern.fullmatch, names))
        if plan is not None and not found:
            raise UsageError(
                f"the plan's {rule!r} matches no module: names look like {names[-1]!r}"
            )
        yield from ((name, style) for name in found)


def _head_width(module: nn.Module) -> int | None:
    width = getattr(module, "head_dim", None) or getattr(module, "head_size", None)
    return width if isinstance(width, int) else None


def _without_cut_heads(model: nn.Module, styles: dict[str, str], size: int) -> dict[str, str]:
    """Where the ranks cannot share the heads, all compute the whole attention. Its projections are
    split all the same."""
    whole = set()
    for name, style in styles.items():
        path, _, key = name.rpartition(".")
        parent = model.get_submodule(path)
        width = _head_width(parent)
        if style != "colwise" or width is None or key in parameter_dict(parent):
            continue
        outputs = features_of(_layers_in(name, parent.get_submodule(key), style)[0])[1]
        heads = getattr(getattr(parent, "config", None), "num_attention_heads", size)
        if heads % size != 0 or (outputs % width == 0 and outputs // width % size != 0):
            whole.add(path)
    outside = {"colwise": "colwise_gather_output", "rowwise": "rowwise_split_input"}
    parameters = dict(model.named_parameters())
    return styles | {
        name: "replicate" if name in parameters else outside.get(style, "replicate")
        for name, style in styles.items()
        if name.rpartition(".")[0] in whole
    }


def _layers_in(name: str, module: nn.Module, style: str) -> list[nn.Module]:
    """The module itself, or in a wrapper of PEFT's the layers that take its style, the base first.
    Of LoRA's two factors, that is the one on the split side."""
    if is_linear(module):
        return [module]
    by_columns = _LINEAR[style].by == "columns"
    split, whole = ("lora_B", "lora_A") if by_columns else ("lora_A", "lora_B")
    layers: list[nn.Module] = []
    for key, child in module.named_children():
        if key in ("base_layer", "original_module"):
            layers.insert(0, child)
        elif key in (split, "modules_to_save"):
            layers += child.children()
        elif key != whole and any(True for _ in child.parameters()):
            raise _cannot_split(f"{name}.{key}", child, style)
    if not layers or not all(map(is_linear, layers)):
        raise _cannot_split(name, module, style)
    return layers


def _cannot_split(name: str, what: object, style: str) -> UsageError:
    return UsageError(
        f"{name!r} is a {type(what).__name__} that cannot be split as {style}: give a plan without "
        "it and the layers that it works with, or use sharding or a pipeline"
    )
