"""A GGUF file's tensors under transformers' names, with the rows that llama.cpp reorders put back."""

from collections.abc import Iterator
from dataclasses import replace

from zoo.checkpoints.arrays import as_type
from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.encodings.rows import row_reader, shifted, transposed
from zoo.checkpoints.io.streams import viewed
from zoo.checkpoints.io.strided import permuted
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput
from zoo.models.gguf import rotary
from zoo.models.gguf.architectures import ARCHITECTURES, EXPERTS, GATES, HEAD, ROUTER, UPS, Architecture
from zoo.models.matching import Mismatch, pair_names


def with_model_names(checkpoint: Checkpoint, model: Checkpoint) -> tuple[Checkpoint, list[str]]:
    architecture = checkpoint.metadata["general.architecture"]
    if len(pair_names(checkpoint, model)) == len(checkpoint) or not any(name.startswith("blk.") for name in checkpoint):
        return checkpoint, []
    has_experts = any(f".{ROUTER}." in name for name in checkpoint)
    rows = (row for row in ARCHITECTURES.values() if row.name == architecture and (ROUTER in row.inner) == has_experts)
    if (row := next(rows, None)) is None:
        known = ", ".join(dict.fromkeys(row.name for row in ARCHITECTURES.values()))
        raise BadInput(f"zoo loads the GGUF files of {known} into a module, and this is {architecture}")
    entries, reordered = {}, []
    for name, tensor in checkpoint.items():
        if f".{UPS}." in name and name.replace(UPS, GATES) in checkpoint:
            continue
        if f".{GATES}." in name and name.replace(GATES, UPS) in checkpoint:
            tensor = _side_by_side(tensor, checkpoint[name.replace(GATES, UPS)])
        if row.norms_add_one and name.endswith("norm.weight"):
            tensor = shifted(tensor, -1)
        if row.rotates_pairs and name.split(".")[-2:-1] in (["attn_q"], ["attn_k"]):
            tensor = _in_halves(name, tensor, checkpoint.metadata)
            reordered.append(name)
        if row.inputs_first and name.startswith("blk.") and len(tensor.shape) == 2:
            tensor = transposed(tensor)
        if name not in rotary.TENSORS:
            entries[_in_the_module(name, row)] = tensor
    notes = ["renamed llama.cpp's tensors" + (f", and put back the rows of {listing(reordered)}" if reordered else "")]
    if factors := [name for name in rotary.TENSORS if name in checkpoint]:
        notes.append(f"left out what the model makes from its own config: {listing(factors)}")
    metadata = {key: text for key, text in checkpoint.metadata.items() if key != "general.architecture"}
    return replace(checkpoint, entries=entries, metadata=metadata), notes


def _in_the_module(name: str, row: Architecture) -> str:
    match name.split("."):
        case "blk", block, layer, kind if layer in row.inner:
            return f"{row.prefix}{row.block}.{block}.{row.inner[layer]}" + f".{kind}" * (layer not in EXPERTS)
        case layer, kind if layer in row.outer:
            return f"{row.prefix * (layer != HEAD)}{row.outer[layer]}.{kind}"
    return name


def _side_by_side(gates: Tensor, ups: Tensor) -> Tensor:
    """Each expert's two matrices, as the module holds them."""
    if gates.shape != ups.shape or len(gates.shape) != 3:
        raise Mismatch(f"its experts' matrices of shapes {gates.shape} and {ups.shape} do not go together")
    (count, rows, width), dtype = gates.shape, gates.dtype if gates.dtype == ups.dtype else "float32"

    def stream() -> Iterator[bytes]:
        readers = [row_reader(as_type(one, dtype)) for one in (gates, ups)]
        return (read(rows).tobytes() for _ in range(count) for read in readers)

    coarser = min(filter(None, (gates.coding, ups.coding)), key=lambda coding: coding.encoding.bits, default=None)
    return Tensor(dtype, (count, 2 * rows, width), stream, coding=coarser)


def _in_halves(name: str, tensor: Tensor, metadata: dict[str, str]) -> Tensor:
    """llama.cpp rotates neighbouring rows of a head, and transformers its two halves."""
    key = f"{metadata['general.architecture']}.attention.head_count"
    heads = metadata.get(f"{key}_kv" if "attn_k" in name and f"{key}_kv" in metadata else key, "")
    if not heads.isdecimal() or not int(heads) or not tensor.size or tensor.shape[0] % (2 * int(heads)):
        raise Mismatch(f"the rows of {name} do not fit the file's number of heads ({heads or 'not given'})")
    pairs = viewed(tensor, (int(heads), tensor.shape[0] // int(heads) // 2, 2, tensor.size // tensor.shape[0]))
    return replace(viewed(permuted(pairs, (0, 2, 1, 3)), tensor.shape), coding=tensor.coding)
