"""Files from the Hugging Face hub, through its own client: its cache, token and offline mode apply."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import disable_progress_bars

from zoo import progress
from zoo.checkpoints.formats import shards
from zoo.checkpoints.io.paths import INDEX_SUFFIX
from zoo.download import HubFile
from zoo.download.transfer import reason_given
from zoo.download.urls import sha256_of
from zoo.errors import BadInput, Unavailable, ZooError, brief

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class NoSuchFile(BadInput):
    """The repo does not have it, by the hub's word or by what the cache remembers of it."""


class NotCached(Unavailable):
    """The hub can't be asked, and the cache does not know whether the repo has the file."""


def is_cached(file: HubFile) -> bool:
    return _cached(file) is not None


def has_cached_weights(repo: HubFile) -> bool:
    return any(is_cached(replace(repo, filename=name)) for name in _WEIGHT_FILES)


def files_in(repo: HubFile) -> list[str]:
    """By the hub, or else by the cache. Whoever then fetches a file says why neither knows the repo."""
    with suppress(ZooError), hub_errors(repo.repo, "its list of files"):
        return huggingface_hub.list_repo_files(repo.repo, revision=repo.revision)
    with suppress(ZooError), hub_errors(repo.repo, "its list of files"):
        how: dict[str, Any] = {"revision": repo.revision, "local_files_only": True, "allow_patterns": []}
        snapshot = Path(huggingface_hub.snapshot_download(repo.repo, **how))
        return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
    return []


def _cached(file: HubFile) -> Path | None:
    found = huggingface_hub.try_to_load_from_cache(file.repo, file.filename, revision=file.revision)
    return Path(found) if isinstance(found, str) else None


def fetch(file: HubFile) -> Path:
    if file.sha256 and (cached := _cached(file)) and sha256_of(cached) == file.sha256:
        return cached  # The hub has nothing to add, and its client would still call it.
    try:
        with hub_errors(file.repo, file.filename), progress.out_of_the_way():  # The client draws its own bar.
            path = Path(huggingface_hub.hf_hub_download(file.repo, file.filename, revision=file.revision))
    except NotCached as error:
        if _known_to_be_absent(file):
            raise NoSuchFile(f"the hub repo {file.repo} has no {file.filename}") from error
        raise
    if file.sha256 and (found := sha256_of(path)) != file.sha256:
        raise BadInput(
            f"{file.repo}/{file.filename} has the SHA-256 hash {found}, not the pinned {file.sha256}. "
            f"Delete {path.resolve()} and try again."
        )
    return path


def fetch_weights(file: HubFile) -> Path:
    """The repo's weights: one file, or an index with its shards beside it."""
    unreachable: NotCached | None = None
    for filename in (file.filename,) if file.sha256 else dict.fromkeys((file.filename, *_WEIGHT_FILES)):
        wanted = replace(file, filename=filename)
        if unreachable and not is_cached(wanted):
            continue
        try:
            return _with_shards(wanted, fetch(wanted))
        except NoSuchFile:
            continue
        except NotCached as error:
            if filename not in _WEIGHT_FILES:  # Only the usual names are forms of the same weights.
                raise
            unreachable = unreachable or error
    raise unreachable or BadInput(f"the hub repo {file.repo} has no weights in {' or '.join(_WEIGHT_FILES[::2])}")


def _with_shards(file: HubFile, path: Path) -> Path:
    if file.filename.endswith(INDEX_SUFFIX):
        folder = file.filename[: file.filename.rfind("/") + 1]
        for shard in shards.named_by(path):
            try:
                fetch(HubFile(file.repo, file.revision, filename=folder + shard))
            except NoSuchFile as error:
                raise BadInput(f"{error}, a shard that its {file.filename} lists") from error
    return path


def _known_to_be_absent(file: HubFile) -> bool:
    """The cache notes each file that the hub denied, and the list of files where a whole repo was downloaded."""
    noted = huggingface_hub.try_to_load_from_cache(file.repo, file.filename, revision=file.revision)
    if noted is huggingface_hub._CACHED_NO_EXIST:
        return True
    try:
        listed = huggingface_hub.get_cached_repo_tree(file.repo, revision=file.revision)
    except errors.CachedRepoTreeNotFoundError:
        return False
    return all(entry.path != file.filename for entry in listed)


@contextmanager
def hub_errors(repo: str, filename: str) -> Iterator[None]:
    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        yield
    except ZooError:
        raise
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        if isinstance(error.__cause__, errors.HfHubHTTPError):
            _pass_on_refusal(error.__cause__, repo, filename)
        raise NotCached(
            f"{repo}/{filename} is not in the cache, and the hub can't be reached or refuses it. "
            "Check the name, the network and HF_HUB_OFFLINE."
        ) from error
    except errors.EntryNotFoundError as error:
        raise NoSuchFile(f"the hub repo {repo} has no {filename}") from error
    except errors.GatedRepoError as error:
        raise BadInput(
            f"the hub repo {repo} is gated. Ask for access at {huggingface_hub.constants.ENDPOINT}/{repo}, "
            "then give that account's token with `hf auth login` or HF_TOKEN."
        ) from error
    except errors.DisabledRepoError as error:
        raise BadInput(f"the hub repo {repo} has been disabled") from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError) as error:
        raise BadInput(
            f"the hub has no repo or revision {repo}, or it needs a token (`hf auth login`): {brief(error)}"
        ) from error
    except Exception as error:
        if isinstance(error, errors.HfHubHTTPError):
            _pass_on_refusal(error, repo, filename)
        raise Unavailable(f"can't download {repo}/{filename}: {brief(error)}") from error


def _pass_on_refusal(error: errors.HfHubHTTPError, repo: str, filename: str) -> None:
    """The client reports a token without the permission, or a proxy's refusal, as a broken connection."""
    if error.response.status_code == 403:
        reason = reason_given(error.response) or "it gives no reason"
        raise Unavailable(f"the hub refuses {repo}/{filename} with 403 Forbidden: {reason}") from error
