"""A GGUF file brings its settings and tokenizer, and runs in llama.cpp where that is installed."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.formats.gguf_header import whole_metadata
from zoo.checkpoints.reading import locate, open_file
from zoo.errors import BadInput, Unavailable
from zoo.models.gguf import rotary
from zoo.models.gguf.architectures import HEAD, TOKENS, architecture_of
from zoo.models.gguf.engine import Crashed, Engine, arithmetic_of, why_no_llama_cpp
from zoo.models.gguf.settings import of_config, own_keys
from zoo.validate.backends import streamed, weights
from zoo.validate.backends.gguf import gguf_settings, gguf_tokenizer
from zoo.validate.backends.gguf.runtime import GgufFile, LlamaRuntime
from zoo.validate.core.findings import Fault, Gap
from zoo.validate.core.stored import decoded
from zoo.validate.core.subject import Meaning, Request, Subject
from zoo.validate.policy.allowances import FEW_BITS
from zoo.validate.weights.comparison import tied_copies

_LLAMA_CPP, _HEAD = "llama.cpp", f"{HEAD}.weight"


def of_file(path: Path, reference: Subject, request: Request, is_streamed: bool = False) -> Subject:
    # open_path would warn that the file's tokenizer is skipped, and here it is not.
    with open_file(locate(path), request.key) as checkpoint:
        return _of_checkpoint(reference, checkpoint, request, is_streamed)


def _of_checkpoint(reference: Subject, checkpoint: Checkpoint, request: Request, is_streamed: bool) -> Subject:
    module: Any = reference.model.module
    try:
        row = architecture_of(module.config.to_dict() if hasattr(module, "main_input_name") else {})
    except BadInput:
        why = f"zoo does not know how it runs a {type(module).__name__}, so the model's own code runs the weights"
        return _in_torch(reference, checkpoint, request).with_findings(Gap.whole(_LLAMA_CPP, why))
    first = min(checkpoint.paths, key=lambda path: path.name)
    slowdowns = tuple(checkpoint[rotary.FACTORS].numpy().ravel().tolist()) if rotary.FACTORS in checkpoint else ()
    file = GgufFile(first, whole_metadata(first), slowdowns)
    is_tied = module.get_output_embeddings().weight is module.get_input_embeddings().weight
    copies = [_HEAD] * (is_tied and _HEAD in checkpoint and f"{TOKENS}.weight" in checkpoint)
    entries = {name: entry for name, entry in checkpoint.entries.items() if name not in (*copies, rotary.FACTORS)}
    skipped = [name for name in checkpoint.skipped if not name.startswith("tokenizer.")]
    tensors, arithmetic = replace(checkpoint, entries=entries, skipped=skipped), arithmetic_of(checkpoint)
    subject = streamed.of_checkpoint(reference, tensors) if is_streamed else _in_torch(reference, tensors, request)
    again = [decoded(name, checkpoint[name], f"{row.prefix}{row.outer[TOKENS]}.weight") for name in copies]
    subject = subject.checked_by(partial(tied_copies, again, reference.standard.weights))
    # Every tensor has its name and its place, so what a rounded file means is known exactly.
    is_rounded = any(weight.is_lossy for weight in subject.stored or ())
    subject = replace(subject, meaning=Meaning(subject.weights if is_rounded else {}))
    engine = Engine(first, exact=arithmetic == "fp32")
    try:
        flag = request.needs_torch and f"{request.needs_torch} is about torch, so the model's own code runs the weights"
        if why_not := flag or why_no_llama_cpp():
            raise Unavailable(why_not)
        engine.start()
    except Unavailable as error:
        subject = subject.with_findings(Gap.whole(_LLAMA_CPP, str(error)))
    except Crashed as crash:
        subject = subject.with_findings(Fault("weights", _LLAMA_CPP, str(crash)))
    else:
        file = replace(file, engine=engine)
        subject = replace(subject, runtime=LlamaRuntime(engine, file, row, arithmetic, copies), is_port=True)
        with suppress(BadInput):  # The check of the settings says why.
            length = own_keys(file.metadata.values).get("context_length")
            if (window := of_config(module.config.to_dict(), []).window) and length in range(1, window + 1):
                subject.runtime.longest_text = length
    own = partial(gguf_settings.check, module.config, file), partial(gguf_tokenizer.check, reference.model.record, file)
    return replace(subject, checks=(*own, *subject.checks))


def _in_torch(reference: Subject, checkpoint: Checkpoint, request: Request) -> Subject:
    """Searching for each block's scale is a part of the formats with few bits."""
    subject = weights.of_checkpoint(reference, checkpoint, request)
    return replace(subject, declares_compensation=any(one.encoding.bits < FEW_BITS for one in subject.stored or ()))
