"""Every reason for which an error beyond its limit may pass. Each has a scope and a bound, and needs evidence."""

from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

from zoo.tasks.figures import TOP1
from zoo.validate.core.findings import Evidence
from zoo.validate.core.report import NODES
from zoo.validate.policy.limits import END_TO_END, GENERATION, OTHER_BATCHES, OTHER_STEPS, SNR

_FLOATS = ("fp32", "tf32", "fp16", "bf16")
_OF_OUTPUTS = ("outputs", "outputs by part", "expected", "watched run", *GENERATION, *OTHER_BATCHES, "dropout")
_OF_A_RUN = (*dict.fromkeys((*END_TO_END, *_OF_OUTPUTS)), "unwatched gradients", *OTHER_STEPS, "inner values")
_NODES = tuple(NODES.values())
_WEIGHTS = ("tensors",)


@dataclass(frozen=True)
class Allowance:
    name: str
    scope: tuple[str, ...]  # the checks
    shown_by: str  # its evidence, in words
    evidence: Evidence | None = None  # None where the measurement itself leaves the allowed part out
    times: float = inf  # The limit becomes this many times the evidence,
    most: float | None = None  # up to this, or else to the check's own cap.
    bound: str = ""  # in words, where those two don't say it
    arithmetics: tuple[str, ...] = (*_FLOATS, "int8")
    stages: tuple[str, ...] = ("weights", "inference", "training")
    least_share: float = 0.0  # of the check's cap, that the evidence must reach
    needs_a_closer_check: bool = False  # Without one, the result is inconclusive.
    beside_a_record: bool = False


class Spread(NamedTuple):
    """A root mean square of errors: in steps, or else as a share of the values' own."""

    steps: float
    share: float = 0.0


# Of weights, in steps of their encoding.
HALF_A_STEP, LEAST_STEP, LEAST_HALF_STEP = 0.51, 1e-4, 2.5e-7  # ONNX's converters lift what is below 1e-7 to that.
LEAST_ROW = 1e-3  # of the tensor's largest value
COMPUTED_STEPS = 4
ROW_STEPS, PEAK_STEPS, BEYOND_CHANCE = 0.87, 4.0, 6.0  # The first is three times what rounding to the nearest loses.
NEAREST_TIMES, LEAST_GAIN_DB = 1.5, 1.0
FEW_BITS, CLIPPED, FAINT_ROW = 7, 0.6, 0.1
FITTED = (Spread(ROW_STEPS), Spread(1.2), Spread(1.75, 0.35), Spread(1.75, 0.75))  # all, a row, a column, a run
LEFT_OVER, BEYOND_NOISE = 0.03, 8
BIAS_STEPS = 1.75
MUCH_FURTHER_DB, MOST_ROWS, SOME_ROWS = 12, 0.5, 0.25
# Of runs.
OWN_SCALE, NEIGHBOURS_SCALE = 0.1, 0.01
WEIGHT_EPSILONS, APPROXIMATED_EPSILONS = 1.5, 4
TIED_OUTPUTS = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 5e-3, "bf16": 3e-2, "int8": 3e-2}  # of the largest score
TIE_MARGINS, LEAST_AGREEMENT = (0.3, 0.3, 0.17, 0.03), 0.5  # by rounding: 3 times the noise at its floor in decibels
CONVINCING, LEAST_SNR_DB = 0.95, 0.0

_BASELINE = "The baseline error: of the reference's code on the CPU, in the candidate's arithmetic"
_IN_ORDER = "The reference with its products of 1,024 terms or more summed in one float32 accumulator, as on a GPU"
_DISTURBED = "The reference with each operator's operands moved by one rounding, for that tensor"
_NUDGE = "The candidate again, with the 16-bit tensors that have no counterpart in the model moved by half a step"
_SENSITIVE = "The baseline error alone is past a third of the cap, and the layers or a float32 copy are judged"

