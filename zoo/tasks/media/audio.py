"""Audio files, through the model's own feature extractor, or as a plain waveform where it has none."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from zoo.errors import BadInput, Unavailable, blaming, install_hint
from zoo.models.batch import Batch
from zoo.tasks.media.base import SAMPLES, Axes, Medium

INPUTS = ("input_values", "input_features")
_USUAL_RATE = 16_000
_LONGEST_SECONDS = 10  # A longer recording becomes several samples.
_SHORTEST_SECONDS = 0.1
_MOST_HOURS, _MOST_CHANNELS, _HIGHEST_RATE = 24, 64, 768_000
_NOISE_FRAMES = 100
_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff")


class Clip(NamedTuple):
    path: Path
    start: int  # in the file's frames
    stop: int


class Audio(Medium):
    noun, shipped_kind = "clips of audio", "speech"

    @cached_property
    def extractor(self) -> Any:
        return self.model.companion("feature_extractor")

    @property
    def can_encode(self) -> bool:
        takes_waves = self.extractor is not None or self.main_input != "input_features"
        return takes_waves and len(self.asked_shape or ()) < 2

    def samples_in(self, path: Path) -> list[Any]:
        soundfile = _libraries()[0]
        try:
            found = soundfile.info(path)
        except (soundfile.SoundFileError, TypeError) as error:
            if path.suffix.lower() in _SUFFIXES:
                raise BadInput(f"{path} is named like audio and can't be read as such") from error
            return []
        if found.duration > 3600 * _MOST_HOURS or found.channels > _MOST_CHANNELS or found.samplerate > _HIGHEST_RATE:
            raise BadInput(
                f"{path} is past the limit of {_MOST_HOURS} hours, {_MOST_CHANNELS} channels or {_HIGHEST_RATE:,} Hz"
            )
        count = math.ceil(found.duration / _LONGEST_SECONDS) * (found.duration >= _SHORTEST_SECONDS)
        return [Clip(path, *span) for span in pairwise(np.linspace(0, found.frames, count + 1, dtype=int).tolist())]

    def shipped(self, purpose: str) -> tuple[list[Any], str]:
        paths = sorted(SAMPLES.glob(f"{purpose}-*.flac")) if self.can_encode else []
        clips = [clip for path in paths for clip in self.samples_in(path)]
        return clips, f"{len(clips)} {'other ' * (purpose != 'test')}shipped sentences of synthesized speech"

    def encode(self, samples: Sequence[Any], kind: str) -> Batch:
        if not self.can_encode:
            raise BadInput(
                f"audio needs the feature extractor of {self.model.record.name}, and an --input-shape of one number, "
                "the length in samples. Or give the features with --inputs FILE."
            )
        rate = getattr(self.extractor, "sampling_rate", _USUAL_RATE)
        waves = [_read(clip, rate) for clip in samples]
        if self.asked_shape:
            waves = [np.resize(wave, self.asked_shape) for wave in waves]
        if self.extractor is None:
            return self.of_tensor(torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, waves)), True), kind)
        padding = "max_length" if self._is_padded_to_one_length else "longest"
        return self.of_encoded(self.extractor(waves, sampling_rate=rate, padding=padding, return_tensors="pt"), kind)

    def own_shape(self) -> tuple[int, ...] | None:
        if self.main_input != "input_features":
            return (_USUAL_RATE,)
        if self._is_padded_to_one_length:
            return self.config.num_mel_bins, 2 * self.config.max_source_positions
        names = ("input_feat_per_channel", "feature_projection_input_dim")
        return next(((_NOISE_FRAMES, size) for name in names if (size := getattr(self.config, name, None))), None)

    def axes(self, batch: Batch) -> Axes:
        if self._is_padded_to_one_length:
            return {}
        name = "frames" if self.main_input == "input_features" else "samples"
        return {key: {1: name} for key, held in batch.tensors.items() if held.ndim > 1 and len(held) == batch.size}

    @property
    def _is_padded_to_one_length(self) -> bool:
        """Whisper and its kin take 30 seconds, and nothing else."""
        return hasattr(self.config, "num_mel_bins") and hasattr(self.config, "max_source_positions")


def _read(clip: Clip, rate: int) -> np.ndarray:
    soundfile, soxr = _libraries()
    with blaming(f"can't read the audio {clip.path}"):
        channels, own_rate = soundfile.read(clip.path, -1, clip.start, clip.stop, "float32", always_2d=True)
    return np.asarray(soxr.resample(channels.mean(1), own_rate, rate))


def _libraries() -> tuple[Any, Any]:
    try:
        import soundfile
        import soxr
    except ImportError:
        raise Unavailable(f"audio needs soundfile and soxr: {install_hint('text')}") from None
    return soundfile, soxr
