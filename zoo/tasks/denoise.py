"""A component of a diffusion pipeline: a UNet or a transformer that takes out noise, or its autoencoder."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from zoo.models.batch import Batch, argument_names
from zoo.tasks.base import Scores, Task, Tensors
from zoo.tasks.media.base import Medium
from zoo.tasks.media.images import Images

_SIDE, _TOKENS, _FRAMES, _STEPS = 32, 8, 2, 1000
_TEXT_WIDTHS = ("encoder_hid_dim", "caption_channels", "joint_attention_dim", "text_embed_dim", "text_dim")


def _first(config: Any, *names: str) -> Any:
    found = next(filter(None, map(config.get, names)), None)
    return found[0] if isinstance(found, list | tuple) else found


class _Latents(Images):
    def own_shape(self) -> tuple[int, ...]:
        config, arguments = self.config, argument_names(self.module)
        channels, own = config.get("in_channels", 3), _first(config, "sample_size") or _SIDE
        if "img_ids" in arguments:  # The patches come as a sequence.
            return _SIDE // 2, channels
        side = own if "patch_size" in config and own <= 2 * _SIDE else min(own, _SIDE)
        is_video = any(isinstance(layer, torch.nn.Conv3d) for layer in self.module.modules())
        return (channels, own) if "1D" in type(self.module).__name__ else (channels, *[_FRAMES] * is_video, side, side)

    def of_tensor(self, tensor: torch.Tensor, kind: str) -> Batch:
        return Batch({argument_names(self.module)[0]: tensor}, 0, None, kind)


class Denoise(Task):
    name = "denoise"
    has_classes = False
    batch_size = 2

    def is_the_models(self) -> bool:
        return any(kind.__module__ == "diffusers.models.modeling_utils" for kind in type(self.module).__mro__)

    def misfit(self) -> str | None:
        return None if self.is_the_models() else "it is none of diffusers' models"

    @cached_property
    def medium(self) -> Medium:
        return _Latents(self.model, self.input_shape)

    def shipped(self, purpose: str) -> tuple[list[Any], str]:
        """Only an autoencoder takes photographs."""
        return super().shipped(purpose) if "timestep" not in argument_names(self.module) else ([], "")

    def completed(self, batch: Batch) -> Batch:
        """With a step and conditions for each sample, which follow from its own noise."""
        first = next(iter(batch.inputs.values()))
        made = self._conditions(first, torch.Generator().manual_seed(int(first.flatten()[0].abs() * 1e6)))
        given = {name: made[name] for name in argument_names(self.module) if made.get(name) is not None}
        return replace(batch, inputs=batch.inputs | given)

    def counted(self, names: Collection[str]) -> list[str]:
        return list(names)

    def scores(self, found: Tensors, exact: Tensors, piece: Batch) -> Scores:
        return {}

    def _conditions(self, first: torch.Tensor, chance: torch.Generator) -> dict[str, Any]:
        config, size, arguments = self.config, len(first), argument_names(self.module)

        def noise(*shape: int | None) -> torch.Tensor | None:
            return torch.randn(size, *filter(None, shape), generator=chance) if all(shape) else None

        steps, is_a_sequence = torch.randint(_STEPS, (size,), generator=chance), "img_ids" in arguments
        classes = _first(config, "num_class_embeds", "num_embeds_ada_norm")
        found: dict[str, Any] = {
            "timestep": steps / _STEPS if is_a_sequence else steps,
            "encoder_hidden_states": noise(_TOKENS, _first(config, *_TEXT_WIDTHS, "cross_attention_dim")),
            "pooled_projections": noise(config.get("pooled_projection_dim")),
            "guidance": torch.rand(size, generator=chance) * 4 if config.get("guidance_embeds") else None,
            "class_labels": steps % classes if classes and not config.get("caption_channels") else None,
        }
        if is_a_sequence:
            places = torch.arange(first.shape[1], dtype=torch.float32)
            found |= {
                "img_ids": torch.stack([places * 0, places // 4, places % 4], 1),
                "txt_ids": torch.zeros(_TOKENS, 3),
            }
        if config.get("addition_embed_type") == "text_time":  # SDXL's pooled text, and six sizes of the image
            pooled = config["projection_class_embeddings_input_dim"] - 6 * config["addition_time_embed_dim"]
            sizes = torch.randint(1024, (size, 6), generator=chance).float()
            found["added_cond_kwargs"] = {"text_embeds": noise(pooled), "time_ids": sizes}
        elif getattr(self.module, "use_additional_conditions", False):
            sizes = torch.randint(256, 1024, (size, 2), generator=chance).float()
            found["added_cond_kwargs"] = {"resolution": sizes, "aspect_ratio": sizes[:, :1] / sizes[:, 1:]}
        if widths := config.get("conditioning_embedding_out_channels"):
            sides = (side * 2 ** (len(widths) - 1) for side in first.shape[2:])
            found["controlnet_cond"] = noise(config.get("conditioning_channels", 3), *sides)
        return found
