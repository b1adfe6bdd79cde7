"""Is each of the candidate's tensors the model's, or a fair rounding of it? And what do they mean, taken together?"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from zoo.progress import progress
from zoo.validate.core.findings import Evidence, Finding, Gap, Measurement, items
from zoo.validate.core.forms import Form, Part
from zoo.validate.core.metrics import Explained, broken
from zoo.validate.core.origins import Origin, stored_origins
from zoo.validate.core.runtime import Tensors
from zoo.validate.core.stored import Weight, is_weight
from zoo.validate.core.subject import Meaning, Subject
from zoo.validate.measure.case import Case
from zoo.validate.policy.allowances import NEAREST_TIMES
from zoo.validate.weights import refactors, rounding
from zoo.validate.weights.absent import account_for
from zoo.validate.weights.assignment import FEWEST_VALUES, Match, Matcher, measure
from zoo.validate.weights.effects import Effects
from zoo.validate.weights.moved import Moved, explain, restored
from zoo.validate.weights.other_values import of_other_values

_NOT_NEAREST = "it is not rounded to the nearest, its file declares no compensation, and the outputs gain nothing by it"
_OF_OTHER_VALUES = "it is a rounding of other values than the model's, as a base's file is for its fine-tune"


@progress("comparing the weights")
def compare(case: Case) -> tuple[Case, list[Finding]]:
    """The case with what the weights mean, and with a port that answers to the reference's names."""
    if (stored := case.candidate.stored) is None:
        return replace(case, meaning=case.candidate.meaning or Meaning()), []
    effects, saved = Effects(case), case.reference.saved
    weights = effects.setup.weights
    origins = stored_origins({name: values for name, values in weights.items() if is_weight(name)}, saved)
    matches, unpaired = _paired(case.candidate, origins, effects)
    order = {name: at for at, name in enumerate(weights)}
    matches.sort(key=lambda match: order[match.name])
    moved = explain(matches, unpaired, effects) if case.candidate.forms is None else {}
    judged = [moved[match].match if match in moved else match for match in matches]
    if not case.candidate.declares_compensation:
        unmoved = [match for match in matches if match not in moved]
        judged = _refused(judged, of_other_values(unmoved, effects), _OF_OTHER_VALUES)
        if not case.candidate.searches_scales:
            judged = _refused(judged, _worse_than_the_nearest(unmoved, effects), _NOT_NEAREST)

    errors, evidence = _worst_of_each(judged)
    decoded, near, undecodable = _decoded(matches, moved, weights)
    compared = _covered(judged)
    absent = account_for([name for name in saved if name not in compared], compared, matches, decoded, effects)
    errors, evidence[Evidence.FOLDED] = errors | absent.errors, absent.folded

    extra = [weight for weight in unpaired if not _is_in_the_code(weight)]
    near |= any(weight.bias_of for weight in extra) and any(weight.is_lossy for weight in stored)  # a correction
    meaning = _meaning(decoded, near, [*undecodable, *filter(_may_be_rounded, unpaired)], effects)
    if moved or near or any(match.form.origin.norm for match in matches):
        meaning = replace(meaning, why_no_layers="the candidate's weights are not in the same layers as the model's")
    if case.base:
        meaning = replace(meaning, held=_held(matches, decoded, undecodable, case.reference.weights))
    covers = items("weights", compared | absent.covered)
    findings: list[Finding] = [Measurement("weights", "tensors", errors, covers, {**evidence})] * bool(errors)
    findings += [*absent.gaps, *_without_a_counterpart(extra, near, case)]
    candidate = refactors.mapped(case.candidate, matches, origins, case.reference)
    return replace(case, candidate=candidate, meaning=candidate.meaning or meaning), findings


def _paired(candidate: Subject, origins: dict[str, Origin], effects: Effects) -> tuple[list[Match], list[Weight]]:
    stored = candidate.stored or ()
    if (forms := candidate.forms) is not None:
        matches = [measure(one, forms[one.name], forms[one.name].exact) for one in stored if one.name in forms]
        return matches, [one for one in stored if one.name not in forms]
    if refactors.is_refactored(candidate, origins):
        return refactors.RefactorMatcher(stored, origins, effects).match_all()
    return Matcher(stored, origins, effects.survey).match_all()


def _without_a_counterpart(extra: list[Weight], is_adjusted: bool, case: Case) -> Iterator[Gap]:
    """Only the outputs can judge a quantizer's vectors, and the weights of the steps after the module."""
    sizes = {tensor.numel() for tensor in case.task.own_weights()}
    names: dict[str | None, list[str]] = defaultdict(list)
    for weight in extra:
        whose = "a quantizer's factors and corrections" if is_adjusted and not weight.is_matrix else None
        names["of the steps after the model" if weight.values.numel() in sizes else whose].append(weight.name)
    for whose, some in names.items():
        why = f"they are {whose}" if whose else "they have no counterpart in the model"
        yield Gap.of("weights", (f"{name} (candidate's)" for name in some), why, applies=not whose)


