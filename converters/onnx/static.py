"""Calibrated int8 as a QDQ graph. docs/rounding.md describes the method.

The graph is walked once, a node at a time, on all calibration samples. Each value is kept twice: as the float model
computes it, and as the nodes quantized so far do, so that every layer is fitted to the input that it will really get.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch.nn import functional

from zoo.converters.onnx.editing import replace_items
from zoo.converters.onnx.equalize import equalize
from zoo.converters.onnx.overflow import least_scales
from zoo.converters.onnx.plan import attributes, make_plan
from zoo.converters.onnx.ranges import Range, range_before_relu, range_of
from zoo.converters.onnx.smaller import output_axis, spared_nodes
from zoo.converters.onnx.stepping import Stepper
from zoo.converters.quantize.rounding import round_weights
from zoo.errors import BadInput, blaming

_MOST_ROWS = 1 << 14  # of inputs that a layer's Hessian is taken over
_MOST_CORRELATED = 8192  # inputs of one layer; past this, plain rounding saves gigabytes
_ROWS_TO_SMOOTH = 200  # Fewer can't show how far each channel reaches.
_LARGEST_BIAS = 2**30
_SEVEN_BITS, _SAFE_ZERO_POINT = 63, 64


def quantize_static(
    model: onnx.ModelProto,
    feeds: Sequence[Mapping[str, np.ndarray]],
    keep_float: Sequence[str],
    reduce_range: bool,
    are_typical: bool,
) -> None:
    """Changes the graph in place. Samples are typical if they are the user's, and so like those that it will get."""
    with blaming("the graph can't be calibrated"), torch.no_grad():
        _Quantizer(model, feeds, keep_float, _SEVEN_BITS if reduce_range else 127, are_typical).run()


