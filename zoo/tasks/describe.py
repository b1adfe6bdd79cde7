"""A language model that sees: images and text in, and text out."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from zoo.models.batch import Batch, argument_names
from zoo.tasks.base import Samples, Task
from zoo.tasks.generate import Generate
from zoo.tasks.media.base import Medium
from zoo.tasks.media.illustrated import IllustratedText
from zoo.tasks.media.text import Text


class Describe(Generate):
    name = "describe"
    batch_size = 2

    def is_the_models(self) -> bool:
        sees = "pixel_values" in argument_names(self.module) and hasattr(self.config, "vision_config")
        return sees and getattr(self.config, "image_token_id", None) is not None and super().is_the_models()

    def misfit(self) -> str | None:
        return None if self.is_the_models() else "it is no language model with a token for images"

    @cached_property
    def text(self) -> Text:
        return Text(self.model, self.input_shape)

    @cached_property
    def medium(self) -> Medium:
        return IllustratedText(self.model, self.text, self._runs)

    def test_size(self, batches: int, available: int) -> int:
        return Task.test_size(self, batches, available)

    def test_samples(self, samples: Sequence[Any] | None, description: str, seed: int) -> Samples | None:
        """An image has few words beside it, so plain text joins the images."""
        seen = Task.test_samples(self, samples, description, seed) or Samples([self.noise(4, seed)], "4 of noise")
        read = super().test_samples(None, "", seed)
        return Samples([*seen.pieces, *read.pieces], f"{seen.description}, and {read.description}") if read else seen

    def _runs(self, batch: Batch) -> bool:
        with suppress(Exception):
            self.running(batch)
            return True
        return False
