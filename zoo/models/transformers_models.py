"""Models of the transformers library. Only classes that ship with it are built: a repo's own code never runs."""

import copy
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import torch
from torch import nn

from zoo.checkpoints.arrays import dequantized
from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.encodings.table import gathered
from zoo.checkpoints.reading import open_path
from zoo.download import hub
from zoo.errors import BadInput, Unavailable, blaming, install_hint, warn
from zoo.flags import one_of
from zoo.models import stored
from zoo.models.fitting import Fit, fit
from zoo.models.matching import COUNTER, Mismatch, pair_names
from zoo.models.paging import in_float32
from zoo.models.records import HubFile, ModelRecord
from zoo.models.sentence_steps import lists_steps, step_folders
from zoo.models.torch_state import from_state_dict, to_state_dict

try:
    import transformers
except ImportError:
    raise Unavailable(f"hub models need transformers: {install_hint('text')}") from None

_IMPLEMENTATIONS = {
    "attn_implementation": ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3"),
    "experts_implementation": ("eager", "batched_mm", "grouped_mm"),
}
Loaded = tuple[nn.Module, list[str], list[str]]  # a module, the tensors that it lacks, and those that it has no use for


def construct(record: ModelRecord, arguments: Mapping[str, Any]) -> nn.Module:
    model_class, config = _class_and_config(record, arguments)
    with quiet(), without_hub_kernels():
        module: nn.Module = model_class._from_config(config, dtype=torch.float32)
    return module


def load(record: ModelRecord, path: Path, arguments: Mapping[str, Any], as_stored: bool = False) -> nn.Module:
    model_class, config = _class_and_config(record, arguments)
    with open_path(path) as checkpoint:
        module, missing, unused = (_as_stored if as_stored else from_weights)(model_class, config, checkpoint)
    if missing := without_unpublished(module, missing):
        raise Mismatch(f"the weights of {record.name} lack, or have another shape for: {listing(missing)}")
    steps = tuple(f"{folder}." for folder in step_folders(record)) if unused else ()
    if unused := [name for name in unused if not (name.endswith(COUNTER) or name.startswith(steps))]:
        warn(f"{model_class.__name__} has no use for these of the repo's tensors: {listing(unused)}")
    return module


def outline(record: ModelRecord, arguments: Mapping[str, Any]) -> nn.Module:
    """The module with parameters that have shapes and no values."""
    model_class, config = _class_and_config(record, arguments)
    with torch.device("meta"):
        return _without_weights(model_class, config)


def config_of(record: ModelRecord, known: Any = None) -> Any:
    """As transformers reads it, with the defaults of all that the file leaves out. `known` is a caller's own class."""
    settings = _settings(record)
    with quiet(), blaming(f"can't read the config of {record.name}"):
        if not (known and known.model_type == settings.get("model_type", "")):
            if settings.get("model_type") not in transformers.CONFIG_MAPPING:
                raise BadInput(f"transformers does not know its model_type {settings.get('model_type')!r}")
            known = transformers.CONFIG_MAPPING[settings["model_type"]]
        config = known.from_dict(without_kernels(settings))
    config.use_cache = False
    return config


def fit_saved_names(checkpoint: Checkpoint, module: Any, by_name: Mismatch) -> Fit:
    """transformers saves some models under other names than their modules have, and knows the way back."""
    checkpoint = gathered(checkpoint)
    stale = getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()  # such as GPT-2's causal masks
    paired = set(pair_names(checkpoint, module.state_dict()).values())
    if dropped := [name for name in checkpoint if name not in paired and any(re.search(one, name) for one in stale)]:
        entries = {name: entry for name, entry in checkpoint.entries.items() if name not in dropped}
        with suppress(Mismatch):
            return fit(replace(checkpoint, entries=entries, skipped=[*checkpoint.skipped, *dropped]), module)
    try:
        loaded, missing, unused = from_weights(type(module), module.config, checkpoint)
    except BadInput:
        raise by_name from None
    if (missing := without_unpublished(loaded, missing)) or unused:
        heads = {tensor.shape[0] for name, tensor in checkpoint.items() if name in missing and tensor.shape}
        if not unused and len(heads) == 1:
            by_name.class_count = heads.pop()
        raise by_name
    own = from_state_dict(loaded.state_dict())
    return Fit(loaded, replace(checkpoint, entries=own.entries, module_metadata=own.module_metadata))


def tokenizer(record: ModelRecord) -> Any:
    """One that can pad. None where the repo has none."""
    try:
        found = stock_tokenizer(record)
    except BadInput as error:
        if any(Path(record.architecture).glob("tokenizer*.json")):
            warn(str(error))
        return None
    if found.pad_token is None:
        found.pad_token = found.eos_token or found.convert_ids_to_tokens(0)
    return found


