"""One exception family. Each class carries the exit status of the command line."""

import errno
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class ZooError(Exception):
    """An expected failure. The message says what is wrong, with what, and what to do."""

    exit_status = 2


class CheckFailed(ZooError):
    """The work was done, and its result is not good enough to hand over."""

    exit_status = 1


class BadInput(ZooError):
    """An unreadable file, an unknown model or a wrong option."""

    exit_status = 2


class Unavailable(ZooError):
    """The environment can't do it: no GPU, network, disk space, memory or optional package."""

    exit_status = 3


class ZooWarning(UserWarning):
    """Something the user should know about a result that is still right."""


def warn(message: str) -> None:
    warnings.warn(message, ZooWarning, stacklevel=3)


def brief(error: BaseException) -> str:
    """Another library's exception as one line."""
    first_line = next((line.strip() for line in str(error).splitlines() if line.strip()), "")
    return f"{type(error).__name__}: {first_line[:300]}" if first_line else type(error).__name__


def from_os_error(error: OSError, subject: object = None) -> ZooError:
    """A wrong path is bad input; any other refusal by the system is the environment's."""
    wrong_path = {errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.ELOOP}
    no_access = {errno.EACCES, errno.EPERM, errno.EROFS}
    kind = BadInput if error.errno in wrong_path | no_access else Unavailable
    subject = subject or error.filename
    reason = error.strerror or str(error)
    return kind(f"{subject}: {reason}" if subject else reason)


def is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "failed to allocate memory", "cublas_status_alloc_failed")
    return isinstance(error, MemoryError) or any(word in str(error).lower() for word in words)


@contextmanager
def blaming(what: str, advice: str = "") -> Iterator[None]:
    """Report a failure in the user's code, or in a library running it, as bad input without a traceback."""
    try:
        yield
    except ZooError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise Unavailable(f"{what}: out of memory. Try a smaller --batch-size or --input-shape.") from error
        raise BadInput(f"{what}: {brief(error)}" + (f"\n{advice}" if advice else "")) from error
