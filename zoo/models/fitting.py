"""Puts a file's weights into a module: by name, or as a port from another framework."""

from dataclasses import dataclass, field, replace

from torch import nn

from zoo.checkpoints.arrays import dequantized
from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.encodings.table import gathered
from zoo.checkpoints.huggingface.configs import is_adapter
from zoo.errors import blaming
from zoo.models import qint8
from zoo.models.matching import Mismatch, match, pair_names
from zoo.models.porting.conventions import in_torch_conventions
from zoo.models.porting.port import is_foreign, port
from zoo.models.torch_state import from_state_dict, to_state_dict


@dataclass
class Fit:
    module: nn.Module  # the one given, or a quantized copy of it for a dynamically quantized file
    weights: Checkpoint  # under the module's names
    notes: list[str] = field(default_factory=list)
    mapping: dict[str, str] = field(default_factory=dict)  # of a port: the file's layer to the model's

    def load(self) -> nn.Module:
        own = from_state_dict(self.module.state_dict())
        wanted_as_float = {name for name, tensor in own.items() if not tensor.quantization}
        weights = self.weights.mapped(lambda name, tensor: dequantized(tensor) if name in wanted_as_float else tensor)
        state = to_state_dict(weights)
        with blaming("the model refuses the weights"):
            self.module.load_state_dict(state, strict=True)
        return self.module


def fit(checkpoint: Checkpoint, module: nn.Module, map_file: str | None = None) -> Fit:
    try:
        return _fit(checkpoint, module, map_file)
    except Mismatch as error:
        source = checkpoint.paths[0] if checkpoint.paths else "the file"
        error.args = (f"{source} does not fit the model: {error}".replace(" \n", "\n"),)
        raise


def _fit(checkpoint: Checkpoint, module: nn.Module, map_file: str | None) -> Fit:
    checkpoint = gathered(checkpoint)
    if is_adapter(checkpoint) and not any("lora" in name for name in module.state_dict()):
        raise Mismatch("it is only a LoRA adapter. Merge it first, with `zoo convert --base MODEL`.")
    if quantized := qint8.dynamic_layers_in(checkpoint.entries):
        module = _quantized_like(checkpoint, module, quantized)
    own = from_state_dict(module.state_dict())
    mapping: dict[str, str] = {}
    checkpoint, notes, by_order = in_torch_conventions(checkpoint, module, own)
    checkpoint = _without_zero_biases(checkpoint, own, notes)
    if map_file or by_order or is_foreign(checkpoint, own):
        checkpoint, mapping, changes = port(checkpoint, module, own, map_file, by_order)
        notes += changes
    unsaved = [name for name, _ in module.named_buffers() if name not in own]
    weights, more_notes = match(checkpoint, own, unsaved)
    return Fit(module, weights, notes + more_notes, mapping)


def _quantized_like(checkpoint: Checkpoint, module: nn.Module, layers: list[str]) -> nn.Module:
    if qint8.dynamic_layers_in(module.state_dict()):
        return module
    if any(f"{layer}.scale" in checkpoint and checkpoint[f"{layer}.scale"].numpy() != 1 for layer in layers):
        raise Mismatch(
            "it is the state of a statically quantized model, and the model is a float one. "
            "Give a factory that builds the quantized model."
        )
    pairs = pair_names(layers, [name for name, _ in module.named_modules()])
    return qint8.quantize_dynamic(module, pairs)


def _without_zero_biases(checkpoint: Checkpoint, model: Checkpoint, notes: list[str]) -> Checkpoint:
    """Some quantizers give every layer a bias, also those that had none."""
    biases = [name.removesuffix("weight") + "bias" for name, tensor in checkpoint.items() if tensor.coding]
    if not (biases := [name for name in biases if name in checkpoint]):
        return checkpoint
    paired = set(pair_names(checkpoint, model).values())
    if dropped := [name for name in biases if name not in paired and not checkpoint[name].numpy().any()]:
        notes.append(f"dropped {listing(dropped)}, which are all zeros: the model has no such biases")
    return replace(
        checkpoint, entries={name: entry for name, entry in checkpoint.entries.items() if name not in dropped}
    )
