"""A file of weights, which the model's own code runs."""

import copy
from collections.abc import Iterator
from dataclasses import replace

from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.encodings.table import gathered
from zoo.checkpoints.reading import open_path
from zoo.models import qint8, sources
from zoo.models.build import fit_module
from zoo.models.stored_types import in_stored_types
from zoo.models.torch_state import to_state_dict
from zoo.validate.backends.module.opening import of_port, runtime_for
from zoo.validate.backends.module.state import starting_weights
from zoo.validate.backends.weights.joined import with_encodings
from zoo.validate.core.findings import Finding, Gap, Note
from zoo.validate.core.runtime import widened
from zoo.validate.core.stored import EXTRA_STATE, Weight, declares_compensation, made_from, stored_in
from zoo.validate.core.subject import Request, Source, Subject

RUNS_IN_FLOAT64 = False


def recognises(source: Source) -> bool:
    return source.path is not None


def open_subject(source: Source, request: Request, reference: Subject | None) -> Subject:
    assert reference and source.path
    with open_path(source.path, request.key) as checkpoint:
        return replace(of_checkpoint(reference, checkpoint, request), label=sources.label(source.given))


def of_checkpoint(reference: Subject, checkpoint: Checkpoint, request: Request) -> Subject:
    model = reference.model
    fitted = fit_module(model.record, checkpoint, model.module, request.map_file)
    found = (*map(Note, fitted.notes), *_left_out(fitted.weights, checkpoint))
    if qint8.dynamic_layers_in(fitted.weights.entries):
        own = copy.deepcopy(fitted.module) if fitted.module is model.module else fitted.module
        port = of_port(reference, replace(fitted, module=own).load(), request)
        return replace(port, is_port=False).with_findings(*found)
    weights = in_stored_types(fitted.weights, checkpoint) if model.record.library == "hf" else fitted.weights
    start, stored = starting_weights(model.module), stored_of(weights, reference)
    standard = reference.standard  # It may have made buffers anew that no file holds.
    start |= {name: standard.weights[name] for name in start.keys() & standard.weights.keys() - set(standard.saved)}
    start |= {
        one.name: one.values.to(widened(start[one.name].new_empty(0)).dtype) for one in stored if one.name in start
    }
    if model.record.library == "hf" and not _has_codes(weights) and _has_codes(saved := gathered(checkpoint)):
        stored = tuple(with_encodings(stored, stored_in(saved, {})))
    state = to_state_dict(
        Checkpoint({name: one for name, one in weights.entries.items() if name.endswith(EXTRA_STATE)})
    )
    subject = Subject(runtime_for(model.module, request), start, stored, extra_state=state)
    subject = replace(subject, declares_compensation=declares_compensation(checkpoint), made_from=made_from(checkpoint))
    return subject.with_findings(*found)


def stored_of(weights: Checkpoint, reference: Subject) -> tuple[Weight, ...]:
    """Of weights under the model's names. A tied one counts once."""
    first = {reference.standard.aliases.get(key, key): weights[key] for key in reversed(list(weights))}
    return stored_in(dict(reversed(first.items())), {name: name for name in first})


def _has_codes(weights: Checkpoint) -> bool:
    return any(tensor.coding or tensor.quantization for tensor in weights.values())


def _left_out(weights: Checkpoint, file: Checkpoint) -> Iterator[Finding]:
    skipped = dict.fromkeys([*file.skipped, *weights.skipped])
    yield Gap.of("entries of the file", skipped, "they are none of the model's weights", applies=False)
    yield Gap.of("other sets of weights", file.other_sets, f"only {listing([file.key or 'one'])} was asked for")
