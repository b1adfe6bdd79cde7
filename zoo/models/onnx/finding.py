"""Finds the graph that a MODEL stands for: a file, or that of a folder or a hub repo which has no other weights."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from zoo.checkpoints.checkpoint import listing
from zoo.checkpoints.huggingface import model_files
from zoo.checkpoints.reading import format_of
from zoo.checkpoints.table import ONNX
from zoo.errors import BadInput
from zoo.flags import given
from zoo.models import registry, sources
from zoo.models.records import HubFile
from zoo.options.shared import Building

_IN_A_REPO = re.compile(r"hf:([^/@]+/[^/@]+)(?:/([^@]+\.onnx))?(?:@(.+))?", re.I)
_USUAL = ("onnx/model.onnx", "model.onnx")


def graph_of(model: Any, options: Building | None = None) -> Path | None:
    """With `options` that choose other weights, a folder or a repo stands for its architecture."""
    if not isinstance(model, str | os.PathLike):
        return None
    text, is_built = os.fspath(model), options and given(options, "checkpoint", "random_weights", "model_args")
    path = Path(text[3:] if text.lower().startswith("hf:") else text).expanduser()
    if sources.is_url(text):
        return sources.existing(text) if re.search(r"\.onnx($|[?#])", text, re.I) else None
    if os.path.isdir(path) and not (is_built or (sources.is_model(model) and not text.lower().startswith("hf:"))):
        found = [one for pattern in ("*", "[oO][nN][nN][xX]/*") for one in path.glob(pattern) if one.is_file()]
        name = _chosen(text, [one.relative_to(path).as_posix() for one in found if not one.name.startswith(".")])
        return path / name if name else None
    if (place := _IN_A_REPO.fullmatch(text)) and (place[2] or not (is_built or registry.resolve(text).registered)):
        return _of_a_repo(HubFile(place[1], place[3]), place[2])
    is_named_so = path.suffix.lower() == ".onnx" and not sources.is_model(model)
    if is_named_so and format_of(path := sources.existing(path)) is None:
        sources.open_file_source(path).close()  # This says what it is instead.
    return path if os.path.isfile(path) and format_of(path) == ONNX else None


def folder_of(path: Path) -> Path:
    """With its tokenizer or processor. In Optimum's layout, the graphs have a folder of their own."""
    own = path.absolute().parent
    has_its_own = own.name.lower() != model_files.GRAPHS or any(
        model_files.is_companion(one.name) for one in own.iterdir()
    )
    return own if has_its_own else own.parent


def _chosen(model: str, names: Collection[str]) -> str | None:
    graphs = [name for name in names if name.lower().endswith(".onnx")]
    if not graphs or any(map(model_files.is_stock_weights, names)):
        return None
    usual = (name for wanted in _USUAL for name in graphs if name.lower() == wanted)
    if (found := next(usual, None if graphs[1:] else graphs[0])) is None:
        example = f"{model.partition('@')[0].rstrip('/')}/{sorted(graphs)[0]}"
        raise BadInput(f"{model} has several graphs: {listing(sorted(graphs))}. Name one, as in {example}")
    return found


def _of_a_repo(repo: HubFile, name: str | None) -> Path | None:
    """With its side files, and the tokenizer or processor."""
    from zoo.download import hub

    if not name and hub.has_cached_weights(repo):
        return None
    names = hub.files_in(repo)
    if not (name := name or _chosen(f"hf:{repo.repo}", names)):
        return None
    from zoo.models.onnx.graph import side_files_of

    path, folder = hub.fetch(HubFile(repo.repo, repo.revision, filename=name)), PurePosixPath(name).parent
    commit = path.parents[len(folder.parts)].name  # All files come from one commit.
    for side in side_files_of(path):
        hub.fetch(HubFile(repo.repo, commit, filename=str(folder / side)))
    for other in map(PurePosixPath, names):
        if other.parent in (folder, folder.parent) and model_files.is_companion(other.name):
            with suppress(hub.NotCached):  # The report says which inputs were used.
                hub.fetch(HubFile(repo.repo, commit, filename=str(other)))
    return path
