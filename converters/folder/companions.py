"""Writes the files beside a folder's weights."""

import codecs
import json
from pathlib import Path

from zoo.checkpoints.huggingface.configs import Config
from zoo.errors import BadInput, CheckFailed
from zoo.redaction import public_config


def write_config(path: Path, config: Config) -> None:
    _write(path, (json.dumps(public_config(config), indent=2) + "\n").encode())


def copy_companion(source: Path, dest: Path) -> None:
    data = source.read_bytes()
    if dest.suffix == ".json":
        data = data.removeprefix(codecs.BOM_UTF8)  # Loaders fail on it.
        try:
            settings = json.loads(data)
        except ValueError as error:
            raise BadInput(f"{source} is not valid JSON, so the folder would not load ({error})") from None
        if dest.name.endswith("config.json") and public_config(settings) != settings:
            return write_config(dest, settings)
    _write(dest, data)


def _write(dest: Path, data: bytes) -> None:
    dest.parent.mkdir(exist_ok=True)
    dest.write_bytes(data)
    if dest.read_bytes() != data:
        raise CheckFailed(f"{dest.name} does not read back as it was written, so the folder was discarded")