DERIVED = Allowance("derived", _OF_A_RUN, _BASELINE, Evidence.BASELINE, 10, arithmetics=_FLOATS)
COMPUTED = Allowance(
    "computed", _WEIGHTS, "The model's code computes it, as in folding a norm", Evidence.COMPUTED, most=2e-5
)
LAYER_SUMS = Allowance(
    "long sums in a layer", ("layers",), _IN_ORDER, Evidence.IN_ORDER, 3, 1e-2, arithmetics=("fp32",)
)
CONSTANTS = Allowance(
    "rounded constants", (*_OF_A_RUN, "layers", "layer gradients"), _NUDGE, Evidence.CONSTANTS, 3, 1e-1
)
ROUNDING = Allowance(
    "rounding",
    _OF_A_RUN,
    "The effect of rounding on the outputs, where a quantizer rescaled or corrected the weights",
    Evidence.ROUNDING,
    3,
    1e-1,
)
LIBRARY = Allowance(
    "accepted",
    (*_OF_A_RUN, "layers", "layer gradients", "decisions", *_NODES),
    "`--record` saw a GPU library's kernel lose this, and the run passes without that kernel",
    times=3,
    most=1e-2,
    bound="3 times the recorded error, up to 1e-2 for a layer and 1e-1 end to end",
)
NEAR_TIES = Allowance(
    "near ties",
    (TOP1,),
    "The model's own scores for the two choices",
    bound=f"A choice agrees within {TIE_MARGINS[1]} (int8), {TIE_MARGINS[2]} (bf16) or {TIE_MARGINS[3]} (fp16) "
    f"standard deviations of the scores. {LEAST_AGREEMENT:.0%} must agree outright",
)
FIGURES_DECIDE = Allowance(
    "the task's figures",
    (SNR,),
    f"The task has a figure with a floor. Top-1 alone must be {CONVINCING:.0%}, over more than one class",
    bound=f"Down to {LEAST_SNR_DB:g} dB",
)


def _of_weights(name: str, evidence: Evidence, shown_by: str, bound: str) -> Allowance:
    return Allowance(name, _WEIGHTS, shown_by, evidence, most=inf, bound=bound)


def _sensitive(name: str, stage: str, most: float) -> Allowance:
    where = {"arithmetics": _FLOATS[1:], "stages": (stage,), "least_share": 1 / 3}
    how = {"needs_a_closer_check": True, "beside_a_record": True}
    return Allowance(name, _OF_A_RUN, _SENSITIVE, Evidence.BASELINE, 10, most, **where, **how)  # type: ignore[arg-type]


def _ill_conditioned(name: str, stage: str, most: float) -> Allowance:
    shown_by = f"{_DISTURBED}. That is past a tenth of the cap, and the layers are judged"
    changes = {"shown_by": shown_by, "evidence": Evidence.DISTURBED, "arithmetics": ("fp32",), "least_share": 0.1}
    return replace(_sensitive(name, stage, most), **changes)  # type: ignore[arg-type]