def stock_tokenizer(record: ModelRecord) -> Any:
    found = companion(record, "AutoTokenizer", config=config_of(record))
    if len(found) <= len(found.all_special_tokens):  # With no files, transformers makes up an empty one.
        raise BadInput(f"{record.name} has no vocabulary")
    return found


def image_processor(record: ModelRecord) -> Any:
    with suppress(BadInput):
        return companion(record, "AutoImageProcessor")


def processor(record: ModelRecord) -> Any:
    with suppress(BadInput):
        return companion(record, "AutoProcessor")


def feature_extractor(record: ModelRecord) -> Any:
    with suppress(BadInput):
        return companion(record, "AutoFeatureExtractor")


def companion(record: ModelRecord, loader: str, **options: Any) -> Any:
    options |= {"revision": record.weights.revision} if isinstance(record.weights, HubFile) else {}
    with quiet(), blaming(f"can't load the preprocessing of {record.name}"):
        return getattr(transformers, loader).from_pretrained(record.architecture, trust_remote_code=False, **options)


def _settings(record: ModelRecord) -> dict[str, Any]:
    path = Path(record.architecture, "config.json")
    if isinstance(record.weights, HubFile) and not path.parent.is_dir():
        path = hub.fetch(replace(record.weights, filename="config.json", sha256=None))
    with blaming(f"can't read the config of {record.name}"):
        return dict(transformers.PreTrainedConfig._decode_special_floats(json.loads(path.read_bytes())))


def _class_and_config(record: ModelRecord, arguments: Mapping[str, Any]) -> tuple[Any, Any]:
    settings = _settings(record)
    with blaming(f"can't read the config of {record.name}"):
        class_name = (settings.get("architectures") or [""])[0]
    if "architecture" in settings and "pretrained_cfg" in settings:
        raise BadInput(f"{record.name} is a timm model: use timm:{record.architecture.rpartition('/')[2]}")
    if "_class_name" in settings and "model_type" not in settings:
        raise BadInput(f"{record.name} is a diffusers model: download it, and give the folder of one component.")
    if "quantization_config" in settings:
        raise BadInput(f"{record.name} is already quantized by another library. Use its float original.")
    with quiet(), blaming(f"can't build {record.name}"):
        model_class = getattr(transformers, class_name, None) if class_name else None
        if not class_name and settings.get("model_type") in transformers.CONFIG_MAPPING:
            model_class = transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[settings["model_type"]]]
        if not (isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)):
            raise BadInput(
                f"{record.name} needs the class {class_name or settings.get('model_type')!r}, which is not part of "
                "transformers. zoo never runs remote code from a repo: build the model in a factory of your own."
            )
        if _is_wanted_without_head(record, model_class, settings):
            model_class = transformers.MODEL_MAPPING[cast(Any, model_class).config_class]
        config = cast(Any, model_class).config_class.from_dict(without_kernels(settings))
        for name, value in {"use_cache": False, **arguments}.items():
            name = "num_labels" if name == "num_classes" else name
            if name in _IMPLEMENTATIONS:
                setattr(config, f"_{name}", _built_in(name, value))
            elif hasattr(config, name) and "_implementation" not in name:
                setattr(config, name, value)
            elif name in arguments:
                raise BadInput(f"the config of {record.name} has no setting {name!r}")
    return model_class, config


def _built_in(name: str, value: Any) -> str:
    """Any other name may be a hub repo of code. So is what stands in for a FlashAttention that is not installed."""
    kind = one_of(f"--model-arg {name}", str(value), _IMPLEMENTATIONS[name])
    if kind.startswith("flash") and not getattr(transformers.utils, f"is_flash_attn_{kind[-1]}_available")():
        raise Unavailable(f"{name}={kind} needs a GPU, and that version of the package flash-attn.")
    return kind


def _is_wanted_without_head(record: ModelRecord, model_class: type, settings: dict[str, Any]) -> bool:
    """A model for sentence embeddings often still names the head that it was pretrained with."""
    has_head = "For" in model_class.__name__ or "LMHead" in model_class.__name__
    takes_text = getattr(model_class, "main_input_name", None) == "input_ids" and not settings.get("is_encoder_decoder")
    return has_head and (record.without_head or (takes_text and lists_steps(record)))


def without_kernels(settings: Any) -> Any:
    """An attention or experts implementation may name a hub repo of code, which transformers would fetch and run."""
    if not isinstance(settings, dict):
        return settings
    return {key: without_kernels(value) for key, value in settings.items() if "_implementation" not in str(key)}


