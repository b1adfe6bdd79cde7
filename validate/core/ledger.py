"""All that a validation was handed or produced. Each item ends as compared, or in a gap that says why not."""

from collections.abc import Iterable, Sequence

from zoo.checkpoints.checkpoint import listing
from zoo.validate.core.findings import Finding, Gap, Item, Measurement


class Unaccounted(RuntimeError):
    """A fault in zoo: something was neither compared nor given a reason."""


def gaps_in(opened: Iterable[Item], findings: Sequence[Finding]) -> list[tuple[str, Gap]]:
    """What no check compared, in words, gathered by kind and reason."""
    compared = {item for found in findings if isinstance(found, Measurement) for item in found.covers}
    gaps: dict[Item, Gap] = {}
    for gap in (found for found in findings if isinstance(found, Gap)):
        gaps |= {item: gap for item in gap.items if item not in gaps}
    groups: dict[Gap, list[str]] = {}
    for item in (item for item in dict.fromkeys((*opened, *gaps)) if item not in compared):
        if item not in gaps:
            raise Unaccounted(f"no check accounts for {item.kind} {item.name}".strip())
        groups.setdefault(Gap.whole(item.kind, gaps[item].why, gaps[item].applies), []).append(item.name)
    return [
        (": ".join(filter(None, (gap.items[0].kind, listing([name for name in names if name])))), gap)
        for gap, names in groups.items()
    ]
