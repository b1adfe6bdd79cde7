"""What a transformers config.json says about how the weights are stored: their type, ties and quantization."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.digest import fingerprint
from zoo.checkpoints.huggingface.configs import QUANTIZATION, Config, read_json
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput

FLOATS = ("float16", "bfloat16", "float32", "float64")
DTYPE_KEYS = ("dtype", "torch_dtype")
_QUANTIZATION_KEYS = (QUANTIZATION, "quantization", "compression_config")


def read_config(path: Path) -> Config:
    if not isinstance(config := read_json(path), dict):
        raise BadInput(f"{path} is not a table of settings")
    return config


def float_types(weights: Checkpoint) -> list[str]:
    """The type of the most values comes first."""
    sizes = Counter[str]()
    for tensor in set(weights.values()):
        if tensor.dtype in FLOATS:
            sizes[tensor.dtype] += tensor.size
    return sorted(sizes, key=lambda dtype: (-sizes[dtype], dtype))


def stated_dtype(config: Config) -> Any:
    return next((config[key] for key in DTYPE_KEYS if config.get(key)), None)


def with_dtype(config: Config, dtype: str) -> Config:
    """The configs of a model's parts, such as text_config, have types of their own."""

    def changed(table: Config) -> Config:
        inner = {key: changed(value) for key, value in table.items() if isinstance(value, dict)}
        own = {key: dtype for key in DTYPE_KEYS if table.get(key) in FLOATS}
        return table | inner | own

    return changed(config) | dict.fromkeys([key for key in DTYPE_KEYS if key in config] or ["dtype"], dtype)


def without_quantization(config: Config) -> Config:
    return {
        key: without_quantization(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (key in _QUANTIZATION_KEYS and isinstance(value, dict))
    }


def copies_in(weights: Checkpoint, config: Config) -> list[list[str]]:
    """Names that may be one tensor: those that share their bytes in the file, and equal tables of tokens."""
    parts = (config, *(value for value in config.values() if isinstance(value, dict)))
    vocabularies = [part.get("vocab_size") for part in parts]
    tables = [tensor for tensor in set(weights.values()) if len(tensor.shape) == 2 and tensor.shape[0] in vocabularies]
    shapes = Counter(tensor.shape for tensor in tables)
    contents = {tensor: fingerprint(tensor) for tensor in tables if shapes[tensor.shape] > 1}
    groups: dict[str | Tensor, list[str]] = defaultdict(list)
    for name, tensor in weights.items():
        groups[contents.get(tensor, tensor)].append(name)
    return [group for group in groups.values() if len(group) > 1]
