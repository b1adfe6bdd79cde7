"""Which of a model's tensors one of llama.cpp's may have come from, by its block and by the tables of `gguf`."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache

import gguf

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_ENDS = (".weight", ".bias")


def block_of(name: str) -> int | None:
    return int(found[0]) if (found := _NUMBER.search(f".{name}")) else None


def is_a_table(name: str) -> bool:
    """A row for each token or position, which a batch reaches few of."""
    return block_of(name) is None and bool(re.search(r"embd|token_types|^output\.[wb]", name))


class Names:
    def __init__(self, names: Iterable[str]) -> None:
        self.by_block: dict[int | None, list[str]] = defaultdict(list)
        for name in names:
            self.by_block[block_of(name)].append(name)

    def named(self, name: str) -> list[str]:
        """Those that the tables give this name, in any architecture."""
        return [own for own in self.beside(name) if _in_block_0(name) in _names_for(_in_block_0(own))]

    def beside(self, name: str) -> list[str]:
        return self.by_block[block_of(name)]


def _in_block_0(name: str) -> str:
    return _NUMBER.sub("0", f".{name}", 1)[1:]


@cache
def _names_for(name: str) -> set[str]:
    """Wrappers differ, so the longest end of the name that the tables know counts."""
    end = next((end for end in _ENDS if name.endswith(end)), "")
    parts = name.removesuffix(end).split(".")
    known = (_tables().get(".".join(parts[at:])) for at in range(len(parts)))
    return {found + (end or one) for found in next(filter(None, known), ()) for one in (".weight", "")}


@cache
def _tables() -> dict[str, set[str]]:
    found = defaultdict(set)
    for kind, names in (*gguf.TensorNameMap.mappings_cfg.items(), *gguf.TensorNameMap.block_mappings_cfg.items()):
        for parts in (name.replace("{bid}", "0").split(".") for name in names if kind in gguf.TENSOR_NAMES):
            for at in range(len(parts)):
                found[".".join(parts[at:])].add(gguf.TENSOR_NAMES[kind].replace("{bid}", "0"))
    return dict(found)
