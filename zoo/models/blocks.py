"""The repeated blocks of a transformer."""

from torch import nn


def blocks_in(module: nn.Module) -> dict[str, nn.Module]:
    """The members of its outermost lists of modules."""
    found: dict[str, nn.Module] = {}
    for name, layer in module.named_modules():
        if isinstance(layer, nn.ModuleList) and not name.startswith(tuple(f"{block}." for block in found)):
            found |= {f"{name}.{own}": block for own, block in layer.named_children() if any(block.children())}
    return found
