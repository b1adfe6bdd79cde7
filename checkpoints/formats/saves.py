"""A file that several `torch.save` calls wrote into, one after another."""

from functools import partial

from zoo.checkpoints import limits, sets, table
from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.io import zips
from zoo.checkpoints.io.regions import CUT_SHORT, FileRegion
from zoo.checkpoints.parsing import read_region, reader_of
from zoo.checkpoints.pickles.weights import NoTensors
from zoo.errors import BadInput


def is_save(region: FileRegion) -> bool:
    reader = reader_of(region)
    return reader is not None and reader.name in ("zip", "torch-stream")


def read(region: FileRegion, key: str | None) -> Checkpoint:
    saves = _split(region)
    what = (
        f"it holds {len(saves)} torch.save calls, one after another, or is a .distcp file without the .metadata "
        "that names its tensors"
    )
    return sets.one_of({str(number): partial(_read_one, save) for number, save in enumerate(saves, 1)}, key, what)


def _read_one(save: FileRegion, key: str | None) -> Checkpoint:
    try:
        return read_region(save, key)
    except NoTensors as error:  # such as a step count
        checkpoint = Checkpoint({})
        checkpoint.skip([str(error)])
        return checkpoint


def _split(region: FileRegion) -> list[FileRegion]:
    """The old format says where it ends, and a zip where it starts."""
    front: list[FileRegion] = []
    back: list[FileRegion] = []
    while region.size:
        limits.check_count(len(front) + len(back))
        reader = reader_of(region)
        if reader is None or not is_save(region):
            raise BadInput(f"a torch.save is followed by bytes that are no other: {CUT_SHORT}")
        if reader.name == "torch-stream":
            end = table.format_module(reader.module).read_save(region)[2]
            front.append(region.part(0, end))
            region = region.part(end, region.size - end)
        else:
            start, end = zips.last_archive(region)
            back += [region.part(end, region.size - end)] * (end < region.size) + [region.part(start, end - start)]
            region = region.part(0, start)
    return front + back[::-1]
