"""How far two decoders' predictions are apart. The logits pass by in slices of the vocabulary."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from zoo.converters.language.decoder import Decoder
from zoo.progress import progress

_LOGITS_AT_ONCE = 1 << 19
_BEST_SNR_DB = 150.0  # float32 shows no more


@dataclass(frozen=True)
class Distance:
    kl: float  # in nats, the mean over positions
    kl_error: float
    top1: float
    snr_db: float


def distance(reference: Decoder, candidate: Decoder | np.ndarray, ids: np.ndarray) -> Distance:
    """The candidate may be its logits, with a row for each token."""
    count = ids.size
    peaks, best = np.full((2, count), -np.inf), np.zeros((2, count), int)
    totals, gaps, signal, noise = np.zeros((2, count)), np.zeros(count), 0.0, 0.0
    steps = (1 + isinstance(candidate, Decoder)) * len(ids) * reference.settings.blocks
    width = max(1, _LOGITS_AT_ONCE // count)
    # What is not finite shows in the result.
    with np.errstate(all="ignore"), progress("running the file and its source", steps) as advance:
        slices = zip(*(_logits(own, ids, width, advance) for own in (reference, candidate)), strict=True)
        for start, pair in zip(range(0, reference.settings.vocabulary, width), slices, strict=True):
            logits = np.stack(pair).astype(np.float64)
            higher = np.maximum(peaks, logits.max(-1))
            best = np.where(higher > peaks, start + logits.argmax(-1), best)
            shrink, shares, gap = np.exp(peaks - higher), np.exp(logits - higher[..., None]), logits[0] - logits[1]
            totals = totals * shrink + shares.sum(-1)
            gaps = gaps * shrink[0] + (shares[0] * gap).sum(-1)
            peaks, signal, noise = higher, signal + np.square(logits[0]).sum(), noise + np.square(gap).sum()
        normalizers = peaks + np.log(totals)
        each = gaps / totals[0] - normalizers[0] + normalizers[1]
        kl, error = float(each.mean()), float(each.std() / math.sqrt(count))
        snr_db = float(np.minimum(10 * np.log10(signal / noise), _BEST_SNR_DB)) if noise else _BEST_SNR_DB
    return Distance(max(kl, 0.0) if math.isfinite(kl) else math.inf, error, float((best[0] == best[1]).mean()), snr_db)


def _logits(
    model: Decoder | np.ndarray, ids: np.ndarray, width: int, advance: Callable[[float], None]
) -> Iterator[np.ndarray]:
    if not isinstance(model, Decoder):
        return (model[:, start : start + width] for start in range(0, model.shape[1], width))
    batches = np.array_split(ids, min(len(ids), -(-ids.size // 512)))
    states = np.concatenate([model.last_states(part, advance) for part in batches]).reshape(ids.size, -1)
    return (states @ rows.T for _, rows in model.rows_of(model.head, width))
