"""The JSON files beside weights that say what they mean. They go into the metadata, so a copy keeps them."""

import json
from pathlib import Path
from typing import Any

from zoo.checkpoints import limits
from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.io import json_text
from zoo.checkpoints.io.paths import in_any_case
from zoo.errors import BadInput, brief
from zoo.redaction import public_config

QUANTIZATION, ADAPTER = "quantization_config", "adapter_config"
Config = dict[str, Any]
# Files of one library, and the method that they stand for where they name none.
QUANTIZER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
ADAPTER_FILE = "adapter_config.json"
FILES = ("config.json", *QUANTIZER_FILES, ADAPTER_FILE)
# Their layers hold [inputs, outputs], and quantizers that swap in their own linear layer turn that round.
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")


def read_json(path: Path) -> Any:
    limits.check_header(path.stat().st_size, path.name)
    try:
        return json_text.loads(path.read_bytes(), path.name)
    except ValueError as error:
        raise BadInput(f"{path.name} is not valid JSON ({brief(error)})") from None


def is_adapter(checkpoint: Checkpoint) -> bool:
    """As opposed to a model that was saved with its adapter's layers still in it."""
    marks = ("lora_A", "lora_embedding_A", "lora_down", "lora.down")
    factors = sum(any(mark in name for mark in marks) for name in checkpoint.entries if "lora" in name)
    wrapped = sum(".base_layer.weight" in name for name in checkpoint.entries)
    return factors > wrapped or (factors > 0 and ADAPTER in checkpoint.metadata)


def attach(checkpoint: Checkpoint, folder: Path) -> None:
    """What the file says of itself comes first. A file that zoo cast or quantized has left its folder's method."""
    if checkpoint.provenance is None and '"modelopt"' in (own := checkpoint.metadata.get(QUANTIZATION, "")):
        # Only ModelOpt's export for ComfyUI puts it there, and that has layouts of its own. A copy must remember.
        checkpoint.metadata[QUANTIZATION] = json.dumps(json_text.loads(own, QUANTIZATION) | {"in_header": True})
    used = []
    options = (checkpoint.provenance or {}).get("options")
    recoded = isinstance(options, dict) and not options.keys().isdisjoint(("dtype", "quantize", "base"))
    is_its_own_method = isinstance(options, dict) and options.get("quantize") == "int4-weights"
    if QUANTIZATION not in checkpoint.metadata and (is_its_own_method or not recoded):
        config: Config = {}
        for name in (*QUANTIZER_FILES, "config.json"):
            if (file := in_any_case(folder, name)).is_file() and (found := _quantization_in(file)):
                config |= found
                used.append(file)
        if config.keys() - {"transposed"}:
            checkpoint.metadata[QUANTIZATION] = json.dumps(public_config(config))
        else:
            used = []
    file = in_any_case(folder, ADAPTER_FILE)
    is_its_file = is_adapter(checkpoint) or any(
        path.name.lower().startswith("adapter_model") for path in checkpoint.paths[:1]
    )
    if ADAPTER not in checkpoint.metadata and is_its_file and file.is_file():
        checkpoint.metadata[ADAPTER] = json.dumps(public_config(dict(read_json(file))))
        used.append(file)
    checkpoint.files += [open(file, "rb") for file in used]  # noqa: SIM115


def _quantization_in(file: Path) -> Config:
    try:
        settings = read_json(file)
    except BadInput as error:  # A copy still works; decoding says this.
        with open(file, "rb") as text:
            return (
                {"unreadable": str(error)}
                if b"quant" in text.read(limits.HEADER_BYTES) + file.name.lower().encode()
                else {}
            )
    if not isinstance(settings, dict):
        return {}
    if method := QUANTIZER_FILES.get(file.name.lower()):
        return {"quant_method": method} | settings
    layout = {"transposed": True} if settings.get("model_type") in _CONV1D_MODELS else {}
    text_model = settings.get("text_config")
    places = (
        settings.get("quantization"),
        settings.get(QUANTIZATION),
        settings.get("compression_config"),
        text_model.get(QUANTIZATION) if isinstance(text_model, dict) else None,
        {key: settings[key] for key in ("bits", "group_size", "mode") if key in settings and "bits" in settings},
    )
    tables = [place for place in places if isinstance(place, dict) and place]
    if not tables or (tables[0] is places[-1] and "group_size" not in settings):
        return layout
    return {"quant_method": _unnamed_method(tables[0])} | tables[0] | layout


def _unnamed_method(config: Config) -> str:
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        return "bitsandbytes"
    if "desc_act" in config or "damp_percent" in config:
        return "gptq"
    if "quant_algo" in config:
        return "modelopt"
    return "mlx" if config.keys() >= {"bits", "group_size"} else "unnamed"
