"""Files from the Hugging Face hub, through its own client: its cache, token and offline mode apply."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import disable_progress_bars

from zoo.errors import BadInput, Unavailable, brief
from zoo.models.download import sha256_of
from zoo.models.records import HubFile

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class NoSuchFile(BadInput):
    pass


def is_cached(file: HubFile) -> bool:
    return isinstance(huggingface_hub.try_to_load_from_cache(file.repo, file.filename, revision=file.revision), str)


def fetch(file: HubFile) -> Path:
    with hub_errors(file.repo, file.filename):
        path = Path(huggingface_hub.hf_hub_download(file.repo, file.filename, revision=file.revision))
    if file.sha256 and (found := sha256_of(path)) != file.sha256:
        raise BadInput(
            f"{file.repo}/{file.filename} has the SHA-256 hash {found}, not the pinned {file.sha256}. "
            f"Delete {path.resolve()} and try again."
        )
    return path


def fetch_weights(file: HubFile) -> Path:
    """The repo's weights: one file, or an index with its shards beside it."""
    for filename in (file.filename,) if file.sha256 else dict.fromkeys((file.filename, *_WEIGHT_FILES)):
        try:
            path = fetch(replace(file, filename=filename))
        except NoSuchFile:
            continue
        if filename.endswith(".index.json"):
            with hub_errors(file.repo, filename):
                shards = set(json.loads(path.read_bytes())["weight_map"].values())
            for shard in sorted(shards):
                fetch(replace(file, filename=shard))
        return path
    raise BadInput(f"the hub repo {file.repo} has no weights in {' or '.join(_WEIGHT_FILES[::2])}")


@contextmanager
def hub_errors(repo: str, filename: str) -> Iterator[None]:
    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        yield
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        raise Unavailable(
            f"{repo}/{filename} is not in the cache, and the hub can't be reached or refuses it. "
            "Check the name, the network and HF_HUB_OFFLINE."
        ) from error
    except errors.EntryNotFoundError as error:
        raise NoSuchFile(f"the hub repo {repo} has no {filename}") from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError) as error:
        raise BadInput(
            f"the hub has no repo or revision {repo}, or it needs a token (`hf auth login`): {brief(error)}"
        ) from error
    except Exception as error:
        raise Unavailable(f"can't download {repo}/{filename}: {brief(error)}") from error
