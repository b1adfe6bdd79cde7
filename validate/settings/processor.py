"""What turns the candidate's images, sound and video into tensors, against the model's."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from zoo.errors import BadInput
from zoo.models.texts import Texts
from zoo.validate.core.findings import Fault, Finding, Measurement
from zoo.validate.core.metrics import Errors
from zoo.validate.settings.config import by_key
from zoo.validate.settings.reads import read_by
from zoo.validate.settings.tokenizer import template_errors

_LOADERS = ("AutoImageProcessor", "AutoFeatureExtractor", "AutoVideoProcessor", "AutoProcessor")
_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
_NAMES = ("_class", "_type", "auto_map", "chat_template", "transformers_version")  # The loaded class stands for these.
_SWITCHES = {"image_mean": "do_normalize", "image_std": "do_normalize", "rescale_factor": "do_rescale"}
_SWITCHES |= {"crop_size": "do_center_crop"}


def check(ours: Texts, theirs: Texts) -> Iterator[Finding]:
    from zoo.models.transformers_models import companion

    files = [name for name in _FILES if name in ours.files]
    errors: Errors = {}
    for loader in _LOADERS * bool(files):
        wanted = None
        with suppress(BadInput):
            wanted = companion(ours.record, loader)
        if not hasattr(wanted, "to_dict"):
            continue
        try:
            found = companion(theirs.record, loader)
        except BadInput as error:
            lacking = [name for name in files if name not in theirs.files]
            why = f"the candidate lacks {lacking[0]}" if lacking else f"{' or '.join(files)}: {error}"
            yield Fault("weights", "processor", why)
            return
        file = " or ".join([name for name in _FILES if name in theirs.files] or files)
        sides = _settings(wanted), _settings(found)
        in_use = [name for name in sides[0] | sides[1] if any(side.get(name, False) is not False for side in sides)]
        in_use.sort(key=lambda name: name not in ("class", *_SWITCHES.values()))  # Causes come first.
        one, other = ({name: side.get(name) for name in in_use} for side in sides)
        own = by_key(one, other, f"{file}: ")
        errors = own | {name: error for name, error in errors.items() if error or name not in own}
        if "chat_template.json" in ours.files:  # The tokenizer does not read this one.
            errors |= template_errors(ours.templates_of(wanted), theirs.templates_of(found))
    yield from [Measurement("weights", "processor", errors)] * bool(errors)


def _settings(processor: Any) -> dict[str, Any]:
    """As they are after loading, with the class's defaults. The parts of a joint processor have their own loaders."""
    classes = type(processor).__mro__
    settings: dict[str, Any] = {"class": type(processor).__name__}
    for name in sorted({*vars(processor), *(name for kind in classes for name in vars(kind))} & read_by(classes)):
        if name.startswith("_") or name.endswith(_NAMES) or isinstance(getattr(classes[0], name, None), property):
            continue
        value: Any = getattr(processor, name, None)
        value = dict(value) if type(value).__name__ == "SizeDict" else value
        is_off = name in _SWITCHES and getattr(processor, _SWITCHES[name], True) is False
        if isinstance(value, int | float | str | list | tuple | dict) and not is_off:
            settings[name] = value
    return settings
