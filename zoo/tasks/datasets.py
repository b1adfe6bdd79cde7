"""Where samples come from: `--inputs`, the folder of `--data`, shipped ones, or noise."""

import random
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from zoo.checkpoints.checkpoint import listing
from zoo.errors import BadInput, warn
from zoo.models import sources
from zoo.models.batch import Batch
from zoo.options import BatchOptions
from zoo.tasks.base import BATCH_SIZE, Samples, Task
from zoo.tasks.classify import Classify
from zoo.tasks.given import given_batch, label_of
from zoo.tasks.media.images import Images

_CALIBRATION_BATCHES, _TEST_BATCHES = 16, 4
_MOST_FILES = 2**21


@dataclass(frozen=True)
class Dataset:
    size: int
    load: Callable[[list[int]], Batch]
    description: str
    classes: int | None = None
    samples: Sequence[Any] | None = None  # as the task's medium reads them, if they come from a folder

    def shuffled(self, seed: int) -> list[int]:
        return random.Random(seed).sample(range(self.size), self.size)


def make_batch(task: Task, options: BatchOptions, not_inputs: Container[str] = ()) -> Batch:
    size = options.batch_size or task.batch_size
    if options.inputs is not None:
        batch = task.as_given(given_batch(task.module, options, not_inputs))
        if options.batch_size and options.batch_size > batch.size:
            raise BadInput(f"{label_of(options.inputs)} holds {batch.size} samples, fewer than --batch-size {size}")
        return batch.rows(slice(size)) if options.batch_size else batch
    task.medium.check_size(size)
    if dataset := users_dataset(task, options):
        if options.batch_size and dataset.size < size:
            warn(f"{options.data} has only {dataset.size} samples, so the batch is smaller than {size}")
        return dataset.load(dataset.shuffled(options.seed)[:size])
    return task.default_batch(size, options.seed) or task.noise(size, options.seed)


def users_dataset(task: Task, options: BatchOptions) -> Dataset | None:
    if options.inputs is not None:
        batch = task.as_given(given_batch(task.module, options))
        return Dataset(batch.size, batch.rows, f"samples of {label_of(options.inputs)}")
    return _folder(Path(options.data).expanduser(), task) if options.data else None


def calibration_and_test(task: Task, options: BatchOptions, calibrates: bool) -> tuple[Samples | None, Samples]:
    """Real samples to calibrate on, in one piece, and others to measure on. Noise is never calibrated on."""
    if options.inputs is None:
        task.medium.check_size(task.batch_size)
    if dataset := users_dataset(task, options):
        return _of_the_users(task, dataset, options, calibrates)
    calibration = None
    if calibrates:
        samples, description = task.shipped("calibration")
        if not samples:
            raise BadInput("int8-static calibrates on real samples, never on noise: give --data DIR or --inputs FILE")
        calibration = Samples([task.batch_of(samples, task.medium.shipped_kind)], description)
    if test := task.test_samples(None, "", options.seed):
        return calibration, test
    task.medium.check_size(count := _TEST_BATCHES * task.batch_size)
    return calibration, Samples(pieces_of(task.noise(count, options.seed)), f"{count} samples of noise")


def with_spare_photographs(task: Task, test: Samples) -> Samples:
    """For a quantized classifier that was not calibrated. On five photographs, its top-1 agreement is mostly chance."""
    if task.name not in (None, Classify.name) or test.pieces[0].kind != Images.shipped_kind:
        return test
    crops, description = task.shipped("calibration")
    pieces = task.batches_of(crops, Images.shipped_kind)
    return Samples([*test.pieces, *pieces], f"{test.description} and {description}")


def pieces_of(batch: Batch) -> list[Batch]:
    """A few samples at a time, to keep memory low."""
    return list(batch.pieces(BATCH_SIZE)) if batch.size > BATCH_SIZE else [batch]


def _of_the_users(
    task: Task, dataset: Dataset, options: BatchOptions, calibrates: bool
) -> tuple[Samples | None, Samples]:
    if calibrates and dataset.size < 2:
        raise BadInput(f"{options.data or options.inputs} has one sample: calibrating and measuring need one each")
    order, most = dataset.shuffled(options.seed), task.test_size(_TEST_BATCHES * (2 - calibrates), dataset.size)
    held_out = order[: min(most, max(1, dataset.size // 5)) if calibrates else most]
    others = order[len(held_out) :][: _CALIBRATION_BATCHES * task.batch_size]
    calibration = Samples([dataset.load(others)], f"{len(others)} other {dataset.description}") if calibrates else None
    description, test = f"{len(held_out)} {dataset.description}", None
    if dataset.samples is not None:
        test = task.test_samples([dataset.samples[at] for at in sorted(held_out)], description, options.seed)
    return calibration, test or Samples(pieces_of(dataset.load(held_out)), description)


def _folder(folder: Path, task: Task) -> Dataset:
    if not folder.is_dir():
        raise BadInput(f"{folder} is not a folder. For one file of tensors, use --inputs.")
    if len(found := list(islice(folder.rglob("*"), _MOST_FILES + 1))) > _MOST_FILES:
        raise BadInput(f"{folder} is past the limit of {_MOST_FILES:,} files. Give a part of it.")
    files = [
        path
        for path in sorted(found)
        if path.is_file() and not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    ]
    task.medium.check_files(files)
    items, what = [(path, sample) for path in files for sample in task.medium.samples_in(path)], task.medium.noun
    if not items:
        raise BadInput(f"{folder} holds no {what}{task.medium.where}")
    stems, others = {path.with_suffix("") for path, _ in items}, set(files) - {path for path, _ in items}
    if skipped := sorted(path for path in others if not task.medium.uses(path, stems)):
        warn(f"{folder}: skipped files with no {what}: {listing([str(path.relative_to(folder)) for path in skipped])}")

    samples = [sample for _, sample in items]
    places = [path.relative_to(folder).parts[:-1] for path, _ in items]
    classes = sorted({place[0] for place in places if place})
    labelled = all(places) and len(classes) > 1 and task.has_classes

    def load(chosen: list[int]) -> Batch:
        task.medium.check_size(len(chosen))
        labels = torch.tensor([classes.index(places[at][0]) for at in chosen]) if labelled else None
        return replace(task.batch_of([samples[at] for at in chosen], "data"), labels=labels)

    return Dataset(len(items), load, f"{what} of {sources.label(folder)}", len(classes) if labelled else None, samples)
