"""What a conversion reports. Plain data, without torch."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from zoo.tasks.figures import TOP1, Figure
from zoo.validate.core.report import NOT_OBSERVED, Check
from zoo.validate.policy.limits import SNR

READ_BACK = "read back: every tensor has the bytes that were meant"


@dataclass
class Quality:
    """Against float32. With no model there are no outputs, and `snr_db` is that of the worst tensor."""

    snr_db: float
    min_snr_db: float
    measured_on: str
    top1_agreement: float | None = None
    min_agreement: float | None = None
    calibrated_on: str | None = None
    tensor_snr_db: dict[str, float] = field(default_factory=dict)
    figures: list[Figure] = field(default_factory=list)  # in the terms of the model's task

    @classmethod
    def of(cls, rows: Sequence[Check], figures: Sequence[Figure], measured_on: str) -> "Quality":
        ratio = next(row for row in rows if row.name == SNR)
        top1, floor = next(((one.value, one.limit) for one in figures if one.name == TOP1), (None, None))
        return cls(ratio.error or 0.0, ratio.limit or 0.0, measured_on, top1, floor, figures=list(figures))

    @property
    def passed(self) -> bool:
        return self.snr_db >= self.min_snr_db and all(figure.passed for figure in self.figures)

    def __str__(self) -> str:
        figures = "".join(f", {figure}" for figure in self.figures if figure.limit is not None)
        ratio = f"{self.snr_db:.1f} dB (floor {self.min_snr_db:g})"
        return f"a signal-to-noise ratio of {ratio}{figures} on {self.measured_on}"


@dataclass
class Conversion:
    format: str
    files: list[Path] = field(default_factory=list)  # the one to open comes first
    tensors: int = 0
    source_bytes: int = 0  # of the source's tensors
    mapping: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    checks: list[str] = field(default_factory=list)  # how the result was verified, in words
    quality: Quality | None = None
    kept_in_float32: dict[str, str] = field(default_factory=dict)  # nodes of a float16 graph, each with the reason
    skipped: list[str] = field(default_factory=list)  # what the source holds and the result does not
    warnings: list[str] = field(default_factory=list)  # about the source and its weights
    unchecked: list[dict[str, str]] = field(default_factory=list)  # each a `what`, a `why` and a `kind`

    def was_not_run(self, more: str = "`zoo validate MODEL --candidate DEST` does") -> None:
        self.unchecked.append({"what": "outputs", "why": f"nothing ran the result. {more}", "kind": NOT_OBSERVED})

    @property
    def bytes(self) -> int:
        return sum(path.stat().st_size for path in self.files)

    def to_dict(self) -> dict[str, Any]:
        return {"passed": True, **asdict(self), "files": list(map(str, self.files)), "bytes": self.bytes}
