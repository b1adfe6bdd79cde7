"""Watches what a job's process reads, since a model may import a module or open a file at any time."""

import ast
import os
import re
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from types import FrameType
from typing import Any

import zoo
from zoo import checkpoints, converters, validate
from zoo.checkpoints.digest import hash_files

ZOO_FOLDERS = [Path(package.__path__[0]) for package in (zoo, checkpoints, converters, validate)]
_COVERED = (sysconfig.get_path("stdlib"), *ZOO_FOLDERS, *(folder.resolve() for folder in ZOO_FOLDERS))
_NO_FILES = ("/proc", "/sys", "/dev")
_STARTS_A_PROCESS = ("subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system", "os.exec")
_WATCHED = frozenset(("open", "import", "os.listdir", "os.scandir", "ctypes.dlopen", *_STARTS_A_PROCESS))
_VARIABLE = "$"  # starts the name of an environment variable, among those of files


def state_of(name: str) -> str | None:
    """What changes when a file, a folder's files or a variable does. None for one that is not there."""
    if name.startswith(_VARIABLE):
        return os.environ.get(name.removeprefix(_VARIABLE))
    with suppress(OSError, ValueError):
        if (path := Path(name)).is_file():
            return hash_files([path])
        files = ((item.name, item.stat()) for item in sorted(path.iterdir()) if item.is_file())
        return ascii([(own, found.st_size, found.st_mtime_ns) for own, found in files])
    return None


class Reads:
    """For the rest of the process: Python can't take an audit hook away."""

    def __init__(self, given: Iterable[Path], texts: Iterable[str]) -> None:
        """`given` are hashed by the caller, and what is read beside them counts. `texts` may name files too."""
        self.states: dict[str, str | None] = {}  # when first read; a name starts from the working folder if it can
        self.is_complete = True  # Nobody sees what another process reads.
        self._here = Path.cwd()
        self._given = {path.absolute() for path in given}
        self._beside = {path.parent for path in self._given}
        self._written: set[str] = set()
        self._only_named: set[str] = set()
        self._inside = threading.local()
        self._note_named(texts, self._here)
        sys.addaudithook(self._hear)

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _WATCHED or getattr(self._inside, "hook", False):
            return
        self._inside.hook = True
        try:
            self._handle(event, arguments, list(_callers(sys._getframe().f_back)))
        except Exception:  # It would otherwise be raised in the model's code.
            self.is_complete = False
        finally:
            self._inside.hook = False

    def _handle(self, event: str, arguments: tuple[Any, ...], callers: list[str]) -> None:
        by_the_user = any(map(_is_the_users, callers))
        # multiprocessing starts a process with no event of its own, and then opens a pipe to it.
        if event in _STARTS_A_PROCESS or any("multiprocessing/popen_" in caller for caller in callers):
            self.is_complete &= not by_the_user
        elif event == "import" and by_the_user:  # A module that is not found today may be there tomorrow.
            stem = arguments[0].replace(".", "/")
            for folder in filter(_is_the_users, map(os.path.abspath, sys.path)):
                for path in (Path(folder, f"{stem}.py"), Path(folder, stem, "__init__.py")):
                    self._note(path)
        elif event != "import" and isinstance(arguments[0], str | bytes | os.PathLike):
            path = Path(os.path.abspath(os.fsdecode(arguments[0])))
            if event == "open":
                self._opened(path, arguments[2], by_the_user)
            elif by_the_user:
                self._note(path)

    def _opened(self, path: Path, flags: int, by_the_user: bool) -> None:
        if flags & os.O_WRONLY or flags & (os.O_TRUNC | os.O_EXCL):
            self._written.add(name := self._name_of(path))
            if name in self._only_named:  # a log, and no input
                self.states.pop(name, None)
        elif path.suffix == ".pyc" and path.parent.name == "__pycache__":
            self._note(Path(source_from_cache(str(path))))
        elif by_the_user or path.suffix.lower() == ".py" or (path.parent in self._beside and path.is_file()):
            self._note(path)

    def _note(self, path: Path) -> None:
        if not _is_the_users(str(path)) or path in self._given or (name := self._name_of(path)) in self._written:
            return
        if name in self.states and name not in self._only_named:
            return
        self._only_named.discard(name)
        self.states.setdefault(name, state_of(name))
        if path.suffix.lower() == ".py":
            with suppress(OSError, SyntaxError):
                constants = (
                    node.value for node in ast.walk(ast.parse(path.read_bytes())) if type(node) is ast.Constant
                )
                self._note_named([text for text in constants if isinstance(text, str)], path.parent)

    def _note_named(self, texts: Iterable[str], folder: Path) -> None:
        """Native code, as that of safetensors and HDF5, opens files unseen. So each that a text names counts."""
        for text in texts:
            if text.isidentifier() and text.isupper():
                self.states.setdefault(_VARIABLE + text, os.environ.get(text))
            if not (text.isprintable() and text.strip("./")):
                continue
            for path in {start / os.path.expanduser(text) for start in (self._here, folder)}:
                may_appear = not os.path.isabs(text) and (path.suffix or os.path.isdir(path))
                name = self._name_of(path)
                is_new = name not in self.states and name not in self._written and _is_the_users(str(path))
                if is_new and (may_appear or os.path.isfile(path)):
                    self.states[name] = state_of(name)
                    self._only_named.add(name)

    def _name_of(self, path: Path) -> str:
        """On a cluster, each run of a job has another working folder."""
        return f"./{path.relative_to(self._here)}" if path.is_relative_to(self._here) else str(path)


def _callers(frame: FrameType | None) -> Iterator[str]:
    """Up to the import that led here: what a library does as it loads is not the doing of whoever asked for it."""
    while frame is not None and not frame.f_code.co_filename.startswith("<frozen importlib"):
        yield frame.f_code.co_filename
        frame = frame.f_back


@cache
def _is_the_users(path: str) -> bool:
    """Versions and zoo's own digest stand for all the rest, and so for the code that Inductor generates."""
    generated = filter(None, [os.environ.get("TORCHINDUCTOR_CACHE_DIR")])
    is_covered = path.startswith(tuple(f"{folder}/" for folder in (*_COVERED, *_NO_FILES, *generated)))
    return os.path.isabs(path) and not (is_covered or re.search(r"/(site|dist)-packages(/|$)", path))
