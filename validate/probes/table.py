"""Every probe. It runs the candidate of a trial in another way, and yields findings as a check does."""

from collections.abc import Callable, Iterable

from zoo.validate.core.findings import Finding
from zoo.validate.measure.trial import Trial
from zoo.validate.probes import generation

PROBES: list[Callable[[Trial], Iterable[Finding]]] = [generation.probe]
