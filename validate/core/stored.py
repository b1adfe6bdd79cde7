"""The tensors that a candidate stores, decoded, each with its own encoding."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.encodings.table import decode
from zoo.checkpoints.huggingface.configs import QUANTIZATION
from zoo.checkpoints.tensor import Encoding, Tensor
from zoo.models.matching import COUNTER
from zoo.models.paging import in_float32
from zoo.models.torch_state import from_torch, to_torch

EXTRA_STATE = "_extra_state"
_COMPENSATING_MODES = ("int8-static", "int4-weights", "q4_0", "q4_k")
_COMPENSATING_TOOLS = re.compile(r'"quant_method": ?"(gptq|awq|auto[-_]round)"', re.I)


@dataclass(frozen=True, eq=False)
class Weight:
    name: str  # the candidate's own
    values: torch.Tensor
    encoding: Encoding
    counterpart: str | None = None  # the reference's name for it, where names can be trusted
    bias_of: str | None = None  # the candidate's name of the matrix to whose product a graph adds it
    may_be_constant: bool = False  # A graph stores its code's few numbers as it stores weights.

    @property
    def is_lossy(self) -> bool:
        return self.values.is_floating_point() and (self.encoding.quantized or self.encoding.bits < 32)

    @property
    def is_accumulator(self) -> bool:
        """A bias in 32-bit codes. Its step is that of a product, and quantizers may correct it."""
        return self.encoding.quantized and self.encoding.bits >= 32

    @property
    def is_matrix(self) -> bool:
        return sum(size > 1 for size in self.values.shape) > 1


def decoded(name: str, stored: Tensor | torch.Tensor, counterpart: str | None = None) -> Weight:
    if isinstance(stored, torch.Tensor) and not stored.is_quantized:  # These need no copy.
        values, encoding = stored.detach().to_dense().cpu(), decode(from_torch(stored))[1]
    else:
        tensor, encoding = decode(stored if isinstance(stored, Tensor) else from_torch(stored))
        values = to_torch(tensor)
    return Weight(name, in_float32(values), encoding, counterpart)


def stored_in(tensors: Mapping[str, Tensor | torch.Tensor], counterparts: Mapping[str, str]) -> tuple[Weight, ...]:
    return tuple(decoded(name, stored, counterparts.get(name)) for name, stored in tensors.items() if is_weight(name))


def is_weight(name: str) -> bool:
    return not name.endswith(COUNTER) and EXTRA_STATE not in name.split(".")


def made_from(file: Checkpoint) -> dict[str, Any]:
    noted = (file.provenance or {}).get("weights")
    return noted if isinstance(noted, dict) else {}


def declares_compensation(file: Checkpoint) -> bool:
    mode = ((file.provenance or {}).get("options") or {}).get("quantize")
    return mode in _COMPENSATING_MODES or bool(_COMPENSATING_TOOLS.search(file.metadata.get(QUANTIZATION, "")))
