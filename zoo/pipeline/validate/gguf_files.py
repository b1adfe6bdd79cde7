"""A candidate that is a GGUF file brings its settings and tokenizer, and runs in llama.cpp where that is installed."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.formats.gguf_header import whole_metadata
from zoo.errors import BadInput, Unavailable
from zoo.flags import given
from zoo.models.build import Model
from zoo.models.gguf import rotary
from zoo.models.gguf.architectures import HEAD, TOKENS, Architecture, architecture_of
from zoo.models.gguf.engine import Crashed, Engine, arithmetic_of, why_no_llama_cpp
from zoo.models.gguf.opened import GgufFile
from zoo.models.gguf.settings import of_config, own_keys
from zoo.options import ABOUT_TRAINING, ValidateOptions
from zoo.validate.ledger import Finding
from zoo.validate.reports.report import Check
from zoo.validate.runtimes.llama_cpp.runtime import LlamaRuntime
from zoo.validate.subject import Meaning, Subject
from zoo.validate.weights.held import decoded

_ONLY_IN_TORCH = ("executor", "precision", "exact", "save_run", "expect", "freeze_norm", *ABOUT_TRAINING)
_LLAMA_CPP, _HEAD = "llama.cpp", f"{HEAD}.weight"


def of_gguf(
    model: Model, checkpoint: Checkpoint, asked: ValidateOptions, in_torch: Callable[[Checkpoint], Subject]
) -> Subject:
    """`in_torch` gives the model's own code on some weights."""
    module: Any = model.module
    try:
        row = architecture_of(module.config.to_dict() if hasattr(module, "main_input_name") else {})
    except BadInput:
        reason = f"zoo does not know how it runs a {type(module).__name__}, so the model's own code runs the weights"
        return _unchecked(in_torch(checkpoint), reason)
    first = min(checkpoint.paths, key=lambda path: path.name)
    slowdowns = tuple(checkpoint[rotary.FACTORS].numpy().ravel().tolist()) if rotary.FACTORS in checkpoint else ()
    file = GgufFile(first, whole_metadata(first), slowdowns)
    is_tied = module.get_output_embeddings().weight is module.get_input_embeddings().weight
    copies = [_HEAD] * (is_tied and _HEAD in checkpoint and f"{TOKENS}.weight" in checkpoint)
    subject = _with_its_weights(checkpoint, row, copies, in_torch, file)
    if why := _why_in_torch(asked) or why_no_llama_cpp():
        return _unchecked(subject, why)
    arithmetic = arithmetic_of(checkpoint)
    engine = Engine(Path(first), exact=arithmetic == "fp32")
    try:
        engine.start()
    except Unavailable as error:
        return _unchecked(subject, str(error))
    except Crashed as crash:
        return replace(subject, found=(*subject.found, Finding(row=Check.failure("weights", _LLAMA_CPP, str(crash)))))
    file = replace(file, engine=engine)
    runtime = LlamaRuntime(engine, file, row, arithmetic, copies)
    with suppress(BadInput):  # The check of the settings says why.
        length = own_keys(file.metadata.values).get("context_length")
        if (window := of_config(module.config.to_dict(), []).window) and length in range(1, window + 1):
            runtime.longest_text = length
    if engine.exact:
        runtime.note("llama.cpp ran with a float32 cache and without flash attention. Its defaults round to 16 bits")
    return replace(subject, runtime=runtime, gguf=file, is_port=True)


def _with_its_weights(
    checkpoint: Checkpoint,
    row: Architecture,
    copies: list[str],
    in_torch: Callable[[Checkpoint], Subject],
    file: GgufFile,
) -> Subject:
    """Every tensor has its name and its place, so what a rounded file means is known exactly."""
    entries = {name: entry for name, entry in checkpoint.entries.items() if name not in (*copies, rotary.FACTORS)}
    subject = in_torch(
        replace(
            checkpoint,
            entries=entries,
            skipped=[name for name in checkpoint.skipped if not name.startswith("tokenizer.")],
        )
    )
    meaning = Meaning(subject.start if any(weight.is_lossy for weight in subject.held or ()) else {})
    table = f"{row.prefix}{row.outer[TOKENS]}.weight"
    return replace(
        subject, meaning=meaning, gguf=file, copies=tuple(decoded(name, checkpoint[name], table) for name in copies)
    )


def _unchecked(subject: Subject, why: str) -> Subject:
    return replace(subject, found=(*subject.found, Finding.unchecked(_LLAMA_CPP, [""], why)))


def _why_in_torch(asked: ValidateOptions) -> str | None:
    flags = given(asked, *_ONLY_IN_TORCH) + ["--checks training"] * ("inference" not in asked.checks)
    flags += [f"--device {asked.device}"] * (asked.device not in ("auto", "cpu"))
    return f"{flags[0]} is about torch, so the model's own code runs the file's weights" if flags else None
