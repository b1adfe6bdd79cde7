"""A model that generates, run as it is served: with a cache, with padding on the left, and far into a text."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from zoo.errors import BadInput
from zoo.models.batch import Batch, argument_names
from zoo.tasks.decoding import Generated, LostCache, NoCache, greedy
from zoo.tasks.media.text import most_positions
from zoo.validate.core import metrics
from zoo.validate.core.decisions import Decision
from zoo.validate.core.findings import Fault, Finding, Gap, Measurement
from zoo.validate.core.rankings import TOP_K
from zoo.validate.core.runtime import Refused, Steps, Work
from zoo.validate.measure.trial import Trial
from zoo.validate.probes.logits import Seen, measured

CACHED, PADDED, FAR = NAMES = "cached decoding", "left padding", "far positions"
_PROMPTS, _CHUNK, _STEPS = (12, 7, 2), 4, 8
_BESIDE_A_GAP = 16  # tokens on each side
_MOST_WORK, _MOST_LOGITS, _LONGEST = 1.5e11, 2**25, 8300  # of a long text: weights times tokens, values, and tokens


def probe(trial: Trial) -> Iterator[Finding]:
    task, runtime = trial.case.task, trial.runtime
    if trial.stage != "inference" or not task.generates or not runtime.can_repeat:
        return
    first = next(iter(trial.reference.outputs))
    if trial.errors["outputs"].get(first, math.inf) == math.inf:
        yield Gap.of_check("inference", "generation", f"it is judged by {first}, which --output or a failure rules out")
    elif runtime.why_no_generation:
        yield Gap.of_check("inference", "generation", runtime.why_no_generation, applies=False)
    elif task.has_a_decoder:
        yield _probed(trial, CACHED, _with_an_encoder)
    else:
        yield from map(partial(_probed, trial), NAMES, (_cached, _left_padded, _far))
        if (window := _window_of(task.config)) and window + _STEPS > _affordable(trial):
            cause = "is more than the candidate takes" if runtime.longest_text else "would cost too much"
            why = f"a text longer than its {window:,} tokens {cause}"
            yield Gap.whole("the sliding window", why, applies=not runtime.longest_text)


def _probed(trial: Trial, name: str, observe: Callable[[Trial], list[Seen]]) -> Finding:
    """A probe counts only if the reference runs it."""
    reference = trial.case.reference
    itself = replace(trial, runtime=reference.exact, setup=trial.reference_setup)
    try:
        found: Measurement | Fault = measured(trial, name, observe(trial))
    except (NoCache, Refused) as reason:
        if not (isinstance(reason, LostCache) and _keeps_a_cache(itself)):
            is_a_module = trial.case.candidate.is_port and trial.runtime.executor == "eager"
            return Gap.of_check("inference", name, str(reason), is_a_module and _keeps_a_cache(itself))
        found = Fault("inference", name, "the candidate takes a cache and returns none, and the model returns one")
    except BadInput as failure:
        found = Fault("inference", name, str(failure))
    if reference.is_library_code and (
        isinstance(found, Fault) or metrics.worst(found.errors) > trial.bounds(name).least
    ):
        try:
            error = metrics.worst(measured(itself, name, observe(itself)).errors)
            how = f"it is off by {error:.1e} from its own full pass" * (error > itself.bounds(name).least)
        except BadInput as failure:
            how = str(failure) * (not isinstance(failure, NoCache))
        if how:
            why = f"the model's own code does not support it, even in float64: {how}"
            return Gap.of_check("inference", name, why, applies=False)
    return found


def _keeps_a_cache(itself: Trial) -> bool:
    try:
        return bool((_with_an_encoder if itself.case.task.has_a_decoder else _cached)(itself))
    except BadInput:
        return False


def _cached(trial: Trial) -> list[Seen]:
    prompts, steps = _prompts(trial, _PROMPTS[:1])
    chunk = min(_CHUNK, prompts.shape[1] - 1)
    work = partial(greedy, prompts=prompts, mask=torch.ones_like(prompts), steps=steps, chunk=chunk)
    return [_generated(trial, work, f"logits of {steps} greedy steps")]


def _left_padded(trial: Trial) -> list[Seen]:
    if "attention_mask" not in trial.setup.batch.inputs and "attention_mask" not in argument_names(
        trial.case.task.module
    ):
        raise NoCache("the model takes no attention_mask")
    prompts, steps = _prompts(trial, _PROMPTS)
    length = prompts.shape[1]
    mask = (torch.arange(length) >= length - torch.tensor(_PROMPTS)[:, None]).long()
    if "position_ids" in argument_names(trial.case.task.module):
        with suppress(NoCache):
            work = partial(greedy, prompts=prompts, mask=mask, steps=steps // 2)
            return [_generated(trial, work, "logits, against each sequence alone", shifts=mask.sum(1) - length)]
    # Without positions nothing promises what each sequence gives alone, so the reference gets the same padding.
    return [_in_one_pass(trial, _text(trial, prompts, mask), "logits, against the same padded batch")]


def _far(trial: Trial) -> list[Seen]:
    config, seen = trial.case.task.config, []
    last, affordable = _longest(trial), _affordable(trial)
    window = _window_of(config)
    if window and window + _STEPS <= affordable:
        tokens = _tokens(trial, min(max(window + _STEPS, min(3 * window, 96)), affordable))[None]
        where, mask = f"logits past the window of {window}", torch.ones_like(tokens)
        try:
            work = partial(greedy, prompts=tokens[:, :-2], mask=mask[:, :-2], steps=2, chunk=_CHUNK)
            seen.append(_generated(trial, work, where))
        except NoCache:
            seen.append(_in_one_pass(trial, _text(trial, tokens, mask), where))
    if not last:
        if not seen:
            raise NoCache("no config says how long a text the model takes")
        return seen
    # Just past the context that it was first trained with, or else at the end of its own.
    original = _original_context(config)
    end = min(last, 2 * original) if original else last
    tokens = _tokens(trial, min(2 * _BESIDE_A_GAP, end))[None]
    positions = torch.arange(tokens.shape[1])[None]
    positions[:, tokens.shape[1] // 2 :] += end - tokens.shape[1]
    batch = _text(trial, tokens, torch.ones_like(tokens))
    offset = replace(batch, inputs=batch.inputs | {"position_ids": positions})
    if "position_ids" in argument_names(trial.case.task.module) and trial.runtime.takes(offset):
        return [*seen, _in_one_pass(trial, offset, f"logits at positions up to {end - 1:,}")]
    tokens = _tokens(trial, min(end, affordable, 512))[None]
    return [
        *seen,
        _in_one_pass(trial, _text(trial, tokens, torch.ones_like(tokens)), f"logits of {len(tokens[0])} tokens"),
    ]


def _with_an_encoder(trial: Trial) -> list[Seen]:
    task: Any = trial.case.task
    batch, seen = trial.setup.batch.rows(slice(3)), []
    source = batch.for_the_encoder
    sources = {"logits of greedy steps": source}
    if "input_ids" in source.inputs and "attention_mask" in source.inputs:
        mask = source.inputs["attention_mask"].clone()
        mask[-1, max(int(mask[-1].sum()) // 2, 1) :] = 0
        padded = replace(source, inputs=source.inputs | {"attention_mask": mask})
        shifts = (mask == 0).sum(1) * mask[:, 0]
        sources = {"logits of greedy steps": source.rows(slice(1))}
        sources["logits of a left-padded batch"] = padded.mapped(lambda held: _rolled(held, shifts))
    for where, given in sources.items():
        start, steps = torch.full((given.size, 1), task.first_token), min(_STEPS, task.longest_answer - 1)
        work = partial(greedy, prompts=start, mask=torch.ones_like(start), steps=steps)
        seen.append(_generated(trial, work, where, source=given))
    return seen


def _generated(
    trial: Trial, work: Work, where: str, source: Batch | None = None, shifts: torch.Tensor | None = None
) -> Seen:
    """`shifts` move each row's padding to its end."""
    steps: Steps | None = [] if _has_routers(trial) else None
    written = trial.runtime.generate(trial.setup, source, work, steps)
    shifted = (lambda values: values) if shifts is None else partial(_rolled, shifts=shifts)
    tokens, mask, logits = map(shifted, vars(written).values())
    batch = Batch(source.inputs | {"decoder_input_ids": tokens}, 0) if source else _text(trial, tokens, mask)
    return Seen(batch, logits, where, list(_in_one_row(steps or [], written, shifted)))


