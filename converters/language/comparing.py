"""How far two decoders' predictions are apart. The logits pass by in slices of the vocabulary."""

import math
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


def distance(reference: Decoder, candidate: Decoder, ids: np.ndarray) -> Distance:
    decoders, count = (reference, candidate), ids.size
    peaks, best = np.full((2, count), -np.inf), np.zeros((2, count), int)
    totals, gaps, signal, noise = np.zeros((2, count)), np.zeros(count), 0.0, 0.0
    steps = 2 * len(ids) * reference.settings.blocks
    # What is not finite shows in the result.
    with np.errstate(all="ignore"), progress("running the file and its source", steps) as advance:
        states = [np.concatenate([own.last_states(part, advance) for part in _in_batches(ids)]) for own in decoders]
        slices = (own.rows_of(own.head, max(1, _LOGITS_AT_ONCE // count)) for own in decoders)
        for (start, first), (_, second) in zip(*slices, strict=True):
            pairs = zip(states, (first, second), strict=True)
            logits = np.stack([held.reshape(count, -1) @ rows.T for held, rows in pairs]).astype(np.float64)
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


def _in_batches(ids: np.ndarray) -> list[np.ndarray]:
    return np.array_split(ids, min(len(ids), -(-ids.size // 512)))
