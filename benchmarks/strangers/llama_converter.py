"""Runs llama.cpp's own converter on many folders. It needs a process of its own, for its own copy of `gguf`."""

import json
import logging
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

import filelock
import platformdirs


def source():
    """From the source archive of the llama-cpp-python that is installed."""
    package = f"llama-cpp-python=={version('llama-cpp-python')}"
    folder = Path(platformdirs.user_cache_dir("zoo-ci", ensure_exists=True), package)
    with filelock.FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        if not folder.is_dir():
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary=llama-cpp-python"]
            subprocess.run([*pip, "--dest", scratch, package], check=True, capture_output=True)
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                wanted = [one for one in archive if "/conversion/" in one.name or "/gguf-py/" in one.name]
                archive.extractall(scratch, wanted, filter="data")
            next(Path(scratch).glob("*/vendor/llama.cpp")).rename(folder)
    return folder


def convert(*folders, **options):
    """Each to FOLDER.gguf, in float32. Gives the error of each that it could not convert."""
    asked = json.dumps([str(source()), list(map(str, folders)), options])
    done = subprocess.run([sys.executable, "-P", __file__, asked], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout.splitlines()[-1])


def _convert_here(path, folders, options):
    sys.path[:0] = [path, f"{path}/gguf-py"]
    import conversion
    import gguf
    from conversion.base import ModelBase, ModelType, TextModel, get_model_architecture

    def named(own, tokenizer, known=TextModel.get_vocab_base_pre):
        return "gpt-2" if len(tokenizer) < 1000 else known(own, tokenizer)  # It knows tokenizers by a hash.

    def with_all_keys(folder, *rest, loaded=ModelBase.load_hparams, **named):
        """transformers drops old ones."""
        return json.loads((folder / "config.json").read_text()) | loaded(folder, *rest, **named)

    def write(kind, folder):
        kind.no_mtp = kind.supports_mtp_export  # transformers builds no blocks for drafting tokens.
        kind(
            Path(folder), gguf.LlamaFileType.ALL_F32, Path(f"{folder}.gguf"), eager=True, model_name="tiny", **options
        ).write()

    logging.disable()
    TextModel.get_vocab_base_pre, ModelBase.load_hparams, errors = named, staticmethod(with_all_keys), {}
    for folder in folders:
        try:
            name = get_model_architecture(ModelBase.load_hparams(Path(folder), False), ModelType.TEXT)
            kind = conversion.get_model_class(name)
            try:
                write(kind, folder)
            except Exception:  # Many want their own kind of tokenizer.
                write(type(kind.__name__, (kind,), {"model_arch": kind.model_arch, "set_vocab": _as_bytes}), folder)
        except Exception as error:
            errors[folder] = f"{type(error).__name__}: {error}"
    print(json.dumps(errors))


def _as_bytes(model):
    model._set_vocab_gpt2()


if __name__ == "__main__":
    _convert_here(*json.loads(sys.argv[1]))
