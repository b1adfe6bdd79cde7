"""Keras's, Flax's and Paddle's names and axis orders as torch's. A name that the model has too is left alone."""

import re
from collections import Counter
from dataclasses import replace

from torch import nn

from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.io.streams import viewed
from zoo.checkpoints.io.strided import permuted, transposed
from zoo.checkpoints.tensor import Tensor
from zoo.models.matching import COUNTER, Mismatch, pair_names
from zoo.models.porting import llama_cpp

_ROLES = {
    **dict.fromkeys(("kernel", "depthwise_kernel", "gamma", "scale", "embedding", "embeddings"), "weight"),
    **dict.fromkeys(("moving_mean", "mean", "_mean"), "running_mean"),
    **dict.fromkeys(("moving_variance", "var", "_variance"), "running_var"),
    "beta": "bias",
}
# A Keras file of weights alone has only the class and the position. A norm may lack either of its first two.
_BY_POSITION = {
    ("dense|conv", 1): ("kernel",),
    ("dense|conv", 2): ("kernel", "bias"),
    ("embedding", 1): ("embeddings",),
    ("(layer|group)_normalization", 2): ("gamma", "beta"),
    ("batch_normalization", 4): ("gamma", "beta", "moving_mean", "moving_variance"),
}
_CAUTION = (
    "{} puts channels last, so a linear layer after a flattened image sees another order, and its norms default to "
    "other epsilons than torch's. Prove the port with --inputs and --expect"
)


def in_torch_conventions(
    checkpoint: Checkpoint, module: nn.Module, model: Checkpoint
) -> tuple[Checkpoint, list[str], bool]:
    """The checkpoint, notes, and whether its layers have still to be paired with the model's."""
    if "general.architecture" in checkpoint.metadata:
        return *llama_cpp.with_model_names(checkpoint, model), False
    framework = checkpoint.metadata.get("framework")
    if framework not in ("keras", "flax", "paddle"):
        return checkpoint, [], False
    paired = {given: wanted for wanted, given in pair_names(checkpoint, model).items()}
    linear = {f"{name}.weight".lstrip(".") for name, layer in module.named_modules() if isinstance(layer, nn.Linear)}
    counts = Counter(name.rpartition(".")[0] for name in checkpoint)
    shapes = {tensor.shape for tensor in model.values()}
    entries, moved = {}, []
    for name, tensor in checkpoint.items():
        new_name, variable = (name, "") if name in paired else _renamed(name, counts)
        if variable.endswith("kernel") and len(tensor.shape) > 1:
            tensor = _outputs_first(tensor, shapes)
        elif framework == "paddle" and len(tensor.shape) == 2:
            is_linear = paired[name] in linear if name in paired else variable == "weight" and "emb" not in name.lower()
            tensor = transposed(tensor) if is_linear else tensor
        if new_name in entries:
            raise Mismatch(f"{name} and another tensor would both be {new_name}")
        entries[new_name] = tensor
        moved += [name] * (tensor is not checkpoint[name])
    notes = [f"put the outputs first in {listing(moved)}"] if moved else []
    if moved and framework != "paddle":
        notes.append(_CAUTION.format(framework.capitalize()))
    # The result is torch's, and must not be turned round again when a copy of it is read.
    metadata = {key: text for key, text in checkpoint.metadata.items() if key != "framework"}
    named = pair_names(entries, model)
    unpaired = len(named) < len(entries) and any(name not in named and not name.endswith(COUNTER) for name in model)
    return replace(checkpoint, entries=entries, metadata=metadata), notes, unpaired and framework != "paddle"


def _renamed(name: str, counts: Counter[str]) -> tuple[str, str]:
    """torch's name, and what the framework calls the variable."""
    layer, _, variable = name.rpartition(".")
    if layer.endswith(".vars") and variable.isdecimal() and int(variable) < (count := counts[layer]):
        kind = layer.split(".")[-2]
        known = [
            names
            for (start, size), names in _BY_POSITION.items()
            if size == count and re.match(f"(depthwise_)?({start})", kind)
        ]
        if known:
            layer, variable = layer.removesuffix(".vars"), known[0][int(variable)]
    layer = re.sub(r"^(params|batch_stats)(\.|$)", "", layer)
    return f"{layer}.{_ROLES.get(variable, variable)}".lstrip("."), variable


def _outputs_first(kernel: Tensor, model_shapes: set[tuple[int, ...]]) -> Tensor:
    *window, inputs, outputs = range(len(kernel.shape))
    usual = permuted(kernel, (outputs, inputs, *window))
    depthwise = (kernel.shape[-2] * kernel.shape[-1], 1, *kernel.shape[:-2])
    if window and usual.shape not in model_shapes and depthwise in model_shapes:
        return viewed(permuted(kernel, (inputs, outputs, *window)), depthwise)
    return usual
