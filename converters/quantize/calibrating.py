"""Quantizes a decoder a block at a time. Each matrix also makes up for the rounding of those before it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import nn

from zoo.converters.quantize import matrices
from zoo.converters.quantize.block_runs import BlockRun, run_block
from zoo.converters.quantize.language_model import Call, Enough, LanguageModel, Matrix
from zoo.converters.quantize.matrices import Moments, Rounded
from zoo.converters.quantize.packing import BlockType
from zoo.converters.quantize.sampling import sampled
from zoo.converters.quantize.texts import LENGTH, Texts
from zoo.errors import BadInput
from zoo.models.gguf.settings import Settings
from zoo.models.paging import page_out, return_free_memory
from zoo.progress import progress

TEXTS = 32
_TOKENS_AT_ONCE = 1024
_VALUES_AT_ONCE = 1 << 23
_PRIOR = 0.25  # Tokens for each of an expert's inputs that are taken to be uncorrelated, as it may have seen few.
Rounding = Callable[[torch.Tensor, matrices.Grid], Rounded]


@torch.no_grad()
def quantized(
    model: LanguageModel, settings: Settings, types: Mapping[str, BlockType], texts: Texts, seed: int
) -> tuple[dict[str, np.ndarray], str]:
    """The rows of bytes of each parameter that has a type, and in words what they were calibrated on."""
    generator = torch.Generator().manual_seed(seed)
    given = torch.from_numpy(texts.calibration)[torch.randperm(len(texts.calibration), generator=generator)[:TEXTS]]
    length = min(LENGTH, settings.window or settings.context)
    ids, told = ([given], [f"{given.numel()} other tokens of that text"]) if len(given) else ([], [])
    if lacking := TEXTS - len(given):
        first = torch.randint(settings.vocabulary, (lacking, 1), generator=generator)
        starts = torch.cat([torch.tensor(texts.start, dtype=torch.long).expand(lacking, -1), first], 1)
        with progress("sampling text", lacking * (length - 1)) as advance:
            ids.append(sampled(model, settings, starts, length, generator, advance))
        told.append(f"{lacking * length} tokens that the model sampled itself, with seed {seed}")
    calibration = Calibration(model, types, torch.cat(ids))
    with progress("quantizing blocks", len(model.blocks) + 1) as advance:
        for index, name in enumerate(model.blocks):
            calibration.quantize_block(index, name)
            advance(1)
        calibration.quantize_head()
    return calibration.packed, " and ".join(told)


class _Step(NamedTuple):
    """Matrices of one input, and by batch what the source has there: that input, the product, or the next stream."""

    names: list[str]
    keeps_inputs: bool
    added: float | None  # the factor with which the result goes into the stream
    source: list[torch.Tensor]


class Calibration:
    """Two streams advance through transformers' own blocks: the source's, and that of the model as rounded so far."""

    def __init__(self, model: LanguageModel, types: Mapping[str, BlockType], ids: torch.Tensor) -> None:
        self.model, self.types = model, types
        self.packed: dict[str, np.ndarray] = {}  # each matrix's rows of bytes
        self.batches = ids.split(max(1, _TOKENS_AT_ONCE // ids.shape[1]))
        self._forget()  # Sampling needed the whole model. From here on, one block is loaded at a time.
        self.exact, self.calls = map(list, zip(*map(model.entering, self.batches), strict=True))
        if model.table != model.head and model.table in types:
            self._round([model.table], matrices.nearest, torch.float16)
        self.streams = [model.entering(batch)[0] for batch in self.batches]
        self._forget()

    def quantize_block(self, index: int, name: str) -> None:
        block, calls = self.model.blocks[name], [of_a_batch[index] for of_a_batch in self.calls]
        for step in self._source_steps(block, calls):
            runs = (
                run_block(self.model, block, *given, step.names[0]) for given in zip(self.streams, calls, strict=True)
            )
            self._fit(step, runs)
        stacked = [one for one in self.types if one.startswith(f"{name}.") and self.model.matrices[one].ndim == 3]
        experts = self.model.module.get_submodule(stacked[0].rpartition(".")[0]) if stacked else nn.Identity()
        results = iter(self._through_experts(block, calls, experts, stacked) if stacked else ())
        with mock.patch.object(experts, "forward", lambda *_: next(results)):
            for at, call in enumerate(calls):
                self.streams[at] = block(self.streams[at], *call.args, **call.kwargs)
        self._forget()

    def quantize_head(self) -> None:
        """Its grid is too fine for a refit to stay near, and it may be the token table too."""
        if self.model.head in self.types:
            sums = Moments()
            for ids, stream in zip(self.batches, self.streams, strict=True):
                states = self.model.last_states(ids, lambda *_, stream=stream, **__: stream)
                sums.add(states, states[..., :1])
            _check(sums, self.model.head)
            self._round([self.model.head], lambda rows, grid: matrices.compensated(rows, sums.hessian, grid), None)

    def _source_steps(self, block: nn.Module, calls: list[Call]) -> list[_Step]:
        steps: list[_Step] = []
        for at, call in enumerate(calls):
            run = run_block(self.model, block, self.exact[at], call)
            for names in run.groups(self.types) if at == 0 else ():
                added = None if names[1:] else run.share_added(names[0], self._bias(names[0]))
                rows, width = self.model.matrices[names[0]].shape
                steps.append(_Step(names, not added and (bool(names[1:]) or width <= rows), added, []))
            for (first, *_), keeps_inputs, added, source in steps:
                use: Any = run.uses[first]
                source.append(use.inputs if keeps_inputs else run.around(first)[1] if added else use.product)
            self.exact[at] = run.streams[-1]
        return steps

    def _fit(self, step: _Step, runs: Iterable[BlockRun]) -> None:
        """A matrix that adds to the stream is fitted to bring the stream itself back to the source's."""
        sums, name = Moments(), step.names[0]
        for run, source in zip(runs, step.source, strict=True):
            inputs = run.uses[name].inputs
            if step.added:
                wanted = (source - run.around(name)[0]) / step.added - self._bias(name)
                # Norms follow, so an error counts by its share of the stream. A first token's is far larger.
                sums.add(inputs, wanted, 1 / (source.square().mean(-1) + 1e-6))
            else:
                sums.add(inputs, source)
        step.source.clear()
        _check(sums, name)
        products = iter(sums.cross.split(_rows_at_once(sums.cross)))
        self._round(
            step.names,
            lambda rows, grid: _fitted(rows, rows @ sums.cross if step.keeps_inputs else next(products), sums, grid),
        )

    def _through_experts(
        self, block: nn.Module, calls: list[Call], experts: nn.Module, names: list[str]
    ) -> Sequence[torch.Tensor]:
        """By batch. All tokens go through at once, so each expert is rounded when its turn comes, and not kept."""
        given: list[tuple[torch.Tensor, ...]] = []
        packed: dict[tuple[str, int | None], np.ndarray] = {}

        def noting(*args: torch.Tensor) -> None:
            given.append(args)
            raise Enough

        def rounding(matrix: Matrix, inputs: torch.Tensor) -> torch.Tensor:
            if matrix.name not in names:
                return self.model.product(matrix, inputs)
            (sums := Moments()).add(inputs, inputs[:, :1])
            _check(sums, matrix.name)
            energy = sums.hessian.diagonal()
            energy += (energy + energy.mean()) / 2 * _PRIOR * len(energy) / len(inputs)
            rows = self.model.matrices[matrix.name][matrix.expert].to(self.model.device)
            values, packed[matrix.name, matrix.expert] = self._rounded(
                matrix.name, rows, lambda rows, grid: matrices.compensated(rows, sums.hessian, grid)
            )
            return inputs @ values.T

        with mock.patch.object(experts, "forward", noting):
            for stream, call in zip(self.streams, calls, strict=True):
                run_block(self.model, block, stream, call)
        with self.model.multiplying(rounding):
            results: torch.Tensor = experts(*map(torch.cat, zip(*given, strict=True)))
        for name in names:
            for at, rows in enumerate(self.model.matrices[name]):
                if (name, at) not in packed:  # No token went to it.
                    packed[name, at] = self._rounded(name, rows.to(self.model.device), matrices.nearest)[1]
            self.packed[name] = np.stack([packed.pop((name, at)) for at in range(len(self.model.matrices[name]))])
        return results.split([len(args[0]) for args in given])

    def _round(self, names: Sequence[str], rounded: Rounding, dtype: torch.dtype | None = torch.float32) -> None:
        """Matrices of one input have one width and type, and are rounded as one."""
        parts = [self.model.stored(name) for name in names]
        values, packed = self._rounded(names[0], torch.cat(parts) if parts[1:] else parts[0], rounded, dtype)
        sizes = [len(part) for part in parts]
        self.model.changed |= zip(names, values.split(sizes), strict=True) if dtype else {}
        self.packed |= zip(names, np.split(packed, np.cumsum(sizes)[:-1]), strict=True)

    def _rounded(
        self, name: str, whole: torch.Tensor, rounded: Rounding, dtype: torch.dtype | None = torch.float32
    ) -> tuple[torch.Tensor, np.ndarray]:
        """Its values, if they are wanted in some type, and its rows of bytes."""
        kind, packed = self.types[name], []
        values = whole.new_empty(whole.shape if dtype else 0, dtype=dtype)
        for start in range(0, len(whole), step := _rows_at_once(whole)):
            rows = whole[start : start + step].float().contiguous()
            decoded = (found := rounded(rows, kind.grid)).values
            if not (rows.isfinite().all() and decoded.isfinite().all()):
                raise BadInput(f"{name} holds values that are not finite, or too large for a block's scale")
            packed.append(kind.packed(found))
            if dtype:
                values[start : start + step] = decoded
        return values, np.concatenate(packed)

    def _bias(self, name: str) -> torch.Tensor | float:
        bias = getattr(self.model.module.get_submodule(name.rpartition(".")[0]), "bias", None)
        return 0.0 if bias is None else bias

    def _forget(self) -> None:
        self.model.loaded.clear()
        self.model.changed.clear()
        for matrix in self.model.matrices.values():
            page_out(matrix)
        return_free_memory()


def _check(sums: Moments, name: str) -> None:
    if not (sums.hessian.isfinite().all() and sums.cross.isfinite().all()):
        raise BadInput(f"the values that pass through {name} are not finite, so it can't be calibrated")


def _rows_at_once(matrix: torch.Tensor) -> int:
    return max(matrix.shape[1], _VALUES_AT_ONCE // matrix.shape[1])


def _fitted(rows: torch.Tensor, wanted: torch.Tensor, sums: Moments, grid: matrices.Grid) -> Rounded:
    refit = matrices.kept_near(matrices.refitted(rows, sums.hessian, wanted), rows, grid)
    return matrices.compensated(refit, sums.hessian, grid)
