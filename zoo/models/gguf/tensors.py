"""A model's tensors under llama.cpp's names, and in its order of rows."""

from collections.abc import Iterator
from typing import NamedTuple

from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.encodings.rows import shifted
from zoo.checkpoints.huggingface.model_config import FLOATS
from zoo.checkpoints.io import strided
from zoo.checkpoints.io.streams import joined, sliced, viewed
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput
from zoo.models.gguf.architectures import DOWNS, EXPERTS, GATES, HEAD, POSITIONS, ROUTER, TOKENS, UPS
from zoo.models.gguf.settings import Settings


class Renamed(NamedTuple):
    tensors: dict[str, Tensor]  # matrices as [outputs, inputs], with their rows in transformers' order
    sources: dict[str, str]  # each one's name in the source, or its first expert's
    parameters: dict[str, str]  # and in the module
    buffers: list[str]  # of the source, which are left out


def renamed(weights: Checkpoint, settings: Settings) -> Renamed:
    """Nothing may be missing, left over or of another shape than the config gives it."""
    row = settings.architecture
    stored = {name.removeprefix(row.prefix): name for name in weights}
    table, head = (f"{row.outer[layer]}.weight" for layer in (TOKENS, HEAD))
    if settings.tied and table not in stored and head in stored:
        stored[table] = stored.pop(head)
    tensors, sources, parameters, used = {}, {}, {}, set()
    wrong: dict[str, list[str]] = {"missing": [], "of another shape or type": []}
    for name, theirs, saved, shape in _expected(settings):
        pieces = [theirs] if theirs in stored else saved
        if missing := [piece for piece in pieces if piece not in stored]:
            wrong["missing"] += [] if settings.tied and theirs == head else missing
            continue
        sources[name], parameters[name] = stored[pieces[0]], row.prefix * (theirs != head) + theirs
        used |= {stored[piece] for piece in pieces}
        tensor = _as_llama_cpp_has_it(name, [weights[stored[piece]] for piece in pieces], settings)
        if tensor.shape != shape or tensor.dtype not in FLOATS:
            wrong["of another shape or type"].append(f"{pieces[0]} ({tensor.dtype} {tensor.shape}, for {shape})")
        tensors[name] = tensor
    buffers = [name for name in weights if name not in used and name.endswith(tuple(f".{end}" for end in row.buffers))]
    wrong["not in the model"] = [name for name in weights if name not in used and name not in buffers]
    if any(wrong.values()):
        found = "".join(f"\n  {what}: {listing(names)}" for what, names in wrong.items() if names)
        raise BadInput(f"the weights do not fit the config's {row.model_class}:{found}")
    return Renamed(tensors, sources, parameters, buffers)


def half_of(name: str, joint: Tensor) -> Tensor:
    """A module holds each expert's gate and then its up matrix in one tensor. The rows may be blocks of codes."""
    if (layer := name.split(".")[-2]) not in (GATES, UPS):
        return joint
    count, size = joint.shape[0], joint.size // joint.shape[0] // 2
    halves = [sliced(joint, (2 * expert + (layer == UPS)) * size, size) for expert in range(count)]
    return joined(halves, (count, joint.shape[1] // 2, joint.shape[2]))


def _as_llama_cpp_has_it(name: str, pieces: list[Tensor], settings: Settings) -> Tensor:
    row, first = settings.architecture, pieces[0]
    if name.split(".")[-2] in EXPERTS:
        return half_of(name, first) if len(first.shape) == 3 else joined(pieces, (len(pieces), *first.shape))
    if row.inputs_first and name.startswith("blk.") and len(first.shape) == 2:
        return strided.transposed(first)
    return shifted(first, 1) if row.norms_add_one and name.endswith("norm.weight") else first


def in_file_order(name: str, tensor: Tensor, settings: Settings) -> Tensor:
    """Row i of a head's first half, then row i of its second. The rows may be blocks of codes."""
    if not (settings.architecture.rotates_pairs and name.split(".")[-2] in ("attn_q", "attn_k")):
        return tensor
    halves = (tensor.shape[0] // settings.head_size, 2, settings.head_size // 2, tensor.size // tensor.shape[0])
    return viewed(strided.permuted(viewed(tensor, halves), (0, 2, 1, 3)), tensor.shape)


def _expected(settings: Settings) -> Iterator[tuple[str, str, list[str], tuple[int, ...]]]:
    """Each tensor's name in the file, in the module and in the module's own files, and its shape."""
    experts = settings.more.get("expert_count", 0)
    row, width, inner = settings.architecture, settings.width, settings.inner_width
    inner = settings.more.get("expert_feed_forward_length", inner)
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
        "ffn_up": (inner * (1 + row.joins_gate_and_up), width),
        "ffn_down": (width, inner),
        ROUTER: (experts, width),
        **dict.fromkeys((GATES, UPS), (experts, inner, width)),
        DOWNS: (experts, width, inner),
        **dict.fromkeys(("attn_norm", "ffn_norm", "output_norm", "post_attention_norm", "post_ffw_norm"), (width,)),
        **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (settings.head_size,)),
    }
    places = [("", "", row.outer), *((f"blk.{at}.", f"{row.block}.{at}.", row.inner) for at in range(settings.blocks))]
    for ours, theirs, layers in places:
        for layer, own in layers.items():
            saved = dict.fromkeys(map(row.saved_as.get(layer, own).format, range(max(experts, 1))))
            parameter = theirs + own + ".weight" * (layer not in EXPERTS)
            yield f"{ours}{layer}.weight", parameter, [f"{theirs}{one}.weight" for one in saved], shapes[layer]
            if layer in settings.biased:
                yield f"{ours}{layer}.bias", f"{theirs}{own}.bias", [f"{theirs}{own}.bias"], shapes[layer][:1]