ALLOWANCES = [
    Allowance(
        "encoding",
        ("tensors", "tied copies"),
        "The tensor's type and layout, on the model's values. The file's own scales don't count",
        bound=f"Half a step, or {COMPUTED_STEPS // 2} for a tensor that was computed in 16 bits",
    ),
    COMPUTED,
    _of_weights(
        "compensated rounding",
        Evidence.COMPENSATED,
        f"The file declares it, or the outputs lose at most {NEAREST_TIMES} times what rounding to the nearest does"
        f". With other scales than the model's, and values out of order, they must gain {LEAST_GAIN_DB:g} dB by that",
        f"{ROW_STEPS} steps for each row's root mean square and {PEAK_STEPS:g} for any value, with no trend",
    ),
    _of_weights(
        "fitted scales",
        Evidence.FITTED,
        f"The same, for blocks of under {FEW_BITS} bits",
        f"{FITTED[0].steps} steps for the whole and {FITTED[1].steps} for a row, with no trend. {FITTED[2].steps} for "
        f"a column or 32 neighbours, or else {FITTED[2].share:.0%} and {FITTED[3].share:.0%} of their size. "
        f"No value loses {CLIPPED:.0%} of its row's largest",
    ),
    _of_weights(
        "rescaled channels",
        Evidence.RESCALED,
        "A factor for each channel fits it, and a neighbour's factors undo these",
        f"The factors cancel to {LEFT_OVER:.0%}",
    ),
    _of_weights(
        "corrected bias",
        Evidence.CORRECTED,
        "It is a quantizer's 32-bit bias, or that of a matrix that was changed",
        f"{BIAS_STEPS} times its matrix's rounding, or else the batch reaches it",
    ),
    _of_weights(
        "made up for",
        Evidence.MADE_UP_FOR,
        f"By itself it would move the outputs {MUCH_FURTHER_DB} dB further than the candidate is",
        "Rows that the batch does not reach must fit the others' factor or linear map",
    ),
    _of_weights(
        "folded",
        Evidence.FOLDED,
        "The candidate has no such tensor, and the outputs on this batch depend on it",
        f"Without a matrix, they would be {MUCH_FURTHER_DB} dB further off than they are",
    ),
    DERIVED,
    Allowance("long sums", _OF_A_RUN, _IN_ORDER, Evidence.IN_ORDER, 3, arithmetics=("fp32",)),
    LAYER_SUMS,
    Allowance("ill-conditioned layer", ("layers", "layer gradients", *_NODES), _DISTURBED, Evidence.DISTURBED, 5, inf),
    Allowance(
        "long sums in a node",
        _NODES,
        "One rounding, times the root of its number of terms",
        Evidence.IN_ORDER,
        1.5,
        1e-1,
    ),
    Allowance(
        "open to the kernel",
        (*_NODES, "inner values"),
        "The node's operator and type",
        bound=f"One code of a quantizer, {APPROXIMATED_EPSILONS} epsilons of 1 for a sigmoid and its kin, "
        "a value too small or too large for its type, and the order of equal scores in TopK",
    ),
    Allowance(
        "sensitive graph",
        ("watched run",),
        "One rounding in each node moves the outputs that far, and the inner values are judged",
        Evidence.AMPLIFIED,
        10,
        inf,
    ),
    Allowance("large angles", GENERATION[2:], "The baseline error", Evidence.BASELINE, 3, 5e-2),
    CONSTANTS,
    ROUNDING,
    Allowance(
        "int8 activations",
        _OF_A_RUN,
        "The reference with its products' inputs and results in 8 bits, for a candidate that has no float copy",
        Evidence.BASELINE,
        4,
        arithmetics=("int8",),
    ),
    Allowance(
        "unseen ties",
        ("gradients", "unwatched gradients", *OTHER_STEPS),
        "A ReLU or a max pool of the reference is near a tie that the run did not show",
        Evidence.UNSEEN_TIES,
        beside_a_record=True,
    ),
    Allowance(
        "drift",
        ("decisions",),
        "The baseline error of the outputs",
        Evidence.DRIFT,
        30,
        inf,
    ),
    Allowance(
        "flips",
        ("decisions",),
        "The baseline's own flips",
        Evidence.BASELINE,
        2,
        inf,
        arithmetics=(*_FLOATS[1:], "int8"),
    ),
    _sensitive("sensitive outputs", "inference", 0.5),
    _sensitive("sensitive step", "training", inf),
    _ill_conditioned("ill-conditioned outputs", "inference", 0.5),
    _ill_conditioned("ill-conditioned step", "training", inf),
    Allowance(
        "cancelling parts",
        ("outputs by part",),
        "Its baseline error is past a tenth of the cap",
        bound="That part is left to the check of the whole",
    ),
    Allowance(
        "lost in a probe",
        (*OTHER_BATCHES, *OTHER_STEPS),
        "The baseline error of that tensor is at least a third of the candidate's, and that is past the cap",
        bound="That tensor is left to the first batch",
    ),
    Allowance(
        "tied outputs",
        _OF_OUTPUTS,
        "The reference's own scores behind an argmax, an order, a comparison or a rounding that the model returns",
        bound="; ".join(f"{TIED_OUTPUTS[name]:.0e}".replace("e-0", "e-") for name in ("fp32", "fp16", "bf16"))
        + " of the largest score from a tie",
    ),
    Allowance(
        "zero gradients",
        ("gradients", "layer gradients", "buffers"),
        "The sizes of the reference's tensors",
        bound=f"The scale is at least {OWN_SCALE:.0%} of its layer's, and {NEIGHBOURS_SCALE:.0%} of its neighbours'",
    ),
    Allowance(
        "sums over the batch",
        ("gradients", "layer gradients"),
        "The terms of a parameter's gradient",
        bound="An epsilon times twice their magnitudes and the norm of their partial sums, "
        "plus each partial sum at which a term repeats",
    ),
    Allowance(
        "subnormal values",
        ("layers", "layer gradients"),
        "The values are float16's, also where autocast has widened them",
        bound="6e-8, its step near zero",
    ),
    Allowance(
        "rounded weight",
        ("update",),
        "The update is read from the weight",
        bound=f"{WEIGHT_EPSILONS} epsilons of the weight",
    ),
    LIBRARY,
    NEAR_TIES,
    FIGURES_DECIDE,
]
