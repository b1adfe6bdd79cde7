"""The options of `zoo validate`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any

from zoo.errors import BadInput
from zoo.flags import Flag, given, listed, one_device, one_of, some_of
from zoo.options.shared import FLOORS, BatchOptions, Building, Checked, Floors

STAGES = ("inference", "training")
PRECISIONS = ("fp32", "tf32", "bf16", "fp16")
STORED = "stored"  # as a precision: that of the weights in their files
ALGORITHMS = ("reproducible", "fastest")
ONNX_EXECUTOR = "onnxruntime"
EXECUTORS = ("eager", "channels-last", "export", "compile", "recompute", "data-parallel", ONNX_EXECUTOR)
PROBES = (
    *("generation", "second-call", "batch-sizes", "other-sizes", "varied-inputs", "large-inputs", "strided-inputs"),
    *("second-step", "strided-step", "frozen-step", "dropout", "none"),
)
ABOUT_TRAINING = ("steps", "optimizer", "loss", "candidate_optimizer")
ABOUT_A_SERVER = ("server", "server_model", "server_timeout")
ABOUT_THE_VERDICT = (
    *ABOUT_A_SERVER,
    "base",
    "exact",
    "probe",
    "allow",
    "strict",
    "record",
    "tolerances",
    "save_run",
    "run",
    "repro",
    "expect",
    "output",
    *FLOORS,
)


@dataclass(kw_only=True)
class _Judging(Checked):
    device: Annotated[str, Flag("Where to run.", "auto|cpu|gpu|cuda:N", choices=("auto", "cpu", "gpu"))] = "auto"
    provider: Annotated[
        str | None, Flag("ONNX Runtime's execution provider: cpu, cuda, tensorrt, webgpu, or any other.", "NAME")
    ] = None
    candidate: Annotated[
        Any, Flag("Weights, a folder, an ONNX or GGUF file, or a factory to judge against MODEL.", "FILE", str)
    ] = None
    base: Annotated[
        Any, Flag("What MODEL was fine-tuned from. The candidate must have 90% of the change.", "MODEL", str)
    ] = None
    server: Annotated[
        str | None, Flag("An OpenAI-compatible endpoint to judge against MODEL. Its key is in ZOO_API_KEY.", "URL")
    ] = None
    server_model: Annotated[str | None, Flag("The server's name for the model, if it has several.", "NAME")] = None
    server_timeout: Annotated[float, Flag("How long the server may take for one reply.", "SECONDS")] = 120.0
    checks: Annotated[
        str | Sequence[str], Flag("inference, training, or both, which is the default.", "LIST", str, choices=STAGES)
    ] = STAGES
    precision: Annotated[
        str,
        Flag(
            "fp32, tf32, bf16, fp16, or stored: the weights' own, with no autocast.",
            "NAME",
            choices=(*PRECISIONS, STORED),
        ),
    ] = "fp32"
    algorithms: Annotated[str, Flag("reproducible or fastest.", "NAME", choices=ALGORITHMS)] = "reproducible"
    executor: Annotated[str, Flag(f"{', '.join(EXECUTORS[:-1])} or {EXECUTORS[-1]}.", "NAME", choices=EXECUTORS)] = (
        "eager"
    )
    exact: Annotated[bool, Flag("Also demand the same bits as the eager run on this device.")] = False
    output: Annotated[Sequence[str], Flag("Judge only this output. Repeatable.", "NAME", list[str])] = ()
    probe: Annotated[
        Sequence[str], Flag("Run only this probe, or none. Repeatable.", "NAME", list[str], choices=PROBES)
    ] = ()
    allow: Annotated[Sequence[str], Flag("Accept a difference in this check. Repeatable.", "CHECK", list[str])] = ()
    strict: Annotated[bool, Flag("Fail if anything that could be observed was not.")] = False
    optimizer: Annotated[str, Flag("sgd, adam, adamw, adagrad or adadelta, with options.", "adam:lr=1e-3")] = "sgd"
    steps: Annotated[int, Flag("How many training steps.", "N")] = 1
    freeze_norm: Annotated[bool, Flag("Train with batch norm's statistics frozen.")] = False
    record: Annotated[bool, Flag("Measure several seeds, and write the limits to MODEL.toml.")] = False
    tolerances: Annotated[str | None, Flag("The folder of records. Default: ./tolerances.", "DIR")] = None
    save_run: Annotated[str | None, Flag("Keep the batch and what this machine computed.", "FILE")] = None
    run: Annotated[str | None, Flag("Judge a saved run. It needs no GPU.", "FILE")] = None
    repro: Annotated[str | None, Flag("After a failure, write a script here that shows it without zoo.", "DIR")] = None
    expect: Annotated[str | None, Flag("The logits or output that --inputs should give.", "FILE")] = None
    labels: Any = None
    loss: Annotated[Any, Flag("cross-entropy, bce, mse, l1, model, or file.py:function.", "NAME", str)] = None
    candidate_optimizer: Callable[..., Any] | None = None  # makes the candidate's optimizer from its module


@dataclass(kw_only=True)
class ValidateOptions(BatchOptions, Building, Floors, _Judging):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.device = one_device(str(self.device))
        if self.provider is not None:
            if self.device not in ("auto", "cpu") or not self.provider.strip():
                raise BadInput("--provider takes a name, and chooses where the graph runs: leave --device out.")
            self.device = "cpu"
        asked = some_of("--checks", self.checks, STAGES)
        self.checks = tuple(stage for stage in STAGES if stage in asked)
        self.precision = one_of("--precision", self.precision, (*PRECISIONS, STORED))
        self.algorithms = one_of("--algorithms", self.algorithms, ALGORITHMS)
        self.executor = one_of("--executor", self.executor, EXECUTORS)
        self.output, self.allow = listed(self.output), listed(self.allow)
        self.probe = tuple(one_of("--probe", name.replace(" ", "-"), PROBES) for name in listed(self.probe))
        if self.steps < 1:
            raise BadInput(f"--steps must be at least 1, not {self.steps}.")
        if "training" not in self.checks:
            self.refuse(ABOUT_TRAINING, "it is about training, which --checks leaves out")
        if "inference" not in self.checks:
            self.refuse(("expect", *FLOORS), "it is about inference, which --checks leaves out")
        if self.save_run or self.run or self.record:
            self.refuse(("steps",), "a saved run and a record each describe one step")
            self.refuse(("output",), "a saved run and a record each describe all outputs")
        if self.precision == STORED:
            alone = ("candidate", "executor", "exact", "save_run", "run", "steps", "optimizer", "candidate_optimizer")
            self.refuse(alone, "--precision stored runs the model itself, eagerly and with no optimizer")
        if self.record:
            self.refuse(("candidate",), "a record holds the limits of the model itself")
            self.refuse(("allow", "repro"), "a record is made only of runs that pass as they are")
        if self.run:
            self.refuse(
                ("save_run", "record", "exact", "repro", "provider"), "--run judges what another machine computed"
            )
            own = ("candidate", "base", "candidate_optimizer", "inputs", "labels", "data", "input_shape", "batch_size")
            self.refuse(own, "a saved run has its own candidate and batch")
        if self.server is None:
            self.refuse(ABOUT_A_SERVER, "it goes with --server")
        else:
            self._refuse_beside_a_server()
        if self.expect and self.data:
            raise BadInput("--expect holds the outputs for one batch: give that batch with --inputs.")

    def _refuse_beside_a_server(self) -> None:
        if not 0 < self.server_timeout < 1e6 or "inference" not in self.checks:
            raise BadInput("--server judges inference, and --server-timeout takes a positive number of seconds.")
        of_the_model = ("checkpoint", "key", "map_file", "model_args", "random_weights", "task", "seed", "base")
        used = (*ABOUT_A_SERVER, *of_the_model, "checks", "allow", "strict", "max_kl", "min_cosine", "input_shape")
        unused = [item.name for item in fields(self) if item.name not in (*used, *["device"] * (self.device == "cpu"))]
        self.refuse(unused, "the server runs the model in its own way, on zoo's prompts")

    def refuse(self, names: Sequence[str], why: str) -> None:
        """An option that would change nothing is refused, never ignored."""
        if found := given(self, *names):
            raise BadInput(f"{found[0]} does not apply: {why}. Leave it out.")
