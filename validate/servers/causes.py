"""The likely cause of a server's KL: the first variant of the reference that it fits, or else the one as far off."""

import math
from collections.abc import Callable, Sequence

import torch

from zoo.validate.servers import variants
from zoo.validate.servers.scoring import Scored, Scorer, Variant

_EXPLAINED = 0.25  # What is left of the KL under a variant that is its cause.
_FEW_BITS, _WITHIN = 7, 4
TEMPLATE = "its chat template is not the model's"
_WEIGHTS = "its weights have about four bits. If you mean that, say so with --max-kl"
_CACHE = "its cache has about four bits"


def cause_of(
    texts: Sequence[Scored], scorer: Scorer, rows: int, bits: float | None, without_template: Callable[[], float]
) -> str:
    """`bits` are each weight's, if the server says. `without_template` gives its KL on a prompt as plain text."""
    own = _mean([text.kl() for text in texts])
    if not math.isfinite(own):
        return "its log-probabilities are not finite, as after an overflow of float16"
    if without_template() < _EXPLAINED**2 * own:
        return f"likely, {TEMPLATE}: it is right on the same prompt as plain text"

    def distances(variant: Variant) -> tuple[float, float]:
        """Of the server from it, and of it from the model."""
        runs = list(zip(texts, scorer.under(variant, texts), strict=True))
        return _mean([text.kl(exact=run) for text, run in runs]), _mean([text.kl(found=run) for text, run in runs])

    rotations = [(distances(one)[0], base) for base, one in variants.other_rotations(scorer.reference.weights)]
    if rotations and min(rotations)[0] < _EXPLAINED * own:
        return f"likely, its rotary base is {min(rotations)[1]:,}, with no scaling"
    (left, of_weights), (_, of_cache) = map(distances, (variants.four_bit_weights(rows), variants.FOUR_BIT_CACHE))
    if (bits is not None and bits < _FEW_BITS) or (bits is None and left < 2 * _EXPLAINED * own):
        return f"likely, {_WEIGHTS}"
    sizes = {_CACHE: of_cache} | ({_WEIGHTS: of_weights} if bits is None else {})
    apart = {cause: abs(math.log(max(size, 1e-30) / own)) for cause, size in sizes.items()}
    if alike := [cause for cause in sorted(apart, key=apart.__getitem__) if apart[cause] < math.log(_WITHIN)]:
        return f"likely, {alike[0]}" + "".join(f". Or else {cause}" for cause in alike[1:])
    return "it may have other weights, another setting or a faulty kernel: no usual rounding or rotary base explains it"


def _mean(parts: list[torch.Tensor]) -> float:
    return float(torch.cat(parts).mean())
