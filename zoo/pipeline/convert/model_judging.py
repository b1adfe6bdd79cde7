"""Has a folder or a GGUF file validated: a whole model, with its settings and tokenizer."""

import shutil
import tempfile
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch

from zoo.checkpoints import writing
from zoo.checkpoints.huggingface import configs, model_config, model_files
from zoo.converters.folder.companions import copy_companion, write_config
from zoo.converters.quantize.texts import Texts
from zoo.converters.weights import cast
from zoo.errors import BadInput, blaming
from zoo.models import paging, pretrained, transformers_models
from zoo.models.batch import Batch
from zoo.models.build import Model
from zoo.models.gguf.architectures import ARCHITECTURES, architecture_of
from zoo.models.records import HubFile, ModelRecord
from zoo.models.stored import without_parameters
from zoo.options import ConvertOptions
from zoo.pipeline.convert.calibration import held_out
from zoo.pipeline.convert.judging import Judge
from zoo.pipeline.convert.origin import Origin
from zoo.pipeline.convert.parts import Parts
from zoo.pipeline.convert.result import Conversion
from zoo.pipeline.validate import memory
from zoo.tasks.datasets import calibration_and_test, make_batch
from zoo.tasks.generate import WINDOW
from zoo.validate.backends import streamed
from zoo.validate.core.findings import Gap
from zoo.validate.core.reference import Reference
from zoo.validate.core.runtime import Setup
from zoo.validate.core.subject import Subject

_BATCH_SIZE = 2
_BFLOAT16_STEP = torch.finfo(torch.bfloat16).eps
_COPIES, _WORKING_BYTES = 3, 3 << 29  # of the weights in float32 at the peak, and what the runs take beside them


def approve_model(
    path: Path,
    source: Model,
    open_streamed: Callable[[Path, Subject], Subject],
    asked: ConvertOptions,
    result: Conversion,
    base: str | None,
    rounding: str | None = None,
    texts: Texts | None = None,
    window: int | None = None,
    stored_types: list[str] | None = None,
) -> None:
    """`window` is the longest text that the file takes. The source's `stored_types` lose nothing."""
    shape = (window,) if window and window <= WINDOW else None
    options = replace(asked.batch_options, data=None, inputs=None, input_shape=shape, task=None)
    judge = Judge(source, replace(asked, device="cpu"), result, base, options)
    reference, task, samples = judge.reference.standard, judge.task, None
    reference.float_types |= set(stored_types or ())
    fits = _fits(memory.weights_in(judge.reference))
    _unround_constants(reference, source.record)  # A candidate that runs in the model's own code starts from these.
    with judge.opened(path, None if fits else open_streamed) as candidate:
        try:
            with blaming("can't make a batch"):
                batch = make_batch(task, replace(options, batch_size=_BATCH_SIZE))
            if fits:
                task.derived(reference.exact.run(Setup(batch, reference.weights)).outputs, batch)
        except BadInput as error:
            gap = Gap.whole("outputs", f"nothing ran the result, as zoo can't run the model itself: {error}")
            with closing(open_streamed(path, judge.reference)) as at_rest:
                at_rest = replace(at_rest, checks=(*candidate.checks, *at_rest.checks)) if fits else at_rest
                return judge.passing(at_rest.with_findings(gap), [Batch({}, 0)], stages=())
        if not fits:
            rounding = rounding if streamed.can_run(candidate) else None
            candidate = streamed.for_quality_only(candidate)
        if rounding:
            samples = held_out(task, texts) if texts and asked.data else calibration_and_test(task, options, False)[1]
        judge.passing(candidate, [batch], rounding, samples)


def source_model(origin: Origin, parts: Parts, scratch: Path) -> Model:
    """What the result is meant to be. Its config and tokenizer are put in a folder in `scratch`."""
    (folder := scratch / "source").mkdir()
    record = ModelRecord("the source", "hf", str(folder), HubFile(str(folder)), registered=False)
    config = model_config.without_quantization(parts.config)
    if not config.get("architectures") and config.get("model_type") in ARCHITECTURES:
        config["architectures"] = [architecture_of(config).model_class]
    write_config(folder / model_files.CONFIG, config)
    for name, path in parts.companions.files.items():
        if name not in (model_files.CONFIG, *configs.QUANTIZER_FILES):
            copy_companion(path, folder / name)
    return Model(record, _mapped(origin, record) if parts.module is None else parts.module, "the source's")


def _mapped(origin: Origin, record: ModelRecord) -> torch.nn.Module:
    """Its weights stay in their files. Those that were merged or decoded get a file first."""
    assert origin.record is not None
    values, path = cast.dequantize(origin.weights), pretrained.pull(origin.record)
    if origin.adapter or values.entries != origin.weights.entries:
        path = Path(record.architecture, model_files.WEIGHTS)
        writing.save(values, path, "safetensors", origin.provenance)
    with warnings.catch_warnings(action="ignore"):  # The result's notes say what is left out.
        return transformers_models.load(record, path, {}, as_stored=True).eval()


def _unround_constants(reference: Reference, record: ModelRecord) -> None:
    """`module.bfloat16()` also rounds buffers that no file holds, as rotary frequencies. A loader makes them anew."""
    with without_parameters():
        anew = transformers_models.construct(record, {})
    for name, made in anew.named_buffers():
        own = reference.weights.get(name)
        if own is not None and name not in reference.saved and own.is_floating_point() and own.shape == made.shape:
            reference.weights[name] = made if torch.allclose(own.float(), made.float(), _BFLOAT16_STEP, 1e-7) else own


def _fits(weights: int) -> bool:
    size = weights * torch.float32.itemsize
    has_memory = (0 if paging.applies_to(weights) else _COPIES * size) + _WORKING_BYTES <= memory.available()
    return has_memory and size <= shutil.disk_usage(tempfile.gettempdir()).free
