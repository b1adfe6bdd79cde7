"""A zip archive is torch's or NumPy's; its members tell which."""

from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.formats import torch_zip
from zoo.checkpoints.regions import FileRegion
from zoo.checkpoints.zips import Archive
from zoo.errors import BadInput


def read(region: FileRegion, key: str | None) -> Checkpoint:
    archive = Archive(region)
    if (root := torch_zip.root_folder(archive)) is not None:
        return torch_zip.read_archive(archive, root, key)
    if any(name.endswith(".npy") for name in archive.infos):
        from zoo.checkpoints.formats import npz

        return npz.read_archive(archive)
    held = listing(list(archive.infos)) or "nothing"
    raise BadInput(f"it is a zip archive of {held}, not a torch or NumPy file. If it holds a checkpoint, unpack it.")
