"""The files of a model with an encoder and a decoder, under Optimum's names."""

import re
from pathlib import Path

_PART = re.compile(r"(encoder_model|decoder_model_merged|decoder_model|decoder_with_past_model)(.*)\.onnx", re.I)


def parts_of(path: Path) -> tuple[list[Path], list[str]]:
    """An encoder, a decoder and perhaps one for later steps, and the graphs beside them. From one, or their folder."""
    folders = [path, path / "onnx"] if path.is_dir() else [path.parent]
    named = None if path.is_dir() else _PART.fullmatch(path.name)
    for folder in (folder for folder in folders if folder.is_dir() and (named or path.is_dir())):
        found = [(match, file) for file in sorted(folder.iterdir()) if (match := _PART.fullmatch(file.name))]
        variants = [named[2]] if named else sorted({match[2] for match, _ in found}, key=len)
        files = {match[1].lower(): file for match, file in found if match[2] == variants[0]}
        is_merged = "decoder_model_merged" in files and not (
            named and named[1].lower() in ("decoder_model", "decoder_with_past_model")
        )
        decoders = ["decoder_model_merged"] if is_merged else ["decoder_model", "decoder_with_past_model"]
        if "encoder_model" in files and decoders[0] in files:
            parts = [files[name] for name in ("encoder_model", *decoders) if name in files]
            return parts, [file.name for _, file in found if file not in parts and path.is_dir()]
    return [], []
