"""int4-weights for any graph: each product with a stored matrix, rounded for the inputs that samples give it."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import onnx
import torch

from zoo.checkpoints.checkpoint import listing
from zoo.converters.onnx import n_bits
from zoo.converters.onnx.stepping import Stepper, has_bodies
from zoo.converters.onnx.survey import Feed
from zoo.converters.quantize import matrices
from zoo.converters.weights.int4_weights import RUN, Packed, block_type
from zoo.errors import BadInput, blaming

_MOST_CORRELATED = 8192  # inputs of one layer; past this, plain rounding saves gigabytes


def quantize(
    model: onnx.ModelProto, feeds: Sequence[Feed], spared: Collection[str], vocabulary: int | None
) -> list[str]:
    """Changes the graph in place, and returns notes. A language model's head gets 8 bits."""
    products = list(n_bits.products_in(model.graph))
    chosen = {one.node.output[0]: one for one in products if one.node.name not in spared and one.shape[1] % RUN == 0}
    if not chosen:
        raise BadInput(f"there is nothing to quantize: no matrix is left whose width is a multiple of {RUN}")
    is_calibrated, packed = bool(feeds) and not has_bodies(model), {}
    for result, inputs in _inputs_of(model, chosen, feeds) if is_calibrated else ((name, None) for name in chosen):
        weights, (outputs, width) = torch.tensor(chosen[result].matrix), chosen[result].shape
        kind = block_type(8 if outputs == vocabulary else 4)
        if not (weights.isfinite().all() and (inputs is None or inputs.isfinite().all())):
            raise BadInput(f"{chosen[result].node.name} meets values that are not finite: spare it with --keep-float")
        if inputs is None or width > _MOST_CORRELATED:
            rounded = matrices.nearest(weights, kind.grid)
        else:
            rounded = matrices.compensated(weights, inputs.T @ inputs, kind.grid)
        packed[result] = chosen[result], Packed.of(kind.packed(rounded), width)
    left = [one.node.name for one in products if one.node.output[0] not in chosen]
    n_bits.replace_products(model, packed)
    notes = [f"left in float, as spared or of a width that is no multiple of {RUN}: {listing(left)}"] * bool(left)
    return notes + ["nothing was calibrated: that needs real samples, and a graph without branches"] * (
        not is_calibrated
    )


def _inputs_of(
    model: onnx.ModelProto, results: Collection[str], feeds: Sequence[Feed]
) -> Iterator[tuple[str, torch.Tensor]]:
    stepper = Stepper(model, feeds)
    values = stepper.given()
    for node in stepper.walk("calibrating", values):
        if node.output[0] in results:
            rows = np.asarray(values.get(node.input[0], stepper.constants.get(node.input[0])))
            yield node.output[0], torch.from_numpy(rows.reshape(-1, rows.shape[-1]))
        with blaming("the graph can't be calibrated"):
            values |= stepper.compute(node, values)