class _Quantizer:
    def __init__(
        self,
        model: onnx.ModelProto,
        feeds: Sequence[Mapping[str, np.ndarray]],
        keep_float: Sequence[str],
        largest: int,
        are_typical: bool,
    ) -> None:
        self.graph, self.largest, self.are_typical = model.graph, largest, are_typical
        self.plan = make_plan(self.graph, spared_nodes(model, keep_float))
        if not self.plan.weighted:
            raise BadInput("there is nothing to quantize: the graph has no convolution or linear layer left")
        self.stepper = Stepper(model, feeds)
        self.constants = self.stepper.constants
        self.exact = self.stepper.given()
        self.actual = dict(self.exact)
        self.ranges: dict[str, Range] = {}
        self.nodes: list[onnx.NodeProto] = []

    def run(self) -> None:
        equalize(self.stepper, self.plan, self.exact)
        if self.plan.rectified:
            self._measure_sums()
        for node in self.stepper.walk("calibrating", self.exact, self.actual):
            self._add(node)
        needed = {name for node in self.nodes for name in node.input} | {item.name for item in self.graph.output}
        replace_items(self.graph.node, self.nodes)
        del self.graph.value_info[:], self.graph.initializer[:]
        self.graph.initializer.extend(
            numpy_helper.from_array(values, name) for name, values in self.constants.items() if name in needed
        )

    def _measure_sums(self) -> None:
        """A term's range depends on the other term, which the graph may compute later."""
        values = dict(self.exact)
        for node in self.stepper.walk("measuring sums", values):
            values |= self.stepper.compute(node, values)
            for name in self.plan.rectified.intersection(node.input):
                (other,) = set(node.input) - {name}
                terms = torch.from_numpy(values[name]), torch.from_numpy(values[other])
                self.ranges[name] = range_before_relu(name, *terms, self.are_typical)

    def _add(self, node: onnx.NodeProto) -> None:
        self.exact |= self.stepper.compute(node, self.exact)
        if node.name in self.plan.weighted:
            self._quantize_layer(node)
        else:
            unchanged = all(self.actual.get(name) is self.exact.get(name) for name in node.input)
            self.actual |= (
                {name: self.exact[name] for name in node.output if name}
                if unchanged
                else self.stepper.compute(node, self.actual)
            )
        self.nodes.append(node)
        if (name := node.output[0]) in self.plan.stored:
            values = torch.from_numpy(self.actual[name])
            self.ranges[name] = self.ranges.get(self.plan.inherited.get(name, name)) or range_of(
                name, torch.from_numpy(self.exact[name]), self.are_typical
            )
            self.actual[name] = self.ranges[name].rounded(values).numpy()
            node.output[0] = f"{name}.float"
            self._add_pair(node.output[0], name, self.ranges[name])

    def _quantize_layer(self, node: onnx.NodeProto) -> None:
        stored, output = self.constants[node.input[1]], node.output[0]
        axis = output_axis(node, 1, stored.ndim) or 0
        weights = torch.tensor(stored).movedim(axis, 0)  # output channels first
        inputs = torch.from_numpy(self.actual[node.input[0]])
        if (input_range := self.ranges.get(node.input[0])) is None:
            inputs, weights, input_range = self._enter_integers(node, inputs, weights)
        groups = attributes(node).get("group", 1)
        # Around a high zero point, any two codes are large enough to overflow, on samples still to come too.
        largest = _SEVEN_BITS if input_range.zero_point > _SAFE_ZERO_POINT else self.largest
        scales = weights.flatten(1).abs().amax(1) / largest
        channels = 1 if node.op_type == "Conv" else -1
        safe = least_scales(weights.movedim(channels, -1), inputs.movedim(channels, -1), input_range, groups)
        scales = scales.maximum(safe)
        float_bias = torch.tensor(self.constants[node.input[2]] if len(node.input) > 2 and node.input[2] else 0.0)
        scales = scales.maximum(float_bias.abs() / input_range.scale / 2**28)
        scales = torch.where(scales > 0, scales.clamp(min=1e-20), scales.max().clamp(min=1e-20))
        grouped = weights.reshape(groups, len(weights) // groups, -1)
        if grouped.shape[-1] <= _MOST_CORRELATED:
            hessian = sum(rows.transpose(1, 2) @ rows for rows in _rows(node, inputs, weights.shape, groups))
            codes = round_weights(grouped, scales.view(groups, -1), torch.as_tensor(hessian), largest)
        else:
            codes = (grouped / scales.view(groups, -1, 1)).round()
        codes = codes.reshape(weights.shape)
        rounded = (codes * scales.view(-1, *[1] * (codes.ndim - 1))).movedim(0, axis).contiguous().numpy()
        node.input[1:] = [
            self._add_constant(f"{node.name}/weight", codes.movedim(0, axis).to(torch.int8), scales, axis)
        ]
        result = torch.from_numpy(
            self.stepper.compute(node, {node.input[0]: inputs.numpy(), node.input[1]: rounded})[output]
        )

        if node.op_type == "Conv":
            # Only this layer's own error is made up for. Chasing that of earlier layers through ReLUs makes it grow.
            lost = {node.input[0]: inputs.mean(0, keepdim=True).numpy(), node.input[1]: stored - rounded}
            bias = torch.from_numpy(self.stepper.compute(node, lost)[output])[0].flatten(1).mean(1) + float_bias
            bias = bias.view(-1, *[1] * (result.ndim - 2))
        else:  # What brings each channel's mean back to the float model's, for the median sample.
            missed = torch.atleast_2d(torch.from_numpy(self.exact[output]) - result)
            bias = missed.reshape(len(missed), -1, missed.shape[-1]).mean(1).quantile(0.5, 0)
        if node.op_type == "MatMul":
            self.constants[f"{node.name}/bias"] = bias.flatten().numpy()
            self.nodes.append(helper.make_node("MatMul", list(node.input), [f"{output}.product"], node.name))
            node.CopyFrom(
                helper.make_node("Add", [f"{output}.product", f"{node.name}/bias"], [output], f"{node.name}/Add")
            )
        else:
            steps = scales * input_range.scale
            bias_codes = (bias.flatten() / steps).round().clamp(-_LARGEST_BIAS, _LARGEST_BIAS)
            node.input.append(self._add_constant(f"{node.name}/bias", bias_codes.to(torch.int32), steps, 0))
            bias = (bias_codes * steps).view(bias.shape)
        self.actual[output] = result.add_(bias).numpy()

    def _enter_integers(
        self, node: onnx.NodeProto, inputs: torch.Tensor, weights: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, Range]:
        """Quantizes a float input for this node alone. A matrix takes over half of each channel's excess range."""
        source = node.input[0]
        if node.op_type != "Conv" and len(inputs.reshape(-1, inputs.shape[-1])) >= _ROWS_TO_SMOOTH:
            reach = inputs.reshape(-1, inputs.shape[-1]).abs().amax(0)
            factors = (reach / reach.median().clamp(min=1e-20)).clamp(1, 1e4).sqrt()
            inputs, weights = inputs / factors, weights * factors
            self.constants[f"{node.name}/smoothing"] = (1 / factors).numpy()
            names = [source, f"{node.name}/smoothing"]
            source = f"{node.name}/smoothed"
            self.nodes.append(helper.make_node("Mul", names, [source], f"{node.name}/Mul"))
        is_typical = self.are_typical or any(item.name == node.input[0] for item in self.graph.input)
        only_looks_like_a_map = node.op_type != "Conv" and inputs.ndim == 4
        input_range = range_of(node.input[0], inputs.flatten(1) if only_looks_like_a_map else inputs, is_typical)
        node.input[0] = f"{node.name}/input"
        self._add_pair(source, node.input[0], input_range)
        return input_range.rounded(inputs), weights, input_range

    def _add_pair(self, source: str, target: str, chosen: Range) -> None:
        scale, zero_point, codes = (f"{target}.q_{part}" for part in ("scale", "zero_point", "codes"))
        self.constants |= {scale: np.array(chosen.scale, np.float32), zero_point: np.array(chosen.zero_point, np.uint8)}
        self.nodes.append(
            helper.make_node("QuantizeLinear", [source, scale, zero_point], [codes], f"{target}/Quantize")
        )
        self.nodes.append(
            helper.make_node("DequantizeLinear", [codes, scale, zero_point], [target], f"{target}/Dequantize")
        )

    def _add_constant(self, name: str, codes: torch.Tensor, scales: torch.Tensor, axis: int) -> str:
        parts = {
            "codes": codes.contiguous(),
            "scale": scales,
            "zero_point": torch.zeros(len(scales), dtype=codes.dtype),
        }
        self.constants |= {f"{name}.q_{part}": values.numpy() for part, values in parts.items()}
        inputs = [f"{name}.q_{part}" for part in parts]
        self.nodes.append(helper.make_node("DequantizeLinear", inputs, [name], f"{name}/Dequantize", axis=axis))
        return name


def _rows(node: onnx.NodeProto, inputs: torch.Tensor, shape: torch.Size, groups: int) -> Iterator[torch.Tensor]:
    """The vectors that the layer's weights multiply, as (groups, rows, inputs), a part at a time."""
    if node.op_type != "Conv":
        yield inputs.reshape(1, -1, inputs.shape[-1])[:, :_MOST_ROWS]
        return
    given, rank = attributes(node), inputs.ndim - 2
    pads, one_d = given.get("pads", [0] * 2 * rank), [1] * (2 - rank)
    padding = [pads[at + side * rank] for at in reversed(range(rank)) for side in (0, 1)]
    dilations, strides = ((*one_d, *given.get(name, [1] * rank)) for name in ("dilations", "strides"))
    generator = torch.Generator().manual_seed(0)
    for part in inputs.split(16):
        padded = functional.pad(part, padding)
        patches = functional.unfold(
            padded if rank == 2 else padded[:, :, None], (*one_d, *shape[2:]), dilations, 0, strides
        )
        kept = torch.randperm(patches.shape[-1], generator=generator)[: _MOST_ROWS // len(inputs)]
        yield patches[:, :, kept].unflatten(1, (groups, -1)).permute(1, 0, 3, 2).flatten(1, 2)
