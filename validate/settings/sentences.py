"""The steps of a sentence-transformers candidate against the model's: their order, settings and weights."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

import torch
from packaging.version import Version

from zoo.checkpoints.huggingface.configs import read_json
from zoo.errors import BadInput, blaming
from zoo.models.sentence_steps import listed_steps, poolings_of, weights_of
from zoo.models.texts import Texts
from zoo.validate.core.findings import Fault, Finding, Measurement
from zoo.validate.core.metrics import Errors, fault
from zoo.validate.settings.config import by_key, differing

_OF_THE_MODEL = "config_sentence_transformers.json"
# What the library takes where a file is silent. Newer releases spell these out.
_DEFAULTS = {
    "model_type": "SentenceTransformer",
    "similarity_fn_name": "cosine",
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "do_lower_case": False,
    "include_prompt": True,
    "bias": True,
    "use_residual": False,
    "activation_function": "Tanh",
    "module_input_name": "sentence_embedding",
}
_ELSEWHERE = ("__version__", "max_seq_length", "pooling_mode_")


def check(ours: Texts, theirs: Texts) -> Iterator[Finding]:
    if not (wanted := listed_steps(ours.record)) and "modules.json" not in theirs.files:
        return
    try:
        with blaming(f"{_OF_THE_MODEL}: __version__ stops sentence-transformers"):
            Version((theirs.settings(_OF_THE_MODEL) or {}).get("__version__", {}).get("sentence_transformers", "0"))
        found = listed_steps(theirs.record)
        kinds = [[kind for kind, _ in steps] or ["Transformer", "Pooling"] for steps in (wanted, found)]
        errors: Errors = {"modules.json": differing(*kinds) or differing(*map(_keys_lacking, (ours, theirs)))}
        if not errors["modules.json"]:
            errors |= by_key(_settings(ours, _OF_THE_MODEL), _settings(theirs, _OF_THE_MODEL), f"{_OF_THE_MODEL}: ")
            for at, kind in enumerate(kinds[0]):
                errors |= _step(kind, ours, wanted[at][1] if wanted else None, theirs, found[at][1] if found else None)
    except BadInput as error:
        yield Fault("weights", "sentence steps", str(error))
    else:
        yield Measurement("weights", "sentence steps", errors)


def longest_text(side: Texts) -> int | None:
    """In tokens, where the steps state it."""
    return (side.settings(_of_the_encoder(side)) or {}).get("max_seq_length")


def _step(kind: str, ours: Texts, here: PurePosixPath | None, theirs: Texts, there: PurePosixPath | None) -> Errors:
    names = [
        _of_the_encoder(side) if kind == "Transformer" else f"{folder}/config.json"
        for side, folder in ((ours, here), (theirs, there))
    ]
    errors = by_key(_settings(ours, names[0], kind), _settings(theirs, names[1], kind), f"{names[1]}: ")
    if here is None or there is None:  # The library's own choice of steps knows no sizes.
        return {name: error for name, error in errors.items() if not name.endswith("dimension")}
    if kind == "Transformer":
        return errors | {"modules.json: the encoder's path": differing(str(here), str(there))}
    if any(name.startswith(f"{here}/") and not name.endswith(".json") for name in ours.files):
        wanted, found = weights_of(ours.record, here), weights_of(theirs.record, there)
        for name in wanted | found:
            is_kept = name in wanted and name in found and torch.equal(wanted[name].to(found[name]), found[name])
            why = "it is not the model's, nor a rounding of it"
            errors[f"{there}: {name}"] = fault(None if is_kept and found[name].is_floating_point() else why)
    return errors


def _keys_lacking(side: Texts) -> list[str]:
    entries = read_json(side.files["modules.json"]) if "modules.json" in side.files else []
    return [
        f"no {key} in step {at}" for at, entry in enumerate(entries) for key in ("name", "path") if key not in entry
    ]


def _of_the_encoder(side: Texts) -> str:
    return next((name for name in side.files if name.startswith("sentence_")), "sentence_bert_config.json")


def _settings(side: Texts, file: str, kind: str = "") -> dict[str, Any]:
    settings = {name.removeprefix("word_"): value for name, value in (side.settings(file) or {}).items()}
    if kind == "Pooling":
        settings["pooling_mode"] = list(poolings_of(settings))
    if str(named := settings.get("activation_function")).startswith("torch.nn."):
        settings["activation_function"] = str(named).rpartition(".")[2]
    if isinstance(prompts := settings.get("prompts"), dict):
        settings["prompts"] = {name: text for name, text in prompts.items() if text}
    of_the_encoder = None if "modality_config" in settings else "token_embeddings"  # The two go together.
    output = of_the_encoder if kind == "Transformer" else "sentence_embedding"
    given = {name: value for name, value in settings.items() if value is not None and not name.startswith(_ELSEWHERE)}
    return _DEFAULTS | {"module_output_name": output} | given
