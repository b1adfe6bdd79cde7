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


class GpuUnavailable(Unavailable):
    """The GPU can't do it, and the CPU may."""

    @property
    def cause(self) -> str:
        """Without the advice."""
        return str(self).partition(". ")[0].removeprefix("on the GPU: ").rstrip(".")


class InternalError(ZooError):
    """A fault in zoo itself."""

    exit_status = 70


class ZooWarning(UserWarning):
    """Something the user should know about a result that is still right."""


def warn(message: str) -> None:
    warnings.warn(message, ZooWarning, stacklevel=3)


def install_hint(extra: str) -> str:
    return f"run `pip install '.[{extra}]'` in a clone of zoo"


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


# CUDA, cuDNN and ONNX Runtime give these failures no class of their own, so this is the one place that reads messages.
_OUT_OF_MEMORY = (
    *("out of memory", "can't allocate memory", "cannot allocate memory", "failed to allocate memory"),
    *("_alloc_failed", "_allocation_failed", "bad_alloc", "storage size calculation overflowed", "array is too big"),
)
_OF_THE_MACHINE = (
    (
        ("busy or unavailable", "cuda_error_device_unavailable", "cudaerrordevicesunavailable"),
        "the GPU is busy or unavailable: another process may hold it. See nvidia-smi, or use --device cpu.",
    ),
    (
        ("cudnn version incompatibility", "version_mismatch", "sublibrary_loading_failed", "unable to load any of"),
        "the cuDNN that was loaded is not the one that torch was built with. Take other copies off LD_LIBRARY_PATH.",
    ),
    (
        ("_status_not_initialized", "no kernel image is available", "driver version is insufficient"),
        "CUDA's libraries can't start on this GPU: check the driver, and that this torch supports the card.",
    ),
)


def is_out_of_memory(error: BaseException) -> bool:
    return any(
        isinstance(cause, MemoryError) or any(word in str(cause).lower() for word in _OUT_OF_MEMORY)
        for cause in _causes(error)
    )


def of_the_machine(error: BaseException) -> Unavailable | None:
    """What to raise in its place, if an exception says nothing about the model or the file."""
    if isinstance(error, ZooError):
        return error if isinstance(error, Unavailable) else None
    if is_out_of_memory(error):
        kind = (
            GpuUnavailable if any(word in str(error).lower() for word in ("cuda", "cudnn", "cublas")) else Unavailable
        )
        return kind(f"out of memory. Try a smaller --batch-size or --input-shape. ({brief(error)})")
    for cause in _causes(error):
        for words, advice in _OF_THE_MACHINE:
            if any(word in str(cause).lower() for word in words):
                return GpuUnavailable(f"{advice} ({brief(cause)})")
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


@contextmanager
def minding_the_machine() -> Iterator[None]:
    """Lets every exception through, and those of the machine as ZooErrors."""
    try:
        yield
    except ZooError:
        raise
    except Exception as error:
        if found := of_the_machine(error) or (isinstance(error, OSError) and from_os_error(error)):
            raise found from error
        raise


@contextmanager
def blaming(what: str, advice: str = "") -> Iterator[None]:
    """Report a failure in the user's code, or in a library running it, as bad input without a traceback."""
    try:
        yield
    except ZooError:
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":  # a Rust library's failure
            raise
        if unavailable := of_the_machine(error):
            raise type(unavailable)(f"{what}: {unavailable}") from error
        raise BadInput(f"{what}: {brief(error)}" + (f"\n{advice}" if advice else "")) from error
