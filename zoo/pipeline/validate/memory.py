"""Says before a validation starts that it can't fit. docs/measurements.md has the figures behind this."""

import resource
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch import nn

from zoo.errors import BadInput, Unavailable
from zoo.models import paging
from zoo.models.records import ModelRecord
from zoo.options import ONNX_EXECUTOR, ValidateOptions
from zoo.options.shared import check_values
from zoo.plain import human_size
from zoo.tasks.generate import Generate
from zoo.validate.core.subject import Subject
from zoo.validate.measure.case import Case

_LIMITS = (("memory.max", "memory.stat", "anon"), ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"))
_PER_LOGIT = 40  # bytes: two runs and the reference hold each, and so does a layer's call


@dataclass(frozen=True)
class Need:
    size: float
    advice: str


def before_building(record: ModelRecord, asked: ValidateOptions) -> None:
    """From a transformers model's config alone, so that nothing is downloaded or allocated in vain."""
    if record.input_shape and asked.inputs is None:
        check_values(asked.batch_size or 1, asked.input_shape or record.input_shape)
    if record.library != "hf":
        return
    from zoo.models import transformers_models

    try:
        weights = _float32_bytes(transformers_models.outline(record, asked.model_args))
    except BadInput:
        return  # Building it says why, unless it only needs real values for that.
    made = (
        [Need(weights, "the model's own weights, which are mapped from their files")]
        if asked.random_weights or asked.checkpoint
        else []
    )
    _check([*made, *_for_weights(weights, asked)])


def before_running(case: Case, asked: ValidateOptions) -> None:
    """The model and the candidate are in memory by now."""
    needs = _for_weights(_float32_bytes(case.task.module), asked, has_candidate=False)
    if (tokens := case.batch.tensors.get("input_ids")) is not None and isinstance(case.task, Generate):
        logits = tokens.numel() * getattr(case.task.config, "vocab_size", 0)
        needs.append(Need(_PER_LOGIT * logits, "a smaller --batch-size or --input-shape"))
    _check(needs)


def weights_in(reference: Subject) -> int:
    return sum(held.numel() for held in reference.weights.values())


def available() -> int:
    """The least that the machine, the container and the process's limits leave. Mapped files can be read again."""
    process, left = psutil.Process().memory_info(), [psutil.virtual_memory().available + psutil.swap_memory().free]
    for limit, statistics, used in _LIMITS:
        with suppress(OSError, ValueError, KeyError):
            counts = dict(line.split() for line in Path("/sys/fs/cgroup", statistics).read_text().splitlines())
            left.append(int(Path("/sys/fs/cgroup", limit).read_text()) - int(counts[used]))
    for kind, taken in ((resource.RLIMIT_AS, process.vms), (resource.RLIMIT_DATA, getattr(process, "data", 0))):
        if (most := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            left.append(most - taken)
    return int(max(min(left), 0))


def _for_weights(weights: int, asked: ValidateOptions, has_candidate: bool = True) -> list[Need]:
    """The least that each part takes, so that a run that would fit is never refused."""
    needs = []
    if "training" in asked.checks and asked.executor != ONNX_EXECUTOR and not _is_graph(asked):
        needs.append(Need(2.5 * weights, "--checks inference"))
        if not asked.optimizer.lower().startswith("sgd") or asked.steps > 1:
            needs.append(Need(2 * weights, "one step of plain SGD"))
    if asked.executor != "eager":
        needs.append(Need(weights, "--executor eager"))
    if has_candidate and isinstance(asked.candidate, str) and not paging.applies_to(weights // 4):
        needs.append(Need(weights, "no --candidate, or room in TMPDIR for its weights in float32"))
    return needs


def _is_graph(asked: ValidateOptions) -> bool:
    if not isinstance(asked.candidate, str):
        return False
    path = Path(asked.candidate).expanduser()
    return path.suffix.lower() == ".onnx" or any(path.glob("*.onnx")) or any(path.glob("onnx/*.onnx"))


def _float32_bytes(module: nn.Module) -> int:
    return sum(held.numel() for held in module.parameters()) * torch.float32.itemsize


def _check(needs: list[Need]) -> None:
    total = sum(need.size for need in needs)
    if total <= (left := available()):
        return
    options = "".join(
        f"\n  {need.advice}: {human_size(int(need.size))} less" for need in sorted(needs, key=lambda need: -need.size)
    )
    raise Unavailable(
        f"this run needs an estimated {human_size(int(total))} more memory, and {human_size(left)} is free. "
        f"These would help:{options}"
    )
