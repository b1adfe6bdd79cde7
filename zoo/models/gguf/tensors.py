"""A model's tensors under llama.cpp's names, and in its order of rows."""

from collections.abc import Iterator
from typing import NamedTuple

from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.huggingface.model_config import FLOATS
from zoo.checkpoints.io import strided
from zoo.checkpoints.io.streams import viewed
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput
from zoo.models.gguf.architectures import HEAD, POSITIONS, TOKENS
from zoo.models.gguf.settings import Settings


class Renamed(NamedTuple):
    tensors: dict[str, Tensor]  # matrices as [outputs, inputs], with their rows in transformers' order
    sources: dict[str, str]  # each one's name in the source
    buffers: list[str]  # of the source, which are left out


def renamed(weights: Checkpoint, settings: Settings) -> Renamed:
    """Nothing may be missing, left over or of another shape than the config gives it."""
    row = settings.architecture
    stored = {name.removeprefix(row.prefix): name for name in weights}
    table, head = (f"{row.outer[layer]}.weight" for layer in (TOKENS, HEAD))
    if settings.tied and table not in stored and head in stored:
        stored[table] = stored.pop(head)
    tensors, sources = {}, {}
    wrong: dict[str, list[str]] = {"missing": [], "of another shape or type": []}
    for name, theirs, shape in _expected(settings):
        if theirs not in stored:
            wrong["missing"] += [] if settings.tied and theirs == head else [theirs]
            continue
        sources[name] = stored[theirs]
        tensor = weights[sources[name]]
        if row.inputs_first and name.startswith("blk.") and len(tensor.shape) == 2:
            tensor = strided.transposed(tensor)
        if tensor.shape != shape or tensor.dtype not in FLOATS:
            wrong["of another shape or type"].append(f"{theirs} ({tensor.dtype} {tensor.shape}, for {shape})")
        tensors[name] = tensor
    used = set(sources.values())
    buffers = [name for name in weights if name not in used and name.endswith(tuple(f".{end}" for end in row.buffers))]
    wrong["not in the model"] = [name for name in weights if name not in used and name not in buffers]
    if any(wrong.values()):
        found = "".join(f"\n  {what}: {listing(names)}" for what, names in wrong.items() if names)
        raise BadInput(f"the weights do not fit the config's {row.model_class}:{found}")
    return Renamed(tensors, sources, buffers)


def in_file_order(name: str, tensor: Tensor, settings: Settings) -> Tensor:
    """Row i of a head's first half, then row i of its second. The rows may be blocks of codes."""
    if not (settings.architecture.rotates_pairs and name.split(".")[-2] in ("attn_q", "attn_k")):
        return tensor
    halves = (tensor.shape[0] // settings.head_size, 2, settings.head_size // 2, tensor.size // tensor.shape[0])
    return viewed(strided.permuted(viewed(tensor, halves), (0, 2, 1, 3)), tensor.shape)


def _expected(settings: Settings) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    row, width, inner = settings.architecture, settings.width, settings.inner_width
    queries, keys = settings.heads * settings.head_size, settings.key_heads * settings.head_size
    shapes: dict[str, tuple[int, ...]] = {
        TOKENS: (settings.vocabulary, width),
        HEAD: (settings.vocabulary, width),
        POSITIONS: (settings.context, width),
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_qkv": (queries + 2 * keys, width),
        "attn_output": (width, queries),
        "ffn_gate": (inner, width),
        "ffn_up": (inner, width),
        "ffn_down": (width, inner),
        **dict.fromkeys(("attn_norm", "ffn_norm", "output_norm"), (width,)),
        **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (settings.head_size,)),
    }
    layers = [(layer, layer, theirs) for layer, theirs in row.outer.items()]
    for block in range(settings.blocks):
        layers += [(layer, f"blk.{block}.{layer}", f"{row.block}.{block}.{own}") for layer, own in row.inner.items()]
    for layer, name, theirs in layers:
        yield f"{name}.weight", f"{theirs}.weight", shapes[layer]
        if layer in settings.biased:
            yield f"{name}.bias", f"{theirs}.bias", shapes[layer][:1]
