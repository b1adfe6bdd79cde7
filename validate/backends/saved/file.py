"""What one machine computed, in a safetensors file that another machine can judge.

Its metadata `zoo_run` is JSON with `version`, `settings` (with the libraries' versions), `batch`, `own_weights`,
`decoded`, `runs`, `probes`, `checks` and `unchecked`, and `zoo_run_digest` guards it all.

Version 3 does not say what rounding does to each layer. Version 2 has no probes, and does not say whether what it left
out applies, so that counts as not observed. Version 1 has no `decoded`, `checks` or `unchecked`, so its weights are
compared when it is read.
"""

import json
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from zoo.checkpoints import writing
from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.digest import Provenance, hash_chunks, weights_digest
from zoo.errors import BadInput, blaming
from zoo.models import sources
from zoo.models.batch import Batch
from zoo.models.torch_state import from_torch, to_torch
from zoo.redaction import Redactor
from zoo.validate.core.decisions import Decision
from zoo.validate.core.report import Check, LayerResult, Unchecked, with_todays_status
from zoo.validate.core.runtime import Observation, Probed, Runtime, Setup, Tensors, Watch

VERSION = 4
_KEY = "zoo_run"
_GROUPS = ("outputs", "loss", "gradients", "buffers", "updated", "optimizer_state", "others", "opaque")


@dataclass
class Settings:
    model: str
    weights: str  # their digest
    candidate: str | None
    device: str
    precision: str
    executor: str
    algorithms: str
    replicas: int
    optimizer: str
    freeze_norm: bool
    seed: int
    custom_loss: bool
    same_layers: bool
    why_no_layers: str | None
    environment: dict[str, Any]
    arithmetic: str | None = None
    is_float_copy: bool = False
    slack: float = 0.0  # how far its weights' decoding may leave its results from the reference's


@dataclass(frozen=True)
class SavedRun:
    settings: Settings
    batch: Batch
    runs: dict[str, tuple[Observation, Watch]]  # by stage
    own_weights: Tensors  # those of a candidate that differ from the model's
    decoded: Tensors = field(default_factory=dict)  # what the reference runs on in place of its own
    checks: list[Check] = field(default_factory=list)  # those that only the machine that made it could do
    unchecked: list[Unchecked] = field(default_factory=list)
    probes: list[Probed] = field(default_factory=list)
    version: int = VERSION


class SavedRuntime(Runtime):
    can_repeat = False
    could_run_any_stage = True

    def __init__(self, saved: SavedRun) -> None:
        super().__init__()
        settings, self.runs, self.probes = saved.settings, saved.runs, saved.probes
        self.device, self.precision = torch.device(settings.device), settings.precision
        self.executor, self.replicas = settings.executor, settings.replicas
        self.channels_last = settings.executor == "channels-last"
        moved = None if settings.same_layers else "the candidate has its weights in other layers"
        self.why_no_layers, self.is_float_copy = settings.why_no_layers or moved, settings.is_float_copy
        self._arithmetic = settings.arithmetic or settings.precision

    @property
    def arithmetic(self) -> str:
        return self._arithmetic

    def why_not(self, stage: str) -> str | None:
        return None if stage in self.runs else f"the saved run has no {stage}"

    def saved_probes(self, name: str, setup: Setup) -> list[tuple[str, Setup]]:
        return [
            (one.label, replace(setup, batch=one.batch, earlier=one.earlier))
            for one in self.probes
            if one.probe == name
        ]

    def run(self, setup: Setup) -> Observation:
        return next((one.run for one in self.probes if one.batch is setup.batch), None) or self.runs[setup.stage][0]

    def outputs(self, setup: Setup) -> Tensors:
        return next(iter(self.runs.values()))[0].outputs

    def watch(self, setup: Setup, layers: Collection[str] = ()) -> Watch:
        run, watch = self.runs[setup.stage]
        return watch if (probed := self.run(setup)) is run else Watch(probed, judged=[])

    def repeating(self, setup: Setup) -> AbstractContextManager[Callable[[], object]]:
        raise BadInput("a saved run can't be run again")


