"""A GPU library's fast kernel, such as Winograd's, may lose more than float32 does. This finds where it did."""

from collections.abc import Iterator, Sequence

from zoo.validate.core.findings import Measurement
from zoo.validate.policy.judge import Judged
from zoo.validate.policy.records import Lost, Place, place_of

_MUCH_LESS, _NEAR_THE_LIMIT = 2, 3


def losses(found: Sequence[Judged], without: Sequence[Judged], cause: str) -> dict[Place, Lost]:
    """Where the kernel costs enough to fail, on this batch or on another."""
    plain = {place: error for error, _, place in sorted(_by_place(without))}
    return {
        place: Lost(error, cause)
        for error, limit, place in sorted(_by_place(found))
        if error > (limit if error <= _MUCH_LESS * plain.get(place, 0.0) else 0)
        and (error > limit / _NEAR_THE_LIMIT or not place.layer)
    }


def _by_place(judged: Sequence[Judged]) -> Iterator[tuple[float, float, Place]]:
    for found, _, limits, _ in judged:
        if isinstance(found, Measurement):
            for name in (name for name in found.errors if limits[name]):
                yield float(found.errors[name]), limits[name], place_of(found.stage, found.name, name)
