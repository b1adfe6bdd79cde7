"""A file whose weights don't fit in memory as float32. They are compared a slice at a time, and not kept."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from zoo.checkpoints import arrays
from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.encodings.rows import row_reader
from zoo.checkpoints.encodings.table import decode
from zoo.checkpoints.reading import open_folder
from zoo.checkpoints.tensor import Tensor
from zoo.models.build import fit_module
from zoo.models.records import HubFile, ModelRecord
from zoo.models.stored_types import in_stored_types
from zoo.models.texts import Texts
from zoo.models.torch_state import to_torch
from zoo.progress import progress
from zoo.validate.core.findings import Gap, Measurement
from zoo.validate.core.forms import Form, Part
from zoo.validate.core.origins import Origin
from zoo.validate.core.runtime import Observation, Runtime, Setup, widened
from zoo.validate.core.stored import Weight, declares_compensation
from zoo.validate.core.subject import Subject
from zoo.validate.settings import config, tokenizer
from zoo.validate.weights.assignment import Match, measure
from zoo.validate.weights.rounding import SLICE_ROWS

_VALUES_AT_ONCE = 1 << 22
_NO_ROOM = "the weights in float32 would not fit in this machine's memory or TMPDIR"


class QualityOnly(Runtime):
    """No reference runs on its decoded weights, so only what it loses against the original is measured."""

    could_run_any_stage = True

    def __init__(self, inner: Runtime) -> None:
        super().__init__()
        self.inner, self.executor, self.stored_type = inner, inner.executor, inner.stored_type

    def why_not(self, stage: str) -> str:
        return _NO_ROOM

    def run(self, setup: Setup) -> Observation:
        return self.inner.run(setup)

    def close(self) -> None:
        self.inner.close()


def of_checkpoint(reference: Subject, checkpoint: Checkpoint, keeps_codes: bool = False) -> Subject:
    """With `keeps_codes` its quantized tensors are decoded to the model's stored types, for the model's code to run."""
    model, standard = reference.model, reference.standard
    tensors = in_stored_types(fit_module(model.record, checkpoint, model.module, None).weights, checkpoint)
    errors, kept, may_compensate = {}, {}, declares_compensation(checkpoint)
    with progress("comparing the weights", len(standard.saved)) as advance:
        for name in standard.saved:
            exact, errors[name] = standard.weights[name], 0.0
            if keeps_codes and tensors[name].coding:
                kept[name] = torch.empty_like(exact)
            for rows, match in _slices(name, tensors[name], exact):
                is_fair = match.fair and (may_compensate or match.evidence is None or match.weight.encoding.bits >= 8)
                errors[name] = errors[name] if is_fair or match.error <= errors[name] else match.error
                if name in kept:
                    kept[name][rows] = match.weight.values
            advance(1)
    subject = Subject(standard.original, standard.weights | kept if kept else {})
    return subject.with_findings(Measurement("weights", "tensors", errors))


def of_folder(keeps_codes: bool, path: Path, reference: Subject) -> Subject:
    from zoo.models.transformers_models import config_of

    model, record = reference.model, ModelRecord(path.name, "hf", str(path), HubFile(str(path)), registered=False)
    with open_folder(path, with_rest=False) as written:
        return of_checkpoint(reference, written, keeps_codes).checked_by(
            partial(config.check, model.module, config_of(record), True), partial(tokenizer.check, model, Texts(record))
        )


def for_quality_only(subject: Subject) -> Subject:
    missed = ["the file in its own library"] * (not subject.is_port) + ["quality"] * (not can_run(subject))
    gaps = (Gap.whole(what, _NO_ROOM) for what in missed)
    return replace(subject, runtime=QualityOnly(subject.runtime)).with_findings(*gaps)


def can_run(subject: Subject) -> bool:
    """A port has a runtime of its own. The model's code needs weights that were kept."""
    return subject.is_port or bool(subject.weights)


def _slices(name: str, stored: Tensor, exact: torch.Tensor) -> Iterator[tuple[slice, Match]]:
    tensor, encoding = decode(stored)

    def matched(values: Tensor, part: torch.Tensor) -> Match:
        form = Form((Part(Origin(name, part := widened(part), ())),), part.shape)
        return measure(Weight(name, widened(to_torch(values)), encoding), form, part)

    if exact.ndim != 2 or exact.numel() <= _VALUES_AT_ONCE:
        yield slice(None), matched(tensor, exact)
        return
    read, step = row_reader(tensor), SLICE_ROWS * max(_VALUES_AT_ONCE // SLICE_ROWS // exact.shape[1], 1)
    for rows in (slice(start, start + step) for start in range(0, len(exact), step)):
        yield rows, matched(arrays.from_array(read(len(exact[rows]))), exact[rows])
