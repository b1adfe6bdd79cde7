"""One batch of inputs, and the names that a model's outputs go by."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

LABELS = "labels"
RESULT_OF = "out_"  # before the name of a graph's output that an input has too
_PADDING_MASKS = {"attention_mask": False, "src_key_padding_mask": True}  # and whether a mark means padding


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Any]  # by the model's argument names
    positional: int  # how many of the first inputs are passed without their names
    labels: Any = None
    kind: str = "inputs"  # noise, sentences, photographs, data or inputs
    unread: tuple[str, ...] = ()  # arrays of the inputs file that the model does not take

    @classmethod
    def of_values(cls, module: nn.Module, inputs: Any, labels: Any = None, kind: str = "inputs") -> "Batch":
        """`inputs` is one tensor, a tuple or list of arguments, or a mapping of keyword arguments."""
        inputs, labels = tree_map_only(np.ndarray, torch.tensor, (inputs, labels))
        if isinstance(inputs, Mapping):
            return cls(dict(inputs), 0, labels, kind)
        values = list(inputs) if type(inputs) in (tuple, list) else [inputs]
        names = argument_names(module)
        names += [f"input_{index}" if index else "input" for index in range(len(names), len(values))]
        return cls(dict(zip(names, values, strict=False)), len(values), labels, kind)

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: tensor for key, value in self.inputs.items() for name, tensor in named_tensors(key, value)}

    @property
    def size(self) -> int:
        return next((len(tensor) for tensor in self.tensors.values() if tensor.ndim), 0)

    @property
    def is_dense(self) -> bool:
        return all(tensor.layout == torch.strided for tensor in self.tensors.values())

    @property
    def shape(self) -> str:
        return ";".join(",".join(map(str, tensor.shape)) for tensor in self.tensors.values())

    @property
    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        pairs = list(self.inputs.items())
        return tuple(value for _, value in pairs[: self.positional]), dict(pairs[self.positional :])

    @property
    def kept(self) -> torch.Tensor | None:
        """For each sample and position, whether it is no padding. None where nothing is."""
        decodes = any(name.startswith("decoder_") for name in self.inputs)
        for name, marks_padding in _PADDING_MASKS.items():
            mask = self.inputs.get(f"decoder_{name}" if decodes else name)
            if isinstance(mask, torch.Tensor) and mask.ndim == 2:
                plain = marks_padding or bool(((mask == 0) | (mask == 1)).all())
                kept = (mask == 0) if marks_padding else (mask != 0)
                return kept if plain and kept.any() and not kept.all() else None
        return None

    def feed(self, model: Callable[..., Any]) -> Any:
        args, kwargs = self.arguments
        return model(*args, **kwargs)

    def mapped(self, change: Callable[[torch.Tensor], Any]) -> "Batch":
        inputs, labels = tree_map_only(torch.Tensor, change, (self.inputs, self.labels))
        return replace(self, inputs=inputs, labels=labels)

    @property
    def for_the_encoder(self) -> "Batch":
        return Batch({name: value for name, value in self.inputs.items() if not name.startswith("decoder_")}, 0)

    def rows(self, which: slice | list[int]) -> "Batch":
        """Tensors that are not as long as the batch, such as a mask shared by all samples, stay whole."""
        size = self.size
        return self.mapped(lambda tensor: tensor[which] if tensor.shape[:1] == (size,) else tensor)

    def resized(self, size: int) -> "Batch":
        """Samples repeat where there are too few."""
        return self.rows([index % self.size for index in range(size)])

    @property
    def length(self) -> int:
        """Of a batch of tokens."""
        return next((tensor.shape[1] for tensor in self.tensors.values() if tensor.ndim == 2), 0)

    def with_tensors(self, tensors: Iterable[torch.Tensor]) -> "Batch":
        """In the place of its inputs, in their order."""
        given = iter(tensors)
        return replace(self, inputs=tree_map_only(torch.Tensor, lambda _: next(given), self.inputs))

    def pieces(self, size: int) -> Iterator["Batch"]:
        return (self.rows(slice(start, start + size)) for start in range(0, self.size, size))


class WithNamedInputs(nn.Module):
    """For inputs whose names need not be Python's, as a graph's."""

    input_names: list[str]


def argument_names(module: nn.Module) -> list[str]:
    if isinstance(module, WithNamedInputs):
        return list(module.input_names)
    parameters = inspect.signature(module.forward).parameters.values()
    return [item.name for item in parameters if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD)]


def keyword_names(module: nn.Module) -> list[str]:
    if isinstance(module, WithNamedInputs):
        return list(module.input_names)
    parameters = inspect.signature(module.forward).parameters.values()
    return [item.name for item in parameters if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)]


def takes_any_keyword(module: nn.Module) -> bool:
    """transformers' models take any keyword and drop those that they don't know, so theirs says nothing."""
    parameters = inspect.signature(module.forward).parameters.values()
    return not hasattr(module, "main_input_name") and any(item.kind is item.VAR_KEYWORD for item in parameters)


def named_tensors(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors inside tuples, lists, mappings and dataclasses."""
    members: Any = ()
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping):
        members = value.items()
    elif isinstance(value, tuple | list):
        members = enumerate(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        members = vars(value).items()
    for key, member in members:
        yield from named_tensors(f"{name}.{key}" if name else str(key), member)


def named_outputs(result: Any) -> dict[str, torch.Tensor]:
    """A mapping's tensors keep their keys, with the logits first. Others are `output`, or `output.0` and so on."""
    outputs = dict(named_tensors("" if isinstance(result, Mapping) else "output", result))
    return {"logits": outputs["logits"], **outputs} if "logits" in outputs else outputs


def positions_of(name: str, output: torch.Tensor, kept: torch.Tensor | None) -> torch.Tensor | None:
    """`kept` in a shape that broadcasts to an output, if that has a value for each position."""
    if kept is None or name.startswith("encoder_"):
        return None
    if output.ndim == 4 and (output.shape[0], output.shape[2]) == kept.shape:  # keys, values or attention, by head
        return kept[:, None, :, None].to(output.device)
    if output.shape[:2] == kept.shape and (output.ndim > 2 or name.endswith("_logits")):
        return kept.reshape(*kept.shape, *[1] * (output.ndim - 2)).to(output.device)
    return None


def without_padding(outputs: Mapping[str, torch.Tensor], kept: torch.Tensor | None) -> dict[str, torch.Tensor]:
    """Zeros in its place."""
    return {
        name: output if (where := positions_of(name, output, kept)) is None else output.masked_fill(~where, 0)
        for name, output in outputs.items()
    }
