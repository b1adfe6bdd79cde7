"""A GGUF file brings its settings and tokenizer, and runs in llama.cpp."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.formats.gguf_header import whole_metadata
from zoo.checkpoints.reading import locate, open_file
from zoo.errors import BadInput, Unavailable
from zoo.models.build import Model
from zoo.models.gguf import rotary
from zoo.models.gguf.architectures import HEAD, ROUTER, TOKENS
from zoo.models.gguf.engine import Crashed, Engine, arithmetic_of, why_no_llama_cpp
from zoo.models.gguf.settings import Settings, of_config, own_keys
from zoo.options import BatchOptions
from zoo.tasks.table import task_of
from zoo.validate.backends import streamed, weights
from zoo.validate.backends.gguf import gguf_settings, gguf_tokenizer, names
from zoo.validate.backends.gguf.pairing import Pairing
from zoo.validate.backends.gguf.runtime import GgufFile, LlamaRuntime, Use
from zoo.validate.core.findings import Fault, Gap
from zoo.validate.core.metrics import module_of
from zoo.validate.core.reference import Reference
from zoo.validate.core.stored import Weight, declares_compensation, decoded, made_from, stored_in
from zoo.validate.core.subject import Request, Subject
from zoo.validate.policy.allowances import FEW_BITS
from zoo.validate.weights.comparison import tied_copies

LLAMA_CPP, _HEAD, _TABLE = "llama.cpp", f"{HEAD}.weight", f"{TOKENS}.weight"
_TASKS = ("generate", "describe", "translate", "embed")


def of_file(path: Path, reference: Subject, request: Request, is_streamed: bool = False) -> Subject:
    # open_path would warn that the file's tokenizer is skipped, and here it is not.
    with open_file(locate(path), request.key) as checkpoint:
        return _of_checkpoint(reference, checkpoint, request, is_streamed)


def _of_checkpoint(reference: Subject, checkpoint: Checkpoint, request: Request, is_streamed: bool) -> Subject:
    module: Any = reference.model.module
    task = task_of(reference.model, BatchOptions())
    if not task.main_input or task.name not in _TASKS:
        why = f"zoo runs it for transformers' language and embedding models, and this is a {type(module).__name__}"
        return _in_torch(reference, checkpoint, request).with_findings(_not_run(BadInput(why), request))
    first = min(checkpoint.paths, key=lambda path: path.name)
    slowdowns = {
        name: tuple(checkpoint[name].numpy().ravel().tolist()) for name in rotary.TENSORS if name in checkpoint
    }
    table, head = module.get_input_embeddings(), module.get_output_embeddings()
    is_tied = head is not None and head.weight is table.weight and {_HEAD, _TABLE} <= checkpoint.keys()
    file = GgufFile(first, whole_metadata(first), slowdowns, copies={_HEAD: _TABLE} if is_tied else {})
    entries = {name: entry for name, entry in checkpoint.entries.items() if name not in (*file.copies, *slowdowns)}
    skipped = [name for name in checkpoint.skipped if not name.startswith("tokenizer.")]
    tensors, arithmetic, settings = (
        replace(checkpoint, entries=entries, skipped=skipped),
        arithmetic_of(checkpoint),
        None,
    )
    with suppress(BadInput):  # Most architectures have no row.
        settings = of_config(module.config.to_dict(), [])
    engine = Engine(first, arithmetic == "fp32", _has_exact_gelu(reference.model))
    runtime = LlamaRuntime(
        engine, file, Use(task.name == "embed", getattr(task, "steps", None), task.has_a_decoder), arithmetic
    )
    not_run = _started(engine, request)
    if isinstance(not_run, Gap):
        subject = streamed.of_checkpoint(reference, tensors) if is_streamed else _in_torch(reference, tensors, request)
    else:
        runtime.file = file = replace(file, engine=None if not_run else engine)
        subject = (
            streamed.of_checkpoint(reference, tensors)
            if is_streamed
            else _paired(reference, tensors, runtime, settings)
        )
        subject = replace(subject, runtime=runtime, is_port=True)
        length = own_keys(file.metadata.values).get("context_length")
        if settings and settings.window and length in range(1, settings.window + 1):
            runtime.longest_text = length
    own_name = next(name for name, held in module.named_parameters() if held is table.weight)
    again = [decoded(name, checkpoint[name], own_name) for name in file.copies]
    checks: tuple[Any, ...] = (
        partial(gguf_settings.check, module.config, file),
        partial(gguf_tokenizer.check, reference.model.record, file, task.name != "embed"),
        *subject.checks,
        partial(tied_copies, again, reference.standard.weights),
    )
    subject = replace(subject, checks=checks, task="generate" if task.name == "describe" else None)
    return subject.with_findings(*filter(None, [not_run]))


def _started(engine: Engine, request: Request) -> Gap | Fault | None:
    try:
        if why := why_no_llama_cpp():
            raise Unavailable(why)
        if request.needs_torch:
            return Gap.whole(
                LLAMA_CPP, f"{request.needs_torch} is about torch, so the model's own code runs the weights"
            )
        engine.start()
    except Unavailable as error:
        return _not_run(error, request)
    except Crashed as crash:
        return Fault("weights", LLAMA_CPP, str(crash))
    return None


def _not_run(why: BadInput | Unavailable, request: Request) -> Gap:
    if not any(re.sub(r"\W|_", "", name.lower()) == "llamacpp" for name in request.allowed):
        raise type(why)(
            f"only llama.cpp can show that a GGUF file is the model. {why}\n"
            f"--allow {LLAMA_CPP} judges its settings, tokenizer and weights without running it."
        )
    return Gap.whole(LLAMA_CPP, str(why))


def _paired(reference: Subject, tensors: Checkpoint, runtime: LlamaRuntime, settings: Settings | None) -> Subject:
    standard = reference.standard
    stored = (*stored_in(tensors, {}), *_among_the_keys(standard, runtime.file))
    size = settings.head_size if settings and settings.architecture.rotates_pairs else None
    config = reference.model.module.config.get_text_config()  # type: ignore[union-attr, operator]
    forms = Pairing({name: standard.weights[name] for name in standard.saved}, config, size).forms(stored)
    routers = {
        names.block_of(name) or 0: module_of(form.origin.name)
        for name, form in forms.items()
        if name.endswith(f".{ROUTER}.weight")
    }
    runtime.file = replace(runtime.file, routers=routers)
    stored = tuple(
        replace(one, counterpart=forms[one.name].origin.name) if one.name in forms else one for one in stored
    )
    subject = Subject(runtime, standard.weights, stored, forms=forms)
    return _with_few_bits(
        replace(subject, declares_compensation=declares_compensation(tensors), made_from=made_from(tensors))
    )


def _among_the_keys(reference: Reference, file: GgufFile) -> Iterator[Weight]:
    """A layer's single numbers may be stored as a setting with a value for each block."""
    lists = {key.rpartition(".")[2]: value for key, value in file.metadata.values.items() if isinstance(value, list)}
    for name in (name for name in reference.saved if reference.weights[name].numel() == 1):
        block, leaf = names.block_of(name), name.rpartition(".")[2]
        if block is not None and block < len(lists.get(leaf, ())) and isinstance(value := lists[leaf][block], float):
            yield decoded(f"blk.{block}.{leaf}", torch.full(reference.weights[name].shape, value))


def _in_torch(reference: Subject, checkpoint: Checkpoint, request: Request) -> Subject:
    return _with_few_bits(weights.of_checkpoint(reference, checkpoint, request))


def _with_few_bits(subject: Subject) -> Subject:
    return replace(subject, searches_scales=any(one.encoding.bits < FEW_BITS for one in subject.stored or ()))


def _has_exact_gelu(model: Model) -> bool:
    """As its architecture does. Where only this model's config asks for that, the file has lost a setting."""
    config: Any = model.module.config.get_text_config()  # type: ignore[union-attr, operator]
    kinds = (type(layer).__name__ + getattr(layer, "approximate", "") for layer in model.module.modules())
    if not {"GELUActivation", "GELUnone"}.intersection(kinds):
        return False
    usual = type(config)().to_dict()
    return all(usual.get(key, value) == value for key, value in config.to_dict().items() if value == "gelu")
