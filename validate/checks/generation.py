"""A model that generates, run as it is served: with a cache, with padding on the left, and far into a text."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from zoo.errors import BadInput
from zoo.models.batch import Batch, argument_names
from zoo.tasks.decoding import Decoder, Generated, NoCache, greedy, positions_in
from zoo.validate import metrics
from zoo.validate.checks.end_to_end import limit_of, why_undecidable
from zoo.validate.ledger import Finding
from zoo.validate.policy import limits
from zoo.validate.policy.records import Record
from zoo.validate.reference.decisions import TOP_K
from zoo.validate.reports.report import FAILED, Check, PositionResult
from zoo.validate.runtimes.base import Observation, RunFailed, Runtime, Setup
from zoo.validate.runtimes.borrowing import is_library_code
from zoo.validate.trial import Trial

CACHED, PADDED, FAR = NAMES = "cached decoding", "left padding", "far positions"
_PROMPTS, _CHUNK, _STEPS = (12, 7, 2), 4, 8
_MOST_POINTS = 100  # of a plot by position
_BESIDE_A_GAP = 16  # tokens on each side
_MOST_WORK, _MOST_LOGITS, _LONGEST = 1.5e11, 2**25, 8300  # of a long text: weights times tokens, values, and tokens


class _Seen(NamedTuple):
    batch: Batch  # on which one full pass of the reference should give the logits
    logits: torch.Tensor
    where: str


def check(trial: Trial) -> Iterator[Finding]:
    task, runtime = trial.case.task, trial.runtime
    if trial.stage != "inference" or not task.generates or not runtime.can_repeat or trial.case.is_second:
        return
    first = next(iter(trial.reference.outputs))
    if trial.errors["outputs"].get(first, float("inf")) == float("inf"):
        yield Finding.not_run(
            "inference", "generation", f"it is judged by {first}, which --output or a failure rules out"
        )
    elif runtime.why_no_generation:
        yield Finding.not_run("inference", "generation", runtime.why_no_generation)
    elif task.has_a_decoder:
        yield _judged(trial, CACHED, _with_an_encoder)
    else:
        yield from map(partial(_judged, trial), NAMES, (_cached, _left_padded, _far))
        if (window := _window_of(task.config)) and window + _STEPS > _affordable(trial):
            cause = "is more than the candidate takes" if runtime.longest_text else "would cost too much"
            why = f"a text longer than its {window:,} tokens {cause}"
            yield Finding.unchecked("the sliding window", [""], why)


def _judged(trial: Trial, name: str, observe: Callable[[Trial], list[_Seen]]) -> Finding:
    finding = _measured(trial, name, observe)
    if finding.row and finding.row.status == FAILED and is_library_code(trial.case.module):
        own = _measured(replace(trial, runtime=trial.float64, setup=trial.reference_setup), name, observe).row
        if own and own.status == FAILED:  # Some of a library's architectures can't be run this way at all.
            how = own.reason or f"it is off by {own.error:.1e} from its own full pass"
            return Finding.not_run(
                "inference", name, f"the model's own code does not support it, even in float64: {how}"
            )
    return finding


def _measured(trial: Trial, name: str, observe: Callable[[Trial], list[_Seen]]) -> Finding:
    try:
        observed = observe(trial)
    except NoCache as reason:
        return Finding.not_run("inference", name, str(reason))
    except BadInput as failure:
        return Finding(row=Check.failure("inference", name, str(failure)))
    errors, allowed, positions = {}, {}, list[PositionResult]()
    for batch, logits, where in observed:
        other = _on(trial, batch, logits)
        try:
            error = errors[where] = metrics.worst(other.errors["outputs"])
        except RunFailed as failure:
            return Finding.not_run("inference", name, str(failure))
        allowed[where] = limit_of(other, "outputs", error)[0]
        if name == FAR and error > allowed[where]:  # A large angle loses digits, which no other ceiling allows for.
            honest = metrics.worst(other.yardstick_errors.get("outputs", {}))
            allowed[where] = max(allowed[where], min(limits.FAR[0] * honest, limits.FAR[1]))
        if error > allowed[where] and (why := why_undecidable(other, "outputs", error) or _why_rerouted(trial, error)):
            return Finding.not_run("inference", name, why)
        series = f"float32 {name}" if trial.is_float_copy else name
        positions += [PositionResult(series, *pair, allowed[where]) for pair in _by_position(other, batch, logits)]
    return replace(Finding.measured("inference", name, errors, allowed, source="derived"), positions=positions)


def _why_rerouted(trial: Trial, error: float) -> str | None:
    """These runs are not watched, so the reference can't follow their routers."""
    routes = any(decision.kind == TOP_K for made in trial.decisions for decision in made)
    if routes and trial.is_coarse and math.isfinite(error):
        return (
            f"it is off by {error:.1e}, which in {trial.runtime.arithmetic} a near tie between two experts explains too"
        )
    return None


def _by_position(trial: Trial, batch: Batch, logits: torch.Tensor) -> list[tuple[int, float]]:
    exact = next(iter(trial.reference.outputs.values()))
    if logits.shape != exact.shape or exact.ndim != 3:
        return []
    kept = torch.ones(exact.shape[:2], dtype=torch.long) if batch.kept is None else batch.kept.long()
    places = batch.inputs.get("position_ids", positions_in(kept))
    errors = ((logits - exact).abs().amax(-1) / exact[kept != 0].abs().max()).nan_to_num(math.inf)
    worst: dict[int, float] = {}
    for place, error in zip(places[kept != 0].tolist(), errors[kept != 0].tolist(), strict=True):
        worst[place] = max(error, worst.get(place, 0.0))
    ordered, every = sorted(worst.items()), math.ceil(len(worst) / _MOST_POINTS)
    return [max(ordered[at : at + every], key=lambda pair: pair[1]) for at in range(0, len(ordered), every)]


