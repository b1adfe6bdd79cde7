"""A GGUF file's tensors under transformers' names, with the rows that llama.cpp reorders put back."""

from dataclasses import replace

from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.encodings.rows import transposed
from zoo.checkpoints.io.streams import viewed
from zoo.checkpoints.io.strided import permuted
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput
from zoo.models.gguf.architectures import ARCHITECTURES
from zoo.models.gguf.rotary import FACTORS
from zoo.models.matching import Mismatch, pair_names

_BY_NAME = {row.name: row for row in ARCHITECTURES.values()}


def with_model_names(checkpoint: Checkpoint, model: Checkpoint) -> tuple[Checkpoint, list[str]]:
    import gguf

    architecture = checkpoint.metadata["general.architecture"]
    if len(pair_names(checkpoint, model)) == len(checkpoint) or not any(name.startswith("blk.") for name in checkpoint):
        return checkpoint, []
    if (row := _BY_NAME.get(architecture)) is None:
        raise BadInput(f"zoo knows llama.cpp's names for {', '.join(_BY_NAME)}, and this is {architecture}")
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(kind, len({name.split(".")[1] for name in checkpoint if name.startswith("blk.")}))
    ours = {table.get_name(name, try_suffixes=(".weight", ".bias")): name for name in model}
    entries, reordered = {}, []
    for name, tensor in checkpoint.items():
        if row.rotates_pairs and name.split(".")[-2:-1] in (["attn_q"], ["attn_k"]):
            tensor = _in_halves(name, tensor, checkpoint.metadata)
            reordered.append(name)
        if row.inputs_first and name.startswith("blk.") and len(tensor.shape) == 2:
            tensor = transposed(tensor)
        if name != FACTORS:
            entries[ours.get(name, name)] = tensor
    notes = ["renamed llama.cpp's tensors" + (f", and put back the rows of {listing(reordered)}" if reordered else "")]
    if FACTORS in checkpoint:
        notes.append(f"left out what the model makes from its own config: {FACTORS}")
    metadata = {key: text for key, text in checkpoint.metadata.items() if key != "general.architecture"}
    return replace(checkpoint, entries=entries, metadata=metadata), notes


def _in_halves(name: str, tensor: Tensor, metadata: dict[str, str]) -> Tensor:
    """llama.cpp rotates neighbouring rows of a head, and transformers its two halves."""
    key = f"{metadata['general.architecture']}.attention.head_count"
    heads = metadata.get(f"{key}_kv" if "attn_k" in name and f"{key}_kv" in metadata else key, "")
    if not heads.isdecimal() or not int(heads) or not tensor.size or tensor.shape[0] % (2 * int(heads)):
        raise Mismatch(f"the rows of {name} do not fit the file's number of heads ({heads or 'not given'})")
    pairs = viewed(tensor, (int(heads), tensor.shape[0] // int(heads) // 2, 2, tensor.size // tensor.shape[0]))
    return replace(viewed(permuted(pairs, (0, 2, 1, 3)), tensor.shape), coding=tensor.coding)
