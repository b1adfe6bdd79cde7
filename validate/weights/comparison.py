"""The outcome for all weights: which are a fair rounding, which stay unchecked, and what the candidate's mean."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import nn

from zoo.progress import progress
from zoo.validate.runtimes.base import Setup, Tensors
from zoo.validate.weights.assignment import FEWEST_VALUES, Match, Matcher
from zoo.validate.weights.excuses import Excuse, excuses, restored
from zoo.validate.weights.held import Weight, is_weight
from zoo.validate.weights.origins import Origin, stored_origins, survey

ABSENT = "the candidate holds nothing that stands for them"
EXTRA = "the model holds nothing that they stand for"


@dataclass
class Comparison:
    errors: dict[str, float] = field(default_factory=dict)  # by the reference's names, in its order
    limits: dict[str, float] = field(default_factory=dict)
    compared: set[str] = field(default_factory=set)
    unchecked: dict[str, str] = field(default_factory=dict)  # the reason, by tensor
    decoded: Tensors = field(default_factory=dict)  # the reference's tensors as the candidate rounds them
    rearranged: bool = False  # Single layers no longer compute what the reference's do.
    approximate: bool = False  # `decoded` is only near to what the candidate's weights mean.
    unknown: list[str] = field(default_factory=list)  # quantized tensors whose meaning could not be told at all


def weights_of(module: nn.Module, tensors: Tensors) -> list[str]:
    """The tensors that a file would hold. The others are made by the model's code."""
    made = {f"{name}.{key}".lstrip(".") for name, part in module.named_modules() for key in _unsaved(part)}
    return [name for name, held in tensors.items() if is_weight(name) and name not in made and held.numel()]


@progress("comparing the weights")
def compare(held: Sequence[Weight], module: nn.Module, setup: Setup, matters: Callable[[Tensors], bool]) -> Comparison:
    """`setup` has the reference's weights, and a few samples."""
    surveyed, listed = cache(lambda: survey(module, setup)), weights_of(module, setup.weights)
    stored = stored_origins({name: values for name, values in setup.weights.items() if is_weight(name)}, listed)
    matches, unpaired = Matcher(held, stored, surveyed).match_all()
    order = {name: at for at, name in enumerate(setup.weights)}
    matches.sort(key=lambda match: order[match.name])
    excused = excuses(matches, unpaired, surveyed, matters)
    result = Comparison(rearranged=bool(excused) or any(match.form.origin.norm for match in matches))
    _account(result, matches, excused)
    _decode(result, matches, excused)
    _doubt_twins(result, matches, setup.weights)
    for name in (name for name in listed if name not in result.compared and name not in result.unchecked):
        _account_absent(result, name, setup.weights)
    for weight in unpaired:
        _account_extra(result, weight, any(other.is_lossy for other in held))
    return result


def _account(result: Comparison, matches: list[Match], excused: dict[Match, Excuse]) -> None:
    shares: dict[Origin, float] = defaultdict(float)
    for match in matches:
        excuse = excused.get(match, Excuse(match, None, None))
        if excuse.why_unchecked:
            names = (name for part in match.form.parts for name in part.origin.covers)
            result.unchecked |= dict.fromkeys(names, excuse.why_unchecked)
            continue
        error, limit = excuse.match.error, excuse.match.limit
        if not error / limit <= result.errors.get(match.name, -1) / result.limits.get(match.name, 1):
            result.errors[match.name], result.limits[match.name] = error, limit
        for part in match.form.parts:
            shares[part.origin] += part.share
    result.compared = {name for origin, share in shares.items() if share > 0.999 for name in origin.covers}


def _decode(result: Comparison, matches: list[Match], excused: dict[Match, Excuse]) -> None:
    pairs = []
    shares: dict[str, float] = defaultdict(float)
    for match in matches:
        for part in match.form.parts:
            shares[part.origin.name] += part.share
    for match in (match for match in matches if match.weight.is_lossy):
        values = excused[match].unscaled if match in excused else match.weight.values
        if match.fair and torch.equal(match.weight.values, match.form.exact):
            continue
        if values is None or not all(part.origin.solve for part in match.form.parts):
            _give_up_on(result, match.weight)
            continue
        result.approximate |= match in excused or any(shares[part.origin.name] > 1.001 for part in match.form.parts)
        pairs.append((match, values))
    result.decoded = restored(pairs)


def _doubt_twins(result: Comparison, matches: list[Match], weights: Tensors) -> None:
    """Where the model has equal tensors and the candidate rounds them differently, values can't say which is which."""
    meant = weights | result.decoded
    for match in (match for match in matches if match.name in result.decoded and not match.weight.counterpart):
        twins = (other.name for other in matches if torch.equal(weights[other.name], weights[match.name]))
        if any(not torch.equal(meant[twin], meant[match.name]) for twin in twins):
            _give_up_on(result, match.weight)


def _give_up_on(result: Comparison, weight: Weight) -> None:
    result.approximate = True
    result.unknown += [weight.name] * (weight.encoding.quantized and weight.is_matrix)


def _account_extra(result: Comparison, weight: Weight, among_lossy: bool) -> None:
    values = weight.values
    is_in_the_code = weight.may_be_constant and (values.numel() < FEWEST_VALUES or not values.is_floating_point())
    if weight.is_lossy and _may_be_rounded(values):
        _give_up_on(result, weight)
    if not (is_in_the_code or _is_neutral(values)):
        result.unchecked[f"{weight.name} (candidate's)"] = EXTRA
        result.approximate |= among_lossy and weight.bias_of is not None  # a quantizer's correction


def _may_be_rounded(values: torch.Tensor) -> bool:
    """A number with few bits was written so. By chance 1e-5 and 64 ** -0.25 round to few, so its decimals count too."""
    numbers = values.flatten().tolist() if values.numel() < FEWEST_VALUES else []
    is_long = any(float(f"{number:.4g}") != number and abs(math.frexp(number)[0]) != 0.5 for number in numbers)
    return is_long or not torch.equal(values, values.bfloat16().to(values.dtype))


def _account_absent(result: Comparison, name: str, weights: Tensors) -> None:
    """Exporters store equal tensors once, and leave out a bias of zeros or a gain of ones."""
    values = weights[name]
    twin = next((other for other in sorted(result.compared) if torch.equal(values, weights[other])), None)
    if twin and twin in result.decoded:
        result.decoded[name] = result.decoded[twin]
    if twin or (values.squeeze().ndim <= 1 and _is_neutral(values)):
        result.compared.add(name)
    else:
        result.unchecked[name] = ABSENT


def _is_neutral(values: torch.Tensor) -> bool:
    return not values.any() or bool((values == 1).all())


def _unsaved(module: nn.Module) -> set[str]:
    return getattr(module, "_non_persistent_buffers_set", set())
