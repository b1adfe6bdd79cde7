"""The files that go with a hub model's weights: configs, tokenizer, processor and sentence-transformers' modules."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from zoo.checkpoints.huggingface import model_files
from zoo.errors import BadInput, Unavailable
from zoo.models.records import HubFile, ModelRecord

_LICENCE = re.compile(r"(licen[cs]e|notice|use_policy)(\.(txt|md))?", re.I)  # Most licences ask to go with a copy.


@dataclass(frozen=True)
class Companions:
    files: dict[str, Path]  # by their paths in a model folder
    others: list[str]  # all else that the source holds, its weights included


def companion_files(record: ModelRecord, or_cached: bool = False) -> dict[str, Path]:
    """Every file but the main weights. A sentence-transformers module's own weights are among them."""
    return companions_of(record, or_cached).files


def companions_of(record: ModelRecord, or_cached: bool = False) -> Companions:
    """`or_cached` is for a caller that lists what it lacks as unchecked. A writer would leave it out unseen."""
    if record.library != "hf":
        return Companions({}, [])
    if (folder := Path(record.architecture)).is_dir():
        return companions_in(folder)
    assert isinstance(record.weights, HubFile)
    return _on_the_hub(record.weights, or_cached)


def companions_in(folder: Path) -> Companions:
    return _chosen(_names_in(folder), folder.joinpath)


def _on_the_hub(weights: HubFile, or_cached: bool) -> Companions:
    import huggingface_hub

    from zoo.download import hub

    snapshot = hub.fetch(replace(weights, filename=model_files.CONFIG, sha256=None)).parent
    repo, commit = weights.repo, snapshot.name  # All files come from one commit.
    with hub.hub_errors(repo, model_files.CONFIG):
        # This leaves the repo's list of files in the cache, where it is found offline too.
        huggingface_hub.snapshot_download(repo, revision=commit, allow_patterns=[model_files.CONFIG])
        try:
            names = [file.path for file in huggingface_hub.get_cached_repo_tree(repo, revision=commit)]
        except huggingface_hub.errors.CachedRepoTreeNotFoundError:
            if not or_cached:
                raise Unavailable(
                    f"the hub can't be asked which files {repo} has, and the cache may lack its tokenizer or a config. "
                    f"Run `zoo pull hf:{repo}` online, or to use only what is cached, give the folder {snapshot}"
                ) from None
            names = _names_in(snapshot)
    return _chosen(names, lambda name: hub.fetch(HubFile(repo, commit, filename=name)))


def _names_in(folder: Path) -> list[str]:
    found = [path for path in folder.iterdir() if not path.name.startswith(".")]
    found += [inner for path in found if path.is_dir() for inner in path.glob("*")]
    return sorted(path.relative_to(folder).as_posix() for path in found if not path.is_dir())


def _chosen(names: list[str], fetch: Callable[[str], Path]) -> Companions:
    index = next((name for name in names if name.lower() == model_files.MODULES), None)
    modules = model_files.module_folders(fetch(index)) if index else []
    lowered = {name.lower() for name in names}
    wanted: dict[str, str] = {}
    for name in names:
        path = PurePosixPath(name.lower())
        is_second_copy = path.suffix == ".bin" and str(path.with_name(model_files.WEIGHTS)) in lowered
        if _LICENCE.fullmatch(name) or (name.startswith(model_files.TEMPLATES) and model_files.is_companion(name)):
            wanted[name] = name
        elif model_files.is_companion(name) or (model_files.is_of_a_module(name, modules) and not is_second_copy):
            usual = str(PurePosixPath(name).with_name(path.name))  # Loaders know only the lower case.
            if usual not in wanted or name == usual:
                wanted[usual] = name
    files = {usual: fetch(name) for usual, name in wanted.items()}
    if broken := [path for path in files.values() if not path.is_file()]:
        raise BadInput(f"{broken[0]} is a link to a file that is missing")
    hidden = re.compile(r"(^|/)\.")
    return Companions(files, [name for name in names if name not in wanted.values() and not hidden.search(name)])