def _as_stored(model_class: Any, config: Any, checkpoint: Checkpoint) -> Loaded:
    """Large weights keep their type, and all else is as in the float32 model."""
    state = to_state_dict(checkpoint, stored.mapped)
    floats = {name: held for name, held in state.items() if isinstance(held, torch.Tensor) and held.is_floating_point()}
    kind = max(floats.values(), key=torch.numel).dtype if floats else None
    if kind not in (torch.bfloat16, torch.float16):
        return _from_state(model_class, config, state)
    module, missing, unused = _from_state(model_class, copy.deepcopy(config), state, kind)
    own = module.state_dict(keep_vars=True)
    others = pair_names([name for name, held in floats.items() if held.dtype != kind], own)
    if len(others) < sum(held.dtype != kind and name not in unused for name, held in floats.items()):
        return _from_state(model_class, config, state)  # They would stay rounded.
    for name, saved in others.items():
        own[name].data = floats[saved]
    for held in own.values():
        if held.is_floating_point() and not (isinstance(held, nn.Parameter) and stored.is_large(held)):
            held.data = held.data.float()
    _remake_constants(module, config)
    stored.mark_as_float32(module, kind)
    return module, missing, unused


def _remake_constants(module: Any, config: Any) -> None:
    """What the model's code computes as it is built has been rounded to the weights' type."""
    layers = dict(module.named_modules())
    rounded = [
        (name, key)
        for name, layer in layers.items()
        for key, held in (vars(layer) | layer._buffers).items()
        if isinstance(held, torch.Tensor) and held.is_floating_point() and held.element_size() < 4
    ]
    if rounded:
        twin = _without_weights(type(module), config)
        for name, key in rounded:
            setattr(layers[name], key, getattr(twin.get_submodule(name), key))


def _without_weights(model_class: Any, config: Any) -> nn.Module:
    with quiet(), without_hub_kernels(), stored.without_parameters(), blaming(f"can't build {model_class.__name__}"):
        module: nn.Module = model_class._from_config(copy.deepcopy(config), dtype=torch.float32)
    return module


def from_weights(model_class: Any, config: Any, checkpoint: Checkpoint) -> Loaded:
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)  # It gets real values.
    values = gathered(checkpoint).mapped(lambda name, tensor: dequantized(tensor))
    state = to_state_dict(values)
    # transformers' own float32 copies could not be paged.
    state.update({name: in_float32(held) for name, held in state.items() if isinstance(held, torch.Tensor)})
    return _from_state(model_class, config, state)


def from_folder(model_class: Any, config: Any, folder: Path) -> Loaded:
    """As a user loads it: transformers chooses the files, and the type that the folder declares."""
    return _from_pretrained(model_class, folder, config=config, dtype="auto", trust_remote_code=False)


def _from_state(model_class: Any, config: Any, state: Mapping[str, Any], dtype: Any = torch.float32) -> Loaded:
    return _from_pretrained(model_class, None, config=config, state_dict=state, dtype=dtype)


def _from_pretrained(model_class: Any, folder: Path | None, **options: Any) -> Loaded:
    what = f"can't load the weights into {model_class.__name__}"
    with quiet(), without_hub_kernels(), torch.random.fork_rng(devices=[]), blaming(what):
        module, found = model_class.from_pretrained(
            folder, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    missing = [*found["missing_keys"], *(entry[0] for entry in found["mismatched_keys"])]
    return module, sorted(missing), sorted(found["unexpected_keys"])


def without_unpublished(module: Any, missing: list[str]) -> list[str]:
    """Takes out the parts that a model can do without, and returns what it still lacks.

    A made-up value would be written to files as if it were a weight.
    """
    for name in missing:
        owner, _, attribute = name.rpartition(".")
        encoder, is_a_pooler, _ = f".{name}".partition(".pooler.")
        if attribute == "masked_spec_embed":
            delattr(module.get_submodule(owner), attribute)
            module.config.apply_spec_augment = False
            warn(f"the weights lack {name}, which only training with masks uses, so the model is built without masking")
        elif is_a_pooler and encoder == ".encoder" and module.config.is_encoder_decoder and module.encoder.pooler:
            module.encoder.pooler = None  # The decoder reads every token.
    kept = module.state_dict()
    return [name for name in missing if name in kept]


def without_hub_kernels() -> AbstractContextManager[Any]:
    """By default, a model that is loaded fetches kernels from the hub once it is on a GPU, and runs them."""
    return patch.dict(os.environ, USE_HUB_KERNELS="NO")


@contextmanager
def quiet() -> Iterator[None]:
    logging = transformers.utils.logging
    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()
