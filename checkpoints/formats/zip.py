"""A zip archive is torch's, NumPy's, Keras's or a wrapping; its members tell which."""

from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.formats import bundle, saves, torch_zip
from zoo.checkpoints.io import zips
from zoo.checkpoints.io.regions import FileRegion
from zoo.checkpoints.io.zips import Archive
from zoo.checkpoints.table import format_module

# A module, and the end of a member's name that it is known by. First match wins.
_KINDS = (("pt2", "/archive_format"), ("pt2", "serialized_state_dict.pt"), ("keras", "model.weights.h5"))


def read(region: FileRegion, key: str | None) -> Checkpoint:
    start, end = zips.last_archive(region)
    if start or (end < region.size and saves.is_save(region.part(end, region.size - end))):
        return saves.read(region, key)
    checkpoint = _read_archive(Archive(region), key)
    checkpoint.skip([f"{region.size - end:,} bytes"] * (end < region.size), "left out what follows the archive")
    return checkpoint


def _read_archive(archive: Archive, key: str | None) -> Checkpoint:
    if (root := torch_zip.root_folder(archive)) is not None:
        return torch_zip.read_archive(archive, root, key)
    for module, ending in _KINDS:
        is_marked = any(name.endswith(ending) for name in archive.infos)
        if is_marked and (found := format_module(module).read_archive(archive, key)) is not None:
            return found
    if any(name.endswith(".npy") for name in archive.infos) and not any(map(bundle.named_like_weights, archive.infos)):
        return format_module("npz").read_archive(archive)
    return bundle.read_members({name: archive.member(name) for name in archive.infos}, key, "zip")
