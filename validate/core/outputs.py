"""Says which of a candidate's outputs is which of the reference's, and which of them are judged."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from zoo.checkpoints.checkpoint import listing
from zoo.errors import BadInput
from zoo.models.batch import RESULT_OF, Batch
from zoo.tasks.base import Task, Tensors

_POSITIONAL = re.compile(r"output(\.\d+)*")


@dataclass(frozen=True)
class Paired:
    found: Tensors  # the candidate's, under the reference's names
    exact: Tensors  # all that are judged. One that `found` lacks is a failure.
    own_names: dict[str, str]  # the candidate's, by the reference's
    counted: list[str]  # those of `exact` that the task is about
    extra: list[str] = field(default_factory=list)  # that only the candidate returns
    not_judged: list[str] = field(default_factory=list)  # of the reference's
    why_missing: dict[str, str] = field(default_factory=dict)

    @property
    def left_out(self) -> set[str]:
        return {*self.extra, *self.not_judged}


@dataclass(frozen=True)
class Selection:
    task: Task
    chosen: tuple[str, ...] = ()  # by --output
    derives: bool = False  # The candidate is a module, whose user would derive further outputs as the task does.

    def paired(self, outputs: Tensors, reference: Tensors, batch: Batch, others: Collection[str] = ()) -> Paired:
        """`others` are the names of the candidate's outputs that are no tensors."""
        offered = reference | self.task.derived(reference, batch)
        if unknown := [name for name in self.chosen if name not in offered]:
            raise BadInput(f"--output {unknown[0]}: the model has no such output. It has {listing(list(offered))}.")
        if self.derives and set(self.chosen) - reference.keys():
            outputs = self.task.derived(outputs, batch) | outputs
        counted = [name for name in offered if name in self.chosen] or self.task.counted(offered)
        names = self._by_name(outputs, offered) or _by_order(outputs, reference)
        names |= _by_shape(outputs, {n: offered[n] for n in self.chosen} or offered, names, counted)
        if not names and len(outputs) == len(reference):  # Then the failure can say which shape is wrong.
            names = dict(zip(reference, outputs, strict=True))
        present = [name for name in counted if name in names]
        needed = counted if self.chosen or self.task.needs_every_output else present or counted[:1]
        judged = [name for name in offered if name in needed or (not self.chosen and (name in names or name in others))]

        extra = [own for own in outputs if own not in names.values()]
        not_judged = [name for name in offered if name not in judged and (name in reference or name in names)]
        why_missing = {
            name: f"it is missing, and the candidate's {listing(alike)} could be another output: choose with --output"
            for name in needed
            if name not in names and (alike := [own for own in extra if _fits(outputs, own, offered, counted)])
        }
        found = {name: outputs[names[name]] for name in judged if name in names}
        return Paired(found, {name: offered[name] for name in judged}, names, needed, extra, not_judged, why_missing)

    def _by_name(self, outputs: Tensors, offered: Tensors) -> dict[str, str]:
        known = {self.task.aliases.get(own, own.removeprefix(RESULT_OF)): own for own in outputs}
        known |= {own: own for own in outputs}
        return {name: known[name] for name in offered if name in known}


def _by_order(outputs: Tensors, reference: Tensors) -> dict[str, str]:
    """A port may return a tuple for a dict, and an exporter may number the outputs."""
    is_positional = any(all(map(_POSITIONAL.fullmatch, side)) for side in (outputs, reference))
    names = dict(zip(reference, outputs, strict=False))
    fits = all(outputs[own].shape == reference[name].shape for name, own in names.items())
    return names if fits and (is_positional or len(outputs) == len(reference)) else {}


def _by_shape(outputs: Tensors, offered: Tensors, names: dict[str, str], counted: list[str]) -> dict[str, str]:
    """Only where no other output that is left, on either side, has that shape."""
    found = {}
    for name in (name for name in counted if name not in names):
        shape = offered[name].shape
        theirs = [own for own, held in outputs.items() if held.shape == shape and own not in names.values()]
        ours = [other for other, held in offered.items() if held.shape == shape and other not in names]
        if len(theirs) == len(ours) == 1 and (theirs[0] not in offered):
            found[name] = theirs[0]
    return found


def _fits(outputs: Tensors, own: str, offered: Tensors, counted: list[str]) -> bool:
    return any(outputs[own].shape == offered[name].shape for name in counted)
