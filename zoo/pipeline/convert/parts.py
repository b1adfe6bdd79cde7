"""A transformers model as its folder holds it: weights under their saved names, a config, and the other files."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.huggingface import model_config, model_files
from zoo.checkpoints.huggingface.configs import Config
from zoo.checkpoints.reading import open_folder
from zoo.errors import BadInput, ZooError, warn
from zoo.models.companions import Companions, companions_in, companions_of
from zoo.models.records import HubFile, ModelRecord
from zoo.options import ConvertOptions
from zoo.pipeline.convert.origin import Origin

_HEAD = "lm_head.weight"


@dataclass
class Parts:
    weights: Checkpoint  # A tie is there once.
    config: Config
    companions: Companions
    module: Any = None  # that the weights came through, if any


def parts_of(origin: Origin, weights: Checkpoint, asked: ConvertOptions, scratch: Path, opened: ExitStack) -> Parts:
    """`weights` are the origin's, as they are to be written. `scratch` is an empty folder for the time of `opened`."""
    if origin.record is not None and origin.record.library == "hf":
        companions = with_the_adapters_tokenizer(companions_of(origin.record), origin)
        if model_files.CONFIG not in companions.files:
            raise BadInput(f"{origin.record.name} has no {model_files.CONFIG}")
        config = model_config.read_config(companions.files[model_files.CONFIG])
        if origin.as_saved:
            return Parts(_tied_once(weights, config, origin.record), config, companions)
    else:
        companions = None
    from zoo.converters.folder import stock

    assert origin.model is not None
    module = origin.model().module if origin.module is None else origin.module
    stock.check_class(module)
    stock.save(module, weights, scratch)
    if companions is None:
        saved = companions_in(scratch).files
        config = model_config.read_config(saved[model_files.CONFIG])
        companions = _of_its_source(module, config, origin.notes)
        companions.files.update(saved)
    else:
        config = stock.changed_config(config, module, dict(asked.model_args))
    renamed = opened.enter_context(open_folder(scratch, with_rest=False))
    return Parts(renamed, config, companions, module)


def _tied_once(weights: Checkpoint, config: Config, record: ModelRecord) -> Checkpoint:
    """A copy that the model's class does not tie must stay, or the loader would make its values up."""
    copies = model_config.copies_in(weights, config)
    if not copies or config.get("tie_word_embeddings") is False:
        return weights
    spare = [_HEAD]
    if not (config.get("tie_word_embeddings") and len(copies) == 1 and len(copies[0]) == 2 and _HEAD in copies[0]):
        try:
            from zoo.converters.folder import stock

            spare = stock.spare_names(record, copies, weights)
        except ZooError as error:
            warn(f"{listing(copies[0])} are each stored, as only the model's class can say if they are tied: {error}")
            return weights
    return replace(weights, entries={name: entry for name, entry in weights.entries.items() if name not in spare})


def with_the_adapters_tokenizer(companions: Companions, origin: Origin) -> Companions:
    """A trainer saves the tokenizer beside the adapter, with the tokens and the chat template that it trained on."""
    found = companions_in(origin.adapter).files if origin.adapter else {}
    if not (own := {name: path for name, path in found.items() if model_files.is_tokenizer(name)}):
        return companions
    origin.notes.append(f"taken from the adapter's folder: {listing(list(own))}")
    is_whole = any(name in own for name in ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"))
    kept = {name: path for name, path in companions.files.items() if not (is_whole and model_files.is_tokenizer(name))}
    return replace(companions, files=kept | own)


def _of_its_source(module: Any, config: Config, notes: list[str]) -> Companions:
    """A module holds no tokenizer, and remembers where it was loaded from."""
    name, why = str(module.name_or_path), "it was not loaded from a repo or a folder"
    if name:
        weights = HubFile(name, getattr(module.config, "_commit_hash", None))
        try:
            found = companions_of(ModelRecord(name, "hf", name, weights))
            published = model_config.read_config(found.files.get(model_files.CONFIG, Path(name, model_files.CONFIG)))
        except (ZooError, OSError) as error:
            why = f"its source can't be read ({error})"
        else:
            if published.get("vocab_size") in (None, config.get("vocab_size")):
                notes.append(f"the tokenizer and processor are those of {name}, which the module was loaded from")
                others = [other for other in found.others if not model_files.is_stock_weights(other)]
                return replace(found, others=others)
            why = f"its vocabulary is no longer that of {name}"
    warn(f"the module comes with no tokenizer or processor, as {why}")
    return Companions({}, [])
