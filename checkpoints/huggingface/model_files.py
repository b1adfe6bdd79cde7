"""The names of the files that make up a model folder, as transformers and sentence-transformers read them."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from zoo.checkpoints.huggingface import configs
from zoo.checkpoints.io.paths import inside
from zoo.errors import blaming

CONFIG, GENERATION_CONFIG, MODULES = "config.json", "generation_config.json", "modules.json"
WEIGHTS = "model.safetensors"
TEMPLATES, GRAPHS = "additional_chat_templates", "onnx"  # folders
_SETTINGS = (
    *(CONFIG, GENERATION_CONFIG, MODULES, *configs.QUANTIZER_FILES, "config_sentence_transformers.json"),
    *(f"{kind}_config.json" for kind in ("preprocessor", "processor", "video_preprocessor", "audio_tokenizer")),
)
_SENTENCE_SETTINGS = re.compile(r"sentence_[a-z-]+_config\.json")
_TOKENIZER = re.compile(
    r"tokenizer(_config)?\.json|(special_tokens_map|added_tokens|normalizer|tekken|emoji|byte_maps)\.json"
    r"|chat_template\.(jinja|json)|(entity_|target_)?vocab(-src|-tgt)?\.(json|txt)|word_(shape|pronunciation)\.json"
    r"|(merges|dict)\.txt|bpe\.codes|(source|target)\.spm|prophetnet\.tokenizer|\w+\.tiktoken"
    r"|(spiece|sentencepiece(\.bpe)?|spm(_char)?|tokenizer|tiktoken)\.model(\.v\d\w*)?"
    rf"|{TEMPLATES}/[^/]+\.jinja"
)
_VARIANT = r"(\.(fp16|fp32|bf16))?"
_STOCK_WEIGHTS = re.compile(
    rf"(model|pytorch_model){_VARIANT}(-\d+-of-\d+(-[0-9a-f]{{8}})?)?\.(safetensors|bin)(\.index{_VARIANT}\.json)?"
)
# The names that a loader opens when it is given the folder. Each pattern is one copy of a model.
_COPIES = (
    r"model\.safetensors(\.index\.json)?",
    r"pytorch_model\.bin(\.index\.json)?",
    *(
        rf"{place}{graphs}\.onnx"
        for place in ("", f"{GRAPHS}/")
        for graphs in ("model", "(encoder_model|decoder_model(_merged)?|decoder_with_past_model)")
    ),
)
_OTHER_COPIES = re.compile(r"tf_model\.h5|flax_model\.msgpack|rust_model\.ot|consolidated.*\.safetensors")


def is_tokenizer(name: str) -> bool:
    return bool(_TOKENIZER.fullmatch(name.lower()))


def is_companion(name: str) -> bool:
    """For a path from the top of the folder. The files of sentence-transformers' modules are not counted."""
    return name.lower() in _SETTINGS or bool(_SENTENCE_SETTINGS.fullmatch(name.lower())) or is_tokenizer(name)


def is_stock_weights(name: str) -> bool:
    return bool(_STOCK_WEIGHTS.fullmatch(name.lower()))


def main_weights(names: Collection[str]) -> list[str]:
    """The copy of the model that loaders prefer, less its shards and side files."""
    return next(filter(None, ([name for name in names if re.fullmatch(copy, name.lower())] for copy in _COPIES)), [])


def is_loaded_as_weights(name: str) -> bool:
    """Whether some loader that is given the folder takes this file for the model."""
    return is_stock_weights(name) or bool(main_weights([name]) or _OTHER_COPIES.fullmatch(name.lower()))


def is_of_a_module(name: str, modules: Collection[str]) -> bool:
    """Whether the path is that of a setting or of weights in one of the subfolders `modules`."""
    path = PurePosixPath(name)
    return str(path.parent) in modules and (is_companion(path.name) or is_stock_weights(path.name))


def module_folders(index: Path) -> list[str]:
    """The subfolders that a modules.json lists."""
    with blaming(f"{index} is not a list of sentence-transformers' modules"):
        paths = [module["path"] for module in configs.read_json(index)]
        return [inside(Path(), path, "module").as_posix() for path in paths if path not in ("", ".", "./")]