def tied_copies(copies: Sequence[Weight], weights: Tensors) -> Iterator[Finding]:
    """Of tensors that the model ties, and a file stores again, rounded on their own."""
    errors = {}
    for copy in copies:
        exact = weights[name := str(copy.counterpart)].float()
        match = measure(copy, Form((Part(Origin(name, exact, ())),), exact.shape), exact)
        errors[copy.name] = 0.0 if match.fair else Explained(match.error, f"the model ties it to {name}")
    yield from [Measurement("weights", "tied copies", errors)] * bool(errors)


def _worst_of_each(matches: list[Match]) -> tuple[dict[str, float], dict[Evidence, Mapping[str, float]]]:
    """By the reference's names. Several of the candidate's tensors may be parts of one."""
    worst = {match.name: match for match in matches}
    worst |= {match.name: match for match in sorted(matches, key=lambda match: (not match.fair, match.error))}
    evidence: dict[Evidence, dict[str, float]] = defaultdict(dict)
    for name, match in worst.items():
        for kind in filter(None, (match.evidence, Evidence.COMPUTED if match.is_computed else None)):
            evidence[kind][name] = 1.0
    return {name: match.error for name, match in worst.items()}, dict(evidence)


def _covered(matches: list[Match]) -> set[str]:
    shares: dict[Origin, float] = defaultdict(float)
    for part in (part for match in matches for part in match.form.parts):
        shares[part.origin] += part.share
    return {name for origin, share in shares.items() if share > 0.999 for name in origin.covers}


def _worse_than_the_nearest(unmoved: list[Match], effects: Effects) -> list[Match]:
    """Noise of about a step looks like compensation, and makes the outputs worse where that makes them better."""
    kinds = (Evidence.COMPENSATED, Evidence.FITTED)
    doubted = [match for match in unmoved if match.evidence in kinds and match.weight.is_matrix]
    if not doubted:
        return []
    as_stored = effects.of(restored([(match, match.weight.values) for match in doubted]))
    nearest = effects.of(restored((one, rounding.to_nearest(one.weight.encoding, one.form.exact)) for one in doubted))
    return [] if as_stored >= nearest - 20 * math.log10(NEAREST_TIMES) else doubted


def _refused(judged: list[Match], wrong: list[Match], why: str) -> list[Match]:
    def refused(match: Match) -> Match:
        return replace(match, error=Explained(match.error, why) if match.evidence else broken(why), evidence=None)

    return [refused(match) if match in wrong else match for match in judged]


def _held(matches: list[Match], decoded: Tensors, undecodable: list[Weight], weights: Tensors) -> Tensors:
    """Each of the reference's tensors, as the candidate has it."""
    known = [match for match in matches if match.weight not in undecodable]
    differing = [
        one for one in known if not (one.fair or one.weight.is_lossy) and one.weight.values.shape == one.form.shape
    ]
    names = (part.origin.name for match in known for part in match.form.parts)
    return {name: weights[name] for name in names} | restored([(one, one.weight.values) for one in differing]) | decoded


def _decoded(
    matches: list[Match], moved: Mapping[Match, Moved], weights: Tensors
) -> tuple[Tensors, bool, list[Weight]]:
    """The reference's tensors as the candidate rounds them, whether that is only near, and what can't be decoded."""
    pairs, near, undecodable = [], False, []
    shares: dict[str, float] = defaultdict(float)
    for part in (part for match in matches for part in match.form.parts):
        shares[part.origin.name] += part.share
    for match in (match for match in matches if match.weight.is_lossy):
        values = moved[match].unscaled if match in moved else match.weight.values
        if match.fair and torch.equal(match.weight.values, match.form.exact):
            continue
        if values is None or not all(part.origin.solve for part in match.form.parts):
            undecodable.append(match.weight)
            continue
        near |= match in moved or any(shares[part.origin.name] > 1.001 for part in match.form.parts)
        pairs.append((match, values))
    decoded = restored(pairs)
    # Where the model has equal tensors and the candidate rounds them differently, values can't say which is which.
    for match in (match for match in matches if match.name in decoded and not match.weight.counterpart):
        twins = (other.name for other in matches if torch.equal(weights[other.name], weights[match.name]))
        if any(not torch.equal(decoded.get(twin, weights[twin]), decoded[match.name]) for twin in twins):
            near = True
    return decoded, near, undecodable


def _meaning(decoded: Tensors, near: bool, undecodable: list[Weight], effects: Effects) -> Meaning:
    """A graph's codes can't be moved by half a step, so their own rounding stands for its effect."""
    codes = [weight for weight in undecodable if weight.encoding.quantized]
    floats = [weight for weight in undecodable if not weight.encoding.quantized]
    error = max([effects.of_rounding(decoded), *map(rounding.relative_loss, codes)]) if near or codes else 0.0
    nudges = ({weight.name: rounding.nudged(weight, way) for weight in floats} for way in (False, True))
    return Meaning(decoded, error, tuple(nudges) if floats else ())


def _is_in_the_code(weight: Weight) -> bool:
    values = weight.values
    is_a_number = weight.may_be_constant and (values.numel() < FEWEST_VALUES or not values.is_floating_point())
    return is_a_number or rounding.is_neutral(values)


def _may_be_rounded(weight: Weight) -> bool:
    """Whole numbers, halves and quarters were written so."""
    return weight.is_lossy and not torch.equal(weight.values, (weight.values * 4).round() / 4)
