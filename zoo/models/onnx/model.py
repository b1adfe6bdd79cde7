"""A graph as a model: what its inputs declare, and the tokenizer or processor that lies beside it."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from onnx_ir import TensorType, Value

from zoo.checkpoints.huggingface import model_files
from zoo.checkpoints.io.paths import in_any_case
from zoo.errors import BadInput, blaming
from zoo.models.batch import WithNamedInputs
from zoo.models.build import Model
from zoo.models.onnx.finding import folder_of
from zoo.models.onnx.graph import Graph
from zoo.models.records import ModelRecord

MAIN_INPUTS = ("input_ids", "pixel_values", "input_values", "input_features")  # transformers' names
_PASS_ON = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Slice")
_TABLES = {"Gather": {1: 0}, "GatherBlockQuantized": {1: 0}, "EmbedLayerNormalization": {0: 2, 1: 4, 8: 3}}
_LOADERS = {"image_processor": "AutoImageProcessor", "feature_extractor": "AutoFeatureExtractor"}


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype
    shape: tuple[int | str | None, ...] | None  # a size, the name of one that is open, or neither
    rows: int | None = None  # of the smallest table in which its values are looked up

    @classmethod
    def of(cls, value: Value, graph: Graph) -> "Input":
        if not isinstance(value.type, TensorType) or value.type.dtype.is_string():
            raise BadInput(f"the input {value.name} of {graph.path.name} is {value.type}, and zoo gives only numbers.")
        sizes: Any = None if value.shape is None else [getattr(size, "value", size) for size in value.shape]
        shape = None if sizes is None else tuple(None if size in (-1, 0, "", "?") else size for size in sizes)
        return cls(str(value.name), value.type.dtype.numpy(), shape, min(_tables_of(value, graph), default=None))


class Signature(WithNamedInputs):
    """Stands where a module would, for the tasks that ask what a model takes."""

    def __init__(self, graph: Graph, config: dict[str, Any]) -> None:
        super().__init__()
        self.inputs = {str(value.name): Input.of(value, graph) for value in graph.inputs}
        self.input_names = list(self.inputs)
        self.ranks = {str(value.name): None if value.shape is None else len(value.shape) for value in graph.outputs}
        plain = {name: value for name, value in config.items() if not isinstance(value, dict | list)}
        if main := next((name for name in MAIN_INPUTS if name in self.inputs), None):
            self.main_input_name = main
            plain["vocab_size"] = self.inputs[main].rows or plain.get("vocab_size", 0)
        self.config = SimpleNamespace(**plain)


class GraphModel(Model):
    @classmethod
    def of(cls, graph: Graph) -> "GraphModel":
        config, path = {}, in_any_case(folder_of(graph.path), model_files.CONFIG)
        with suppress(OSError, ValueError, TypeError):  # It may be any program's.
            config = dict(json.loads(path.read_bytes()))
        record = ModelRecord(graph.path.name, "onnx", str(graph.path), registered=False)
        return cls(record, Signature(graph, config), "the graph's own")

    def companion(self, name: str) -> Any:
        folder = folder_of(Path(self.record.architecture))
        is_there = model_files.is_tokenizer if name == "tokenizer" else "preprocessor_config.json".__eq__
        if not any(is_there(path.name.lower()) for path in folder.iterdir()):
            return None
        from zoo.models import transformers_models

        if name != "tokenizer":
            return transformers_models.companion(self._in(folder), _LOADERS[name])
        if (path := in_any_case(folder, "tokenizer.json")).is_file():
            from transformers import PreTrainedTokenizerFast

            from zoo.models.texts import read_tokenizer

            with blaming(f"can't read {path}"):
                found = PreTrainedTokenizerFast(tokenizer_object=read_tokenizer(path))
        else:
            found = transformers_models.companion(self._in(folder), "AutoTokenizer")
        found.pad_token = found.pad_token or found.convert_ids_to_tokens(
            getattr(self.module.config, "pad_token_id", 0) or 0
        )
        return found

    def _in(self, folder: Path) -> ModelRecord:
        return ModelRecord(self.record.name, "hf", str(folder), registered=False)


def _tables_of(value: Value, graph: Graph) -> Iterator[int]:
    for node, at in value.uses():
        if node.op_type in _PASS_ON and at == 0:
            yield from _tables_of(node.outputs[0], graph)
        elif (place := _TABLES.get(node.op_type, {}).get(at)) is not None:
            table, axis = node.inputs[place], node.attributes.get_int("axis", 0)
            while table is not None and (maker := table.producer()) and maker.op_type in ("DequantizeLinear", "Cast"):
                table = maker.inputs[0]
            if table in graph.constants:
                yield graph.constants[table].shape[axis]