def _has_routers(trial: Trial) -> bool:
    return any(decision.kind == TOP_K for made in trial.decisions for decision in made)


def _in_one_row(steps: Steps, written: Generated, shifted: Callable[..., torch.Tensor]) -> Iterator[Decision]:
    """Each router's choices over all the calls, as one pass would make them. An encoder's are in the first alone."""
    rows, length = written.tokens.shape
    steps = [[made for made in step if made.kind == TOP_K and made.choices.ndim < 4] for step in steps]
    for scope in dict.fromkeys(made.scope for step in steps for made in step):
        by_call = [own for step in steps if (own := [made.choices for made in step if made.scope == scope])]
        for first, *later in zip(*by_call, strict=False):
            if not later:
                yield Decision(scope, TOP_K, first)
            elif sum(part.numel() for part in (first, *later)) % (rows * length) == 0:
                whole = torch.cat([part.reshape(rows, -1) for part in (first, *later)], 1).view(rows, length, -1)
                is_by_row = first.ndim == 3 and len(first) == rows
                shape = (rows, -1, *first.shape[2:]) if is_by_row else (-1, *first.shape[1:])
                yield Decision(scope, TOP_K, shifted(whole).reshape(shape))


def _in_one_pass(trial: Trial, batch: Batch, where: str) -> Seen:
    if not trial.runtime.takes(batch):
        raise Refused("the candidate takes no attention_mask, or only texts of another length")
    setup = replace(trial.setup, batch=batch)
    watch = trial.runtime.watch(setup) if _has_routers(trial) else None
    run = watch.observation if watch else trial.runtime.run(setup)
    name = trial.paired(trial.run, trial.reference).own_names[next(iter(trial.reference.outputs))]
    return Seen(batch, run.outputs[name], where, [made for replica in run.decisions for made in replica], True)


