"""The settings with which the candidate generates, against the model's."""

from collections.abc import Iterator
from typing import Any

from zoo.errors import BadInput, blaming
from zoo.models.build import Model
from zoo.models.texts import Texts
from zoo.validate.core.findings import Fault, Finding, Measurement
from zoo.validate.settings.config import by_key
from zoo.validate.settings.reads import read_in_generating

_FILE = "generation_config.json"
_NOT_FOR_THE_TEXT = ("_", "transformers_version", "use_cache", "output_", "disable_compile", "compile_config")
_SETS = ("eos_token_id", "suppress_tokens", "begin_suppress_tokens")
_OF_PIPELINES = ("task_specific_params", "prefix")


def check(model: Model, theirs: Texts, config: Any) -> Iterator[Finding]:
    module: Any = model.module
    if not module.can_generate():
        return
    ours = _loaded(Texts(model.record)) if model.record.library == "hf" else module.generation_config
    file = f"{_FILE if _FILE in theirs.files else f'config.json, as there is no {_FILE}'}: "
    try:
        errors = by_key(_settings(ours, module), _settings(_loaded(theirs), module), file)
    except BadInput as error:
        yield Fault("weights", "generation config", str(error))
        return
    wanted, found = ({name: getattr(one, name, None) for name in _OF_PIPELINES} for one in (module.config, config))
    yield Measurement("weights", "generation config", errors | by_key(wanted, found, "config.json: "))


def _loaded(side: Texts) -> Any:
    from zoo.models.transformers_models import quiet, transformers

    if (settings := side.settings(_FILE)) is None:
        settings = (side.settings("config.json") or {}) | {"_from_model_config": True}
    with quiet(), blaming(f"transformers can't load the {_FILE} of {side.record.name}"):
        return transformers.GenerationConfig.from_dict(settings)


def _settings(generation: Any, module: Any) -> dict[str, Any]:
    """As `generate` fills them in. Without a max_length it counts only the new tokens, so that has no default."""
    defaults = generation._get_default_generation_params() | {"max_length": None}
    known = vars(type(generation)()).keys() | read_in_generating(module)
    given = {name: value for name, value in generation.to_dict().items() if name in known and value is not None}
    settings = defaults | given
    with blaming(f"can't read the token ids in {_FILE}"):
        ids = {name: value if isinstance(value := settings.get(name, []), list) else [value] for name in _SETS}
        settings.setdefault("pad_token_id", next(iter(ids["eos_token_id"]), None))
        settings |= {name: sorted(set(values) - {None}) or None for name, values in ids.items()}
    kept = {name: value for name, value in settings.items() if not name.startswith(_NOT_FOR_THE_TEXT)}
    return {name: value for name, value in kept.items() if value is not None}
