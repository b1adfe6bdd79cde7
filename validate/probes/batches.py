"""Other batches, derived from the first. Each function yields a few, with words that say what they are."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from zoo.models.batch import Batch, argument_names
from zoo.validate.core import metrics
from zoo.validate.core.runtime import Setup
from zoo.validate.measure.trial import Trial

Variations = Iterator[tuple[str, Setup]]
_SAMPLES = 2
_LOUDER = 10
_MOST_GROWTH, _MOST_VALUES, _MOST_BOUNDS = 64, 1 << 21, 4  # of a batch that is to cross a condition on its size
_FEW_VALUES = 16  # A float input with no more is a mask or a flag.


def second_call(trial: Trial) -> Variations:
    batch = _small(trial)
    yield "after a call on other values", replace(trial.setup, batch=batch, earlier=other_values(trial, batch))


def batch_sizes(trial: Trial) -> Variations:
    batch = trial.setup.batch
    for size in (1, (batch.size + 1) | 1) if batch.size else ():
        if size != batch.size:
            yield f"--batch-size {size}", replace(trial.setup, batch=batch.resized(size))


def other_sizes(trial: Trial) -> Variations:
    """Odd, lopsided, smaller and larger ones, and the other side of each condition that the code puts on a size."""
    batch = _small(trial)
    bounds = trial.case.reference.original.size_bounds(replace(trial.reference_setup, batch=batch))
    if trial.case.candidate.is_port:
        bounds |= trial.runtime.size_bounds(replace(trial.setup, batch=batch))
    for axes in _axes(batch):
        sizes = [next(iter(batch.tensors.values())).shape[axis] for axis in axes]
        # 2^n - 1 stays odd through strides that round down, and 2^n + 1 through those that round up.
        wanted = [
            [max(2 ** (size.bit_length() - 1) - 1, 1) for size in sizes],
            [2 ** (size - 1).bit_length() + 1 + 2 * at for at, size in enumerate(sizes)],
        ]
        wanted += [[2 * sizes[0] + 1] * len(sizes)] * (len(sizes) == 1) + [[size * 3 // 2 for size in sizes]]
        wanted += [[*sizes[:at], size // 3 | 1, *sizes[at + 1 :]] for at, size in enumerate(sizes)]
        crossing = sorted({bound + (1 if bound >= size else -1) for size, bound in bounds if size in sizes})
        wanted += [[size] * len(sizes) for size in crossing if 0 < size <= _MOST_GROWTH * sizes[0]][:_MOST_BOUNDS]
        for new in dict.fromkeys(map(tuple, wanted)):
            other = _resized(batch, dict(zip(axes, zip(sizes, new, strict=True), strict=True)), trial.setup.seed)
            is_affordable = sum(held.numel() for held in other.tensors.values()) <= _MOST_VALUES
            is_valid = list(new) != sizes and not _cuts_off_an_index(batch, sizes[-1], new[-1])
            if is_valid and (is_affordable or new[0] < sizes[0]) and trial.case.task.can_afford(other):
                yield f"a batch of shape {other.shape}", replace(trial.setup, batch=other)


def varied_inputs(trial: Trial) -> Variations:
    """An input that is the same everywhere in the batch could be ignored, and nothing would show."""
    batch, task = _small(trial), trial.case.task
    inputs = dict(batch.inputs)
    if task.main_input == "input_ids" and "attention_mask" in argument_names(task.module):
        inputs.setdefault("attention_mask", torch.ones_like(inputs.get("input_ids", torch.zeros(0))))
    for name, held in inputs.items():
        is_constant = isinstance(held, torch.Tensor) and held.numel() > 1 and bool((held == held.flatten()[0]).all())
        if is_constant and name != "token_type_ids":  # Those vary in a task's pairs.
            other = replace(batch, inputs=batch.inputs | {name: _varied(name, held, trial.setup.seed)})
            yield f"{name} varied", replace(trial.setup, batch=other)
        elif name == "attention_mask" and isinstance(held, torch.Tensor) and not held.is_floating_point():
            other = replace(batch, inputs=batch.inputs | {name: torch.ones_like(held)})  # Libraries then drop the mask.
            yield "with no padding", replace(trial.setup, batch=other)
    yield from ((words, replace(trial.setup, batch=other)) for words, other in task.other_batches(batch))


def large_inputs(trial: Trial) -> Variations:
    """A narrow type may honestly overflow on them, and a quantizer's ranges and corrections are for the usual size."""
    batch, is_quantized = _small(trial), trial.case.candidate.runtime.arithmetic == "int8"
    is_fitted = is_quantized or trial.case.meaning.rounding_error

    def is_scaled(held: torch.Tensor) -> bool:
        """A few numbers beside the samples are settings, and one may say how long the result is."""
        return _is_a_signal(held) and (held.ndim > 1 or held.numel() > _FEW_VALUES or len(batch.tensors) == 1)

    if any(map(is_scaled, batch.tensors.values())) and not (trial.is_coarse or is_fitted):
        louder = batch.with_tensors(held * _LOUDER if is_scaled(held) else held for held in batch.tensors.values())
        yield f"inputs {_LOUDER} times as large", replace(trial.setup, batch=louder)


