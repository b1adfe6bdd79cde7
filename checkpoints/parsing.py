"""Reads one file as it stands, with no regard for the files around it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from zoo.checkpoints import collector, limits, table
from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.io.regions import CUT_SHORT, FileRegion
from zoo.errors import BadInput, Unavailable, ZooError, brief, from_os_error


def open_part(path: Path, key: str | None = None) -> Checkpoint:
    """A shard, a rank's file, or any other that need not be a whole model."""
    with naming(path), collector.paused(), ExitStack() as on_failure:
        if path.is_file() and file_format(path) == "shards":
            raise BadInput("it is JSON where a shard should be; perhaps a server's error message")
        checkpoint = on_failure.enter_context(read_file(path, key))
        check_opened(checkpoint, key)
        on_failure.pop_all()
    return checkpoint


def read_file(path: Path, key: str | None) -> Checkpoint:
    if path.exists() and not path.is_file():
        raise BadInput("it is not a plain file")
    with ExitStack() as on_failure:
        region = FileRegion(on_failure.enter_context(open(path, "rb")))
        checkpoint = read_region(region, key)
        checkpoint.files.insert(0, region.file)
        on_failure.pop_all()
    return checkpoint


def check_opened(checkpoint: Checkpoint, key: str | None) -> None:
    if key is not None and checkpoint.key is None:
        raise BadInput(f"it has no set of weights under {key!r}. It has one set: leave --key out.")
    limits.check_expansion(checkpoint.nbytes, sum(FileRegion(opened).size for opened in checkpoint.files))
    checkpoint.check_unchanged()
    "".join(checkpoint.entries).encode()  # names that are not Unicode can't be written anywhere


def file_format(path: Path) -> str | None:
    with naming(path), open(path, "rb") as file:
        reader = table.recognise(file.read(table.HEAD_BYTES))
    return reader.name if reader else None


def reader_of(region: FileRegion) -> table.Reader | None:
    return table.recognise(_head(region))


def read_region(region: FileRegion, key: str | None) -> Checkpoint:
    if (reader := reader_of(region)) is None:
        raise BadInput(table.explain(_head(region)))
    checkpoint: Checkpoint = table.format_module(reader.module).read(region, key)
    checkpoint.format = checkpoint.format or reader.name
    return checkpoint


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Parsers trust the structure that they find. Where it lies, they stumble, and that is reported here."""
    try:
        yield
    except ZooError as error:
        if not str(error).startswith(f"{path}: "):
            error.args = (f"{path}: {error}",)
        raise
    except RecursionError:
        raise BadInput(f"{path}: it is nested deeper than the limit of {limits.NESTING} levels") from None
    except MemoryError:
        raise Unavailable(f"{path}: out of memory") from None
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise from_os_error(error) from error
        raise BadInput(f"{path}: its structure is corrupt ({brief(error)}): {CUT_SHORT}") from error


def _head(region: FileRegion) -> bytes:
    return region.read(0, min(region.size, table.HEAD_BYTES))
