"""The zero points of GPTQ's first format. They are stored one too low, and writers differ in how they subtract.

The config's `meta.quantizer` names the writer. GPTQModel subtracts from whole words, so that a 0 borrows from its
neighbour. With 3 bits it used other constants up to 6.0.3, and takes one from each field since 7.0.0: a release between
them is refused unless the zero points are symmetric. Any other takes one from each field, but AutoGPTQ's packer spills
a 0 over its neighbours, so a layer with a zero point of 0 is refused. `gptq_v2` stores them as they are.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from zoo.checkpoints.arrays import mapped
from zoo.checkpoints.encodings import rows
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput

# What GPTQModel subtracts from whole words, so that a zero point of 0 borrows from the next.
# Its three words for 3 bits are not ones in each field, and it gave them up between 6.0.3 and 7.0.0.
_WORD_OFFSETS = {2: (0x55555555,), 3: (0x24924924, 0x92492492, 0x49249249), 4: (0x11111111,), 8: (0x01010101,)}
_LAST_WITH_WORDS, _FIRST_WITH_FIELDS = (6, 0, 3), (7, 0, 0)


def restored(packed: Tensor, bits: int, outputs: int, config: Mapping[str, Any]) -> Tensor:
    """A byte for each zero point, as [groups, outputs]."""
    offsets = np.resize(np.array(_WORD_OFFSETS[bits], np.uint32), packed.shape[1])
    words = rows.by_rows(packed, "uint32", packed.shape[1], lambda batch: batch.view(np.uint32) + offsets)
    by_word = rows.unpacked(words, bits, outputs)
    by_field = mapped(rows.unpacked(packed, bits, outputs), "uint8", lambda start, block: (block + 1) & (2**bits - 1))
    middle, points = 2 ** (bits - 1), by_field.numpy()
    if (points == middle).all():
        return by_field
    if (by_word.numpy() == middle).all():  # Symmetric, so it needs no config to say who wrote it.
        return by_word
    if config.get("sym", True) and (points == middle + 1).all():
        raise BadInput("its zero points are those of the format gptq_v2, and its config names the format gptq")
    if (version := gptqmodel_version(config)) is None:
        if not points.all():
            raise BadInput(
                "it has a zero point of 0, which AutoGPTQ's packer spills over its neighbours and GPTQModel's borrows "
                "from them, and its config's meta.quantizer does not name GPTQModel"
            )
        return by_field
    release = tuple(map(int, re.findall(r"\d+", version)[:3]))
    if bits != 3 or () < release <= _LAST_WITH_WORDS:
        return by_word
    if release > _FIRST_WITH_FIELDS or version == "7.0.0":
        return by_field
    raise BadInput(f"GPTQModel {version} may have stored its 3-bit zero points in either of two ways")


def gptqmodel_version(config: Mapping[str, Any]) -> str | None:
    named = (config.get("meta") or {}).get("quantizer") or []
    tools = (text.lower().partition(":") for text in ([named] if isinstance(named, str) else named))
    return next((version for tool, _, version in tools if tool == "gptqmodel"), None)
