"""What an encoding is found in."""

from collections.abc import Mapping
from typing import Any

from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput


class Stored:
    """A checkpoint's tensors by name, for a scheme to take those that make up one weight."""

    def __init__(self, tensors: Mapping[str, Tensor], config: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
        self.tensors, self.config, self.metadata = tensors, config, metadata
        self.method = str(config.get("quant_method", "")).lower().replace("_", "-")
        self.taken: list[str] = []

    def take(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise BadInput(f"{name} is missing")
        self.taken.append(name)
        return self.tensors[name]

    def maybe(self, name: str) -> Tensor | None:
        return self.take(name) if name in self.tensors else None

    def with_overrides(self) -> list[Mapping[str, Any]]:
        """The config, and the same for each pattern of layers to which GPTQModel's `dynamic` gives other settings."""
        patterns = dynamic.items() if isinstance(dynamic := self.config.get("dynamic"), dict) else ()
        return [self.config, *({**self.config, **own} for text, own in patterns if own and not text.startswith("-:"))]

    def layouts(self, *keys: str) -> set[str]:
        """All that the config names under these keys, which mean the same."""
        return {str(settings[key]).lower() for settings in self.with_overrides() for key in keys if settings.get(key)}

    def is_conv1d(self, layer: str) -> bool:
        """GPT-2's layers hold [inputs, outputs], and its head does not."""
        return bool(self.config.get("transposed")) and layer.endswith(("c_attn.", "q_attn.", "c_fc.", "c_proj."))
