"""int4-weights for a language model's ONNX graph."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import xxhash

from zoo.checkpoints.checkpoint import listing
from zoo.converters.onnx import n_bits, smaller
from zoo.converters.onnx.tables import quantize_tables
from zoo.converters.quantize.texts import texts_of
from zoo.converters.weights import int4_weights
from zoo.errors import BadInput
from zoo.models.gguf.architectures import HEAD
from zoo.models.gguf.tensors import renamed
from zoo.models.texts import unlimited
from zoo.models.torch_state import from_state_dict
from zoo.options import ConvertOptions
from zoo.pipeline.convert import calibration
from zoo.pipeline.convert.result import Conversion
from zoo.tasks.base import Task


class GraphPlan:
    """Made before the export, which takes a while, so that what can't be done is refused at once."""

    def __init__(self, task: Task, asked: ConvertOptions) -> None:
        module: Any = task.module
        self.module = module
        config = (task.config.to_dict() if task.main_input else {}) | {"architectures": [type(module).__name__]}
        self.settings, self.asked = calibration.settings_for_int4(config), asked
        if task.name != "generate":
            raise BadInput(f"int4-weights calibrates a model for generating text, and not for the task {task.name}.")
        weights = from_state_dict({name: tensor.detach() for name, tensor in module.named_parameters()})
        self.source = renamed(weights, self.settings)
        tokenizer = getattr(task.medium.tokenizer, "backend_tokenizer", None)  # type: ignore[attr-defined]
        self.texts = texts_of(
            asked.data, tokenizer and unlimited(copy.deepcopy(tokenizer)), self.settings, calibrates=True
        )
        self.held_out = calibration.held_out(task, self.texts) if asked.data else None

    def quantize(self, graph: onnx.ModelProto, keep_float: Sequence[str], result: Conversion) -> str:
        """Changes the graph in place, and says what it was calibrated on. Exporters rename, so values pair them."""
        spared, tensors = smaller.spared_nodes(graph, keep_float), self.source.tensors
        matrices = [
            name for name, tensor in tensors.items() if len(tensor.shape) == 2 and name.startswith(("blk.", HEAD))
        ]
        names = {_digest(tensors[name].numpy()): name for name in matrices}
        found = [(names.get(_digest(product.matrix)), product) for product in n_bits.products_in(graph.graph)]
        chosen = [
            (name, product)
            for name, product in found
            if name and product.node.name not in spared and tensors[name].shape[1] % int4_weights.RUN == 0
        ]
        types = {name: int4_weights.block_type(8 if name.startswith(HEAD) else 4) for name, _ in chosen}
        if left := [self.source.sources[name] for name in matrices if name not in types]:
            result.notes.append(f"left in float, as spared or of a width that is no multiple of 32: {listing(left)}")
        rows, calibrated_on = calibration.calibrated(
            self.module, self.settings, self.source, types, self.texts, self.asked
        )
        n_bits.replace_products(
            graph,
            {
                product.node.output[0]: (product, int4_weights.Packed.of(rows[name], tensors[name].shape[1]))
                for name, product in chosen
            },
        )
        tables = {tensor.name for tensor in graph.graph.initializer if tensor.dims[:1] == [self.settings.vocabulary]}
        others = {node.name for node in graph.graph.node if node.op_type == "Gather" and node.input[0] not in tables}
        quantize_tables(graph.graph, spared | others)
        return calibrated_on


def _digest(matrix: np.ndarray) -> tuple[tuple[int, ...], int]:
    return matrix.shape, xxhash.xxh3_128_intdigest(np.ascontiguousarray(matrix, np.float32).data)