def strided_inputs(trial: Trial) -> Variations:
    if trial.runtime.sees_layouts and (batch := strided(_small(trial))):
        yield "inputs in another layout", replace(trial.setup, batch=batch)


def strided(batch: Batch) -> Batch | None:
    """Images become channels-last, and other tensors are stored transposed."""

    def turned(held: torch.Tensor) -> torch.Tensor:
        return held.movedim(1, -1).contiguous().movedim(-1, 1) if held.ndim > 2 else held.t().contiguous().t()

    other = batch.with_tensors(map(turned, batch.tensors.values()))
    return None if all(held.is_contiguous() for held in other.tensors.values()) else other


def other_values(trial: Trial, batch: Batch) -> Batch:
    """Each token moves on by one sample and one place. Masks stay."""
    chance = torch.Generator().manual_seed(trial.setup.seed + 1)

    def changed(held: torch.Tensor) -> torch.Tensor:
        if _is_a_signal(held):
            return _jittered(held, 1.0, chance)
        return held.roll((1, 1), (0, 1)) if held.ndim == 2 and batch.is_dense and len(held.unique()) > 2 else held

    return batch.with_tensors(map(changed, batch.tensors.values()))


def _small(trial: Trial) -> Batch:
    """A few samples, if the model and the candidate take them so."""
    batch = trial.setup.batch
    is_by_sample = all(
        held.shape[:1] == (batch.size,) for held in (*batch.tensors.values(), *trial.run.outputs.values())
    )
    return batch.rows(slice(_SAMPLES)) if is_by_sample and trial.runtime.takes_any_batch_size else batch


def _axes(batch: Batch) -> list[tuple[int, ...]]:
    """Of the first input. The reference refuses those that can't vary."""
    rank = next((held.ndim for held in batch.tensors.values()), 0)
    return [tuple(range(2, rank))] if rank > 3 else [(axis,) for axis in range(1, rank)]


def _cuts_off_an_index(batch: Batch, old: int, new: int) -> bool:
    """Beside scores, integers may be classes or lengths, and kernels such as CTC's read past the end unchecked."""
    first, *others = batch.tensors.values()
    integers = (held for held in others if held.dtype in (torch.int32, torch.int64) and held.numel())
    return first.is_floating_point() and first.ndim <= 3 and any(new <= int(held.max()) < old for held in integers)


def _resized(batch: Batch, sizes: dict[int, tuple[int, int]], seed: int) -> Batch:
    """By stretching, so that padding stays at its end. Other inputs follow along the axes that are as long."""
    chance, first = torch.Generator().manual_seed(seed), next(iter(batch.tensors.values()))

    def resized(held: torch.Tensor) -> torch.Tensor:
        shape = held.shape
        for axis, (old, new) in sizes.items():
            at = axis if held.ndim == first.ndim or len(sizes) == 1 else axis + held.ndim - first.ndim
            if 0 < at < held.ndim and shape[at] == old:
                held = held.index_select(at, torch.arange(new) * old // new)
        return _jittered(held, 0.3, chance) if held.shape != shape and _is_a_signal(held) else held

    return replace(batch.with_tensors(map(resized, batch.tensors.values())), labels=None)


def _varied(name: str, held: torch.Tensor, seed: int) -> torch.Tensor:
    """Within its meaning: a state becomes noise, and the end of a mask's last row gets the other value."""
    value = held.flatten()[0].item()
    if held.is_floating_point() and "mask" not in name:
        return held + torch.randn(held.shape, generator=torch.Generator().manual_seed(seed)).to(held) / 2
    other, length = held.clone(), held.shape[-1]
    end = other[-1][..., length - max(length // 3, 1) :] if held.ndim > 1 else other[-1:]
    end.fill_(-1e4 if held.is_floating_point() and not value else int(not value) if value in (0, 1) else value - 1)
    return other


def _is_a_signal(held: torch.Tensor) -> bool:
    is_plain = held.is_floating_point() and held.layout == torch.strided and metrics.masks_in(held) is None
    return is_plain and len(held.flatten()[:4096].unique()) > min(_FEW_VALUES, held.numel() // 2, 4096)


def _jittered(held: torch.Tensor, share: float, chance: torch.Generator) -> torch.Tensor:
    """Mixed with its own values in another order, so that all stay within their range."""
    shuffled = held.flatten()[torch.randperm(held.numel(), generator=chance)].view(held.shape)
    return held.lerp(shuffled, share)