def save(path: Path, saved: SavedRun, redactor: Redactor) -> None:
    settings = saved.settings
    tensors: dict[str, torch.Tensor] = {}

    def stored(name: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            tensors[name] = value
            return {"tensor": name}
        if isinstance(value, dict):
            return {"dict": {key: stored(f"{name}/{key}", item) for key, item in value.items()}}
        if isinstance(value, tuple | list):
            kind = "tuple" if isinstance(value, tuple) else "list"
            return {kind: [stored(f"{name}/{at}", item) for at, item in enumerate(value)]}
        if not isinstance(value, bool | int | float | str | None):
            raise BadInput(f"a run can't be saved with a {type(value).__name__} among its inputs")
        return value

    def stored_stage(stage: str, run: Observation, watch: Watch) -> dict[str, Any]:
        seen = watch.observation
        apart = {} if seen.outputs is run.outputs else {"outputs": seen.outputs, "gradients": seen.gradients}
        return {
            "results": stored(stage, {group: getattr(run, group) for group in _GROUPS}),
            "watched": stored(f"{stage}/watched", apart | {"kept": seen.kept}),
            "decisions": stored(f"{stage}/decisions", [[vars(made) for made in replica] for replica in seen.decisions]),
            "layers": [asdict(layer) for layer in watch.judged or ()],
            "unequal_replicas": run.unequal_replicas,
            "channels_last": watch.channels_last,
        }

    described = {
        "version": VERSION,
        "settings": redactor(asdict(settings)),
        "batch": stored("batch", vars(saved.batch)),
    }
    described["own_weights"] = stored("own_weights", saved.own_weights)
    described["decoded"] = stored("decoded", saved.decoded)
    described["runs"] = {stage: stored_stage(stage, *seen) for stage, seen in saved.runs.items()}
    described["probes"] = stored("probes", [_as_plain(one) for one in saved.probes])
    described |= redactor({"checks": list(map(asdict, saved.checks)), "unchecked": list(map(asdict, saved.unchecked))})
    checkpoint = Checkpoint({name: from_torch(tensor) for name, tensor in tensors.items()})
    text = json.dumps(described)
    checkpoint.metadata = {_KEY: text, f"{_KEY}_digest": _digest(text, checkpoint)}
    writing.save(checkpoint, path, "safetensors", Provenance(settings.model, settings.weights, {}), force=True)


def is_saved_run(path: Path) -> bool:
    try:
        with sources.open_file_source(path) as file:
            return _KEY in file.metadata
    except BadInput:
        return False


def load(source: str) -> SavedRun:
    with sources.open_file_source(source) as file, blaming(f"{source} is a damaged saved run"):
        if _KEY not in file.metadata:
            raise BadInput(f"{source} is not a saved run. Make one with --save-run, or give weights with --candidate.")
        described = json.loads(file.metadata[_KEY])
        if described["version"] not in range(1, VERSION + 1):
            raise BadInput(f"{source} is a saved run of version {described['version']}: upgrade zoo to read it")

        def restored(value: Any) -> Any:
            match value:
                case {"tensor": name}:
                    return to_torch(file[name])
                case {"dict": members}:
                    return {key: restored(item) for key, item in members.items()}
                case {"list": members} | {"tuple": members}:
                    return (list if "list" in value else tuple)(map(restored, members))
            return value

        if file.metadata.get(f"{_KEY}_digest") != _digest(file.metadata[_KEY], file):
            raise BadInput(f"{source} does not match its checksum: it was damaged or changed after it was saved")

        def restored_stage(parts: dict[str, Any]) -> tuple[Observation, Watch]:
            run = Observation(**restored(parts["results"]), unequal_replicas=parts["unequal_replicas"])
            decisions = [[Decision(**made) for made in replica] for replica in restored(parts["decisions"])]
            watched = replace(run, decisions=decisions, **restored(parts.get("watched", {})))
            return run, Watch(watched, [], [LayerResult(**layer) for layer in parts["layers"]], parts["channels_last"])

        return SavedRun(
            Settings(**described["settings"]),
            Batch(**restored(described["batch"])),
            {stage: restored_stage(parts) for stage, parts in described["runs"].items()},
            restored(described["own_weights"]),
            restored(described.get("decoded", {})),
            [Check(**with_todays_status(row)) for row in described.get("checks", ())],
            [Unchecked(**entry) for entry in described.get("unchecked", ())],
            [_as_probed(**one) for one in restored(described.get("probes", {"list": []}))],
            described["version"],
        )


def _as_plain(probed: Probed) -> dict[str, Any]:
    decisions = [[vars(made) for made in replica] for replica in probed.run.decisions]
    batches = {"batch": vars(probed.batch), "earlier": probed.earlier and vars(probed.earlier)}
    return probed._asdict() | batches | {"run": vars(probed.run) | {"decisions": decisions}}


def _as_probed(probe: str, label: str, batch: dict[str, Any], earlier: Any, run: dict[str, Any]) -> Probed:
    decisions = [[Decision(**made) for made in replica] for replica in run["decisions"]]
    observed = replace(Observation(**run), decisions=decisions)
    return Probed(probe, label, Batch(**batch), earlier and Batch(**earlier), observed)


def _digest(text: str, tensors: Checkpoint) -> str:
    return hash_chunks([text.encode(), weights_digest(tensors).encode()])
