"""A torch zip that a browser or a person has unpacked: `data.pkl` beside the folder `data`."""

from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from zoo.checkpoints import limits
from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.formats import torch_zip
from zoo.checkpoints.io.paths import allow_open_files
from zoo.checkpoints.io.regions import FileRegion
from zoo.errors import BadInput


def read(folder: Path, key: str | None) -> Checkpoint:
    with ExitStack() as opened:
        members = _Folder(folder, opened)
        checkpoint = torch_zip.read_members(members, "", key)
        opened.pop_all()
    checkpoint.files, checkpoint.format = members.files, ""
    return checkpoint


class _Folder:
    def __init__(self, folder: Path, opened: ExitStack) -> None:
        self.infos = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
        self.files: list[BinaryIO] = []
        self._opened = opened
        limits.check_count(len(self.infos), spare=16)
        allow_open_files(len(self.infos))

    def member(self, name: str) -> FileRegion:
        if name not in self.infos:
            raise BadInput(f"its file {name} is missing")
        self.files.append(self._opened.enter_context(open(self.infos[name], "rb")))  # noqa: SIM115
        return FileRegion(self.files[-1])

    def read(self, name: str) -> bytes:
        region = self.member(name)
        limits.check_header(region.size, name)
        return region.read(0, region.size)