def _cached(trial: Trial) -> list[_Seen]:
    prompts, steps = _prompts(trial, _PROMPTS[:1])
    chunk = min(_CHUNK, prompts.shape[1] - 1)
    written = _generated(trial, None, lambda decoder: greedy(decoder, prompts, torch.ones_like(prompts), steps, chunk))
    return [_Seen(_text(trial, written.tokens, written.mask), written.logits, f"logits of {steps} greedy steps")]


def _left_padded(trial: Trial) -> list[_Seen]:
    if "attention_mask" not in trial.setup.batch.inputs and "attention_mask" not in argument_names(trial.case.module):
        raise NoCache("the model takes no attention_mask")
    prompts, steps = _prompts(trial, _PROMPTS)
    length = prompts.shape[1]
    mask = (torch.arange(length) >= length - torch.tensor(_PROMPTS)[:, None]).long()
    if "position_ids" in argument_names(trial.case.module):
        try:
            written = _generated(trial, None, lambda decoder: greedy(decoder, prompts, mask, steps // 2))
        except NoCache:
            pass
        else:
            tokens, kept, logits = (_rolled(held, mask.sum(1) - length) for held in vars(written).values())
            return [_Seen(_text(trial, tokens, kept), logits, "logits, against each sequence alone")]
    # Without positions nothing promises what each sequence gives alone, so the reference gets the same padding.
    return [_in_one_pass(trial, _text(trial, prompts, mask), "logits, against the same padded batch")]


def _far(trial: Trial) -> list[_Seen]:
    config, seen = trial.case.task.config, []
    last, affordable = _longest(trial), _affordable(trial)
    window = _window_of(config)
    if window and window + _STEPS <= affordable:
        tokens = _tokens(trial, min(max(window + _STEPS, min(3 * window, 96)), affordable))[None]
        where, mask = f"logits past the window of {window}", torch.ones_like(tokens)
        try:
            written = _generated(trial, None, lambda decoder: greedy(decoder, tokens[:, :-2], mask[:, :-2], 2, _CHUNK))
            seen.append(_Seen(_text(trial, written.tokens, written.mask), written.logits, where))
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
    if "position_ids" in argument_names(trial.case.module) and trial.runtime.takes(offset):
        return [*seen, _in_one_pass(trial, offset, f"logits at positions up to {end - 1:,}")]
    tokens = _tokens(trial, min(end, affordable, 512))[None]
    return [
        *seen,
        _in_one_pass(trial, _text(trial, tokens, torch.ones_like(tokens)), f"logits of {len(tokens[0])} tokens"),
    ]


def _with_an_encoder(trial: Trial) -> list[_Seen]:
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
        written = _generated(trial, given, partial(greedy, prompts=start, mask=torch.ones_like(start), steps=steps))
        seen.append(_Seen(Batch(given.inputs | {"decoder_input_ids": written.tokens}, 0), written.logits, where))
    return seen


def _generated(trial: Trial, source: Batch | None, work: Callable[[Decoder], Generated]) -> Generated:
    return trial.runtime.generate(trial.setup, source, work)


def _in_one_pass(trial: Trial, batch: Batch, where: str) -> _Seen:
    if not trial.runtime.takes(batch):
        raise NoCache("the candidate takes no attention_mask, or only texts of another length")
    try:
        outputs = trial.runtime.run(replace(trial.setup, batch=batch)).outputs
    except BadInput as error:
        raise NoCache(str(error)) if trial.runtime.may_refuse_sizes else error from None
    name = trial.paired(trial.run, trial.reference).own_names[next(iter(trial.reference.outputs))]
    return _Seen(batch, outputs[name], where)


def _text(trial: Trial, tokens: torch.Tensor, mask: torch.Tensor) -> Batch:
    batch = trial.case.task.medium.of_tensor(tokens, "text")
    takes_mask = "attention_mask" in argument_names(trial.case.module) and not mask.all()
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
    return trial.runtime.longest_text or getattr(trial.case.task.config, "max_position_embeddings", None)


def _affordable(trial: Trial) -> int:
    weights = sum(held.numel() for held in trial.case.module.parameters())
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


class _Given(Runtime):
    """Stands for the candidate, with logits that it has given already."""

    def __init__(self, candidate: Runtime, outputs: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.candidate, self.observation = candidate, Observation(outputs)
        self.device, self.precision, self.stored_type = candidate.device, candidate.precision, candidate.stored_type

    @property
    def arithmetic(self) -> str:
        return self.candidate.arithmetic

    def run(self, setup: Setup) -> Observation:
        return self.observation


def _on(trial: Trial, batch: Batch, logits: torch.Tensor) -> Trial:
    """A record's limits are for its own batch."""
    name = next(iter(trial.reference.outputs))
    case = trial.case.narrowed(name, Record())
    return replace(
        trial, case=case, runtime=_Given(trial.runtime, {name: logits}), setup=replace(trial.setup, batch=batch)
    )
