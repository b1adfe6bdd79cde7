"""`--base`: the weights that a model was fine-tuned from, under the model's names."""

import os

import torch

from zoo.errors import BadInput
from zoo.models import sources
from zoo.models.build import fit_module
from zoo.models.matching import Mismatch
from zoo.models.onnx.finding import graph_of
from zoo.options import ModelOptions
from zoo.progress import progress
from zoo.validate.backends import table, weights
from zoo.validate.core.runtime import Tensors, widened
from zoo.validate.core.subject import Request, Subject
from zoo.validate.measure.case import Base


@progress("reading the base")
def base_of(given: str | os.PathLike[str] | torch.nn.Module, reference: Subject, has_to_show: bool = True) -> Base:
    """Only what differs. A new head, or rows for new tokens, count as the model's own."""
    standard, theirs = reference.standard, _weights_of(given, reference)
    paired, changed = standard.counterparts(theirs), dict[str, torch.Tensor]()
    for own, name in paired.items():
        held, exact = theirs[own], standard.weights.get(name)
        if exact is None or name not in standard.saved or not exact.is_floating_point():
            continue
        if held.ndim == exact.ndim > 1 and held.shape[1:] == exact.shape[1:] and len(held) < len(exact):
            held = torch.cat([held.to(exact.dtype), exact[len(held) :]])
        if held.shape == exact.shape and not torch.equal(widened(held), widened(exact)):
            changed[name] = (
                held if held.dtype == exact.dtype else held.to(widened(exact[:0] if exact.ndim else exact).dtype)
            )
    if not changed and has_to_show:
        how = "has the model's own weights" if paired else "has none of the model's tensors"
        raise BadInput(f"the base {how}, so there is no fine-tune to look for. MODEL is the one that was trained.")
    return Base(changed, has_to_show)


def _weights_of(given: str | os.PathLike[str] | torch.nn.Module, reference: Subject) -> Tensors:
    if isinstance(given, torch.nn.Module):
        return {name: held.cpu() for name, held in given.state_dict().items() if isinstance(held, torch.Tensor)}
    is_a_model = sources.is_model(given) or sources.model_in(given) or graph_of(given, ModelOptions())
    if is_a_model:
        base = table.open_reference(os.fspath(given), Request()).standard
        tied = {name: base.weights[own] for name, own in base.aliases.items() if own in base.weights}
        return base.weights | tied  # A fine-tune may have untied them.
    with sources.open_file_source(given) as file:
        try:
            fitted = fit_module(reference.model.record, file, reference.model.module, None).weights
        except Mismatch:
            fitted = file  # It may lack the model's head.
        return {one.name: one.values for one in weights.stored_of(fitted, reference)}
