"""Trains for many steps on real data, and checks that the model learns and does not leak."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from itertools import count
from typing import Any

import torch

from zoo.checkpoints.checkpoint import listing
from zoo.errors import BadInput, blaming
from zoo.models.batch import Batch, named_outputs
from zoo.models.build import build
from zoo.models.losses import loss_of
from zoo.options import BatchOptions, ValidateOptions
from zoo.plain import human_size, parse_size
from zoo.progress import progress
from zoo.tasks.datasets import Dataset, users_dataset
from zoo.tasks.table import task_of
from zoo.validate.backends.module.capture import backward
from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.backends.module.state import borrowed, keeps_statistics, placed
from zoo.validate.core import metrics
from zoo.validate.core.objective import Objective
from zoo.validate.core.optimizers import OptimizerSpec
from zoo.validate.devices import accelerators, flags, leaks
from zoo.validate.devices.profiling import Peak, peak_memory

BATCH_SIZE = 32
LEAST_STEPS = 10
LEAST_FALL = 0.02  # of the loss
_PROBE_BATCHES = 4
_MOST_HELD_OUT = 2000


@dataclass
class SoakReport:
    model: str
    device: str
    optimizer: str
    data: str
    steps: int = 0
    checks: list[dict[str, Any]] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    held_out_accuracy: float | None = None
    peak_memory_bytes: int = 0

    @property
    def passed(self) -> bool:
        return bool(self.checks) and all(check["passed"] for check in self.checks)

    def add(self, name: str, passed: bool, detail: str) -> None:
        self.checks.append({"name": name, "passed": passed, "detail": detail})

    def to_dict(self) -> dict[str, Any]:
        return {"passed": self.passed, **asdict(self)}


def soak(
    name: str, asked: ValidateOptions, max_memory: str | None = None, min_accuracy: float | None = None
) -> SoakReport:
    batch_options = asked.batch_options
    limit = parse_size("--max-memory", max_memory) if max_memory else None
    if asked.steps < LEAST_STEPS:
        raise BadInput(f"a trend needs at least {LEAST_STEPS} steps, not {asked.steps}.")
    if min_accuracy is not None and not 0 <= min_accuracy <= 1:
        raise BadInput("--min-accuracy takes a share from 0 to 1.")
    if not (batch_options.data or batch_options.inputs):
        raise BadInput("soak trains on real samples: give --data DIR with a folder for each class, or --inputs FILE.")
    spec = OptimizerSpec.parse(asked.optimizer, sgd_rate=0.01)
    device = accelerators.wherever_it_works(asked.device, accelerators.resolve)
    accelerators.check_precision(device, asked.precision)
    model = build(name, asked.model_options(asked.checkpoint))
    dataset = users_dataset(task_of(model, batch_options), batch_options)
    if dataset is None or dataset.load([0]).labels is None:
        raise BadInput(
            "the samples have no labels: --data needs a folder for each class, and --inputs an array `labels`."
        )
    training = _Training(EagerRuntime(model.module, device, asked.precision), dataset, batch_options, asked)
    data = f"{len(training.trained_on)} {dataset.description}, and {len(training.held_out)} held out"
    report = SoakReport(model.record.name, str(device), str(spec), data)
    with blaming("the model fails in training"), flags.arithmetic(device, asked.precision, asked.algorithms):
        torch.manual_seed(batch_options.seed)
        training.run(spec, report, limit)
        if min_accuracy is not None and report.steps == asked.steps:
            if (accuracy := report.held_out_accuracy) is None:
                raise BadInput("--min-accuracy needs class labels, and at least five samples to hold one out.")
            report.add(
                "accuracy", accuracy >= min_accuracy, f"{accuracy:.1%} on held-out samples (floor {min_accuracy:.0%})"
            )
    return report


class _Training:
    def __init__(self, runtime: EagerRuntime, dataset: Dataset, batches: BatchOptions, asked: ValidateOptions) -> None:
        self.runtime, self.dataset, self.asked, self.seed = runtime, dataset, asked, batches.seed
        self.module, self.device = runtime.module.to(runtime.device), runtime.device
        order = dataset.shuffled(batches.seed)
        spared = min(dataset.size // 5, _MOST_HELD_OUT)
        self.held_out, self.trained_on = order[:spared], order[spared:]
        self.size = min(batches.batch_size or BATCH_SIZE, len(self.trained_on))
        self.objective = Objective(loss_of(asked.loss), labelled_only=True)

    def run(self, spec: OptimizerSpec, report: SoakReport, limit: int | None) -> None:
        trained = {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}
        if not trained:
            raise BadInput("the model has no parameters to train")
        optimizer, watch = spec.build(trained.values()), leaks.Watch(self.asked.steps, self.device)
        scaler = torch.amp.GradScaler(self.device.type, enabled=self.asked.precision == "fp16")
        before, unreached = self._probe()
        broken = None
        with progress("training", self.asked.steps) as advance, peak_memory(self.device) as peak:
            for step, batch in zip(range(1, self.asked.steps + 1), self._batches(), strict=False):
                loss = self._loss(batch)
                if loss.requires_grad:
                    backward(scaler.scale(loss))
                unreached = [name for name in unreached if trained[name].grad is None]
                if any(weight.grad is not None for weight in trained.values()):
                    scaler.step(optimizer)
                    scaler.update()
                optimizer.zero_grad()
                for group in optimizer.param_groups:
                    group["lr"] *= spec.gamma
                report.losses.append(float(loss.detach()))
                del loss, batch
                report.steps = step
                broken = "the loss" if not math.isfinite(report.losses[-1]) else self._first_not_finite()
                if broken or (limit and _counted(peak()) > limit):
                    break
                watch.after(step)
                advance(1)
        report.peak_memory_bytes = _counted(peak())
        report.add(
            "finite",
            not broken,
            f"{broken} is NaN or infinite at step {report.steps}" if broken else "the loss and every weight",
        )
        memory = f"{human_size(report.peak_memory_bytes)} " + (f"(limit {human_size(limit)})" if limit else "")
        if limit:
            report.add("peak memory", report.peak_memory_bytes <= limit, memory)
        if report.passed:
            after = self._probe()[0]
            report.add(
                "learns",
                after < before - LEAST_FALL * abs(before),
                f"the loss on fixed batches went from {before:.4g} to {after:.4g}",
            )
            detail = f"no gradient reaches {listing(unreached)}: is something detached?"
            report.add("gradients", not unreached, detail if unreached else "they reach every layer that runs")
            for trend in watch.trends():
                report.add(f"no leak: {trend.name}", not trend.grows, trend.detail)
            report.held_out_accuracy = self._accuracy()

    def _batches(self) -> Iterator[Batch]:
        """All of one size, so that memory is comparable from step to step."""
        for epoch in count(1):
            kept = set(self.trained_on)
            order = [index for index in self.dataset.shuffled(self.seed + epoch) if index in kept]
            yield from (
                self._load(order[at : at + self.size]) for at in range(0, len(order) - self.size + 1, self.size)
            )

    def _load(self, indices: list[int]) -> Batch:
        return self.dataset.load(indices).mapped(lambda tensor: placed(tensor, self.device, torch.float32))

    def _loss(self, batch: Batch) -> torch.Tensor:
        for layer in self.module.train().modules():
            layer.training = not (self.asked.freeze_norm and keeps_statistics(layer))
        with self.runtime.autocast():
            result = batch.feed(self.module)
        if (loss := self.objective(result, batch.labels, batch.kept)) is None:
            raise BadInput("the model returns no floats to compute a loss from")
        return loss

    def _probe(self) -> tuple[float, list[str]]:
        """The loss on fixed batches and dropout, which only learning moves; and the parameters that ran."""
        ran: dict[str, None] = {}
        with ExitStack() as stack, torch.no_grad():
            stack.enter_context(borrowed(self.module, {}, self.device, torch.float32))
            stack.enter_context(accelerators.seeded(self.device, self.seed))
            names = {id(weight): name for name, weight in self.module.named_parameters() if weight.requires_grad}

            def note(layer: torch.nn.Module, inputs: Any) -> None:
                is_leaf = next(layer.children(), None) is None
                ran.update(
                    dict.fromkeys(names[id(weight)] for weight in layer.parameters() if is_leaf and id(weight) in names)
                )

            stack.callback(torch.nn.modules.module.register_module_forward_pre_hook(note).remove)
            torch.manual_seed(self.seed)
            losses = [
                float(self._loss(batch)) for _, batch in zip(range(_PROBE_BATCHES), self._batches(), strict=False)
            ]
        return sum(losses) / len(losses), list(ran)

    def _first_not_finite(self) -> str | None:
        statistics = ((name, tensor) for name, tensor in self.module.named_buffers() if "running_" in name)
        tensors = (*self.module.named_parameters(), *statistics)
        return next((name for name, tensor in tensors if not metrics.is_finite(tensor)), None)

    @torch.no_grad()
    def _accuracy(self) -> float | None:
        right = []
        for at in range(0, len(self.held_out), self.size):
            batch = self._load(self.held_out[at : at + self.size])
            with self.runtime.autocast():
                scores = next(iter(named_outputs(batch.feed(self.module.eval())).values()))
            if scores.ndim != 2 or scores.shape[1] < 2 or batch.labels.numel() != len(scores):
                return None
            right.append(scores.argmax(1) == batch.labels.flatten())
        return float(torch.cat(right).double().mean()) if right else None


def _counted(peak: Peak) -> int:
    return peak.resident if peak.gpu is None else peak.gpu