def _text(trial: Trial, tokens: torch.Tensor, mask: torch.Tensor) -> Batch:
    batch = trial.case.task.medium.of_tensor(tokens, "text")
    takes_mask = "attention_mask" in argument_names(trial.case.task.module) and not mask.all()
    return replace(batch, inputs=batch.inputs | ({"attention_mask": mask} if takes_mask else {}))


def _tokens(trial: Trial, count: int) -> torch.Tensor:
    task: Any = trial.case.task
    return torch.as_tensor(task.tokens(count, trial.setup.seed))


def _prompts(trial: Trial, lengths: tuple[int, ...]) -> tuple[torch.Tensor, int]:
    """And how many steps fit after them."""
    room = _longest(trial)
    room = room or (lengths[0] + _STEPS if trial.case.task.main_input else trial.setup.batch.length)
    length = min(lengths[0], max(room * 2 // 3, 1))
    return _tokens(trial, length * len(lengths)).view(len(lengths), length), min(_STEPS, room - length)


def _rolled(values: torch.Tensor, shifts: torch.Tensor) -> torch.Tensor:
    return torch.stack([row.roll(int(shift), 0) for row, shift in zip(values, shifts, strict=True)])


def _longest(trial: Trial) -> int | None:
    return trial.runtime.longest_text or most_positions(trial.case.task.config)


def _affordable(trial: Trial) -> int:
    weights = sum(held.numel() for held in trial.weights.values())
    vocabulary = next(iter(trial.reference.outputs.values())).shape[-1]
    last = _longest(trial) or _LONGEST
    return int(min(max(min(_MOST_WORK / weights, _MOST_LOGITS / vocabulary, _LONGEST), 2 * _BESIDE_A_GAP), last))


def _window_of(config: Any) -> int | None:
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    if not window or (kinds and "sliding_attention" not in kinds):
        return None
    return int(window) if window + _STEPS <= getattr(config, "max_position_embeddings", window + _STEPS) else None


def _original_context(config: Any) -> int | None:
    name = "original_max_position_embeddings"
    return (getattr(config, "rope_parameters", None) or {}).get(name) or getattr(config, name, None)
