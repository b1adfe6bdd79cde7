"""Does a server give the model's embeddings?"""

from collections.abc import Iterator
from typing import Any

import torch

from zoo.errors import BadInput
from zoo.models.batch import Batch
from zoo.models.hard_texts import shipped_text
from zoo.tasks.base import mean_of
from zoo.tasks.embed import SENTENCE
from zoo.tasks.figures import COSINE, OWN_COSINE, Figure
from zoo.validate.core.findings import Fault, Finding, FineTune, Floored
from zoo.validate.core.reference import Reference
from zoo.validate.core.runtime import Setup, Tensors
from zoo.validate.measure import shares
from zoo.validate.measure.case import Base
from zoo.validate.servers.protocol import Server

_TEXTS, _MOST_TOKENS = 24, 120  # Servers cut longer texts, each in its own way.


def findings(server: Server, task: Any, reference: Reference, base: Base | None) -> Iterator[Finding]:
    tokenizer = task.medium.tokenizer
    if tokenizer is None or task.steps is None:
        raise BadInput(
            "the model has no tokenizer, or no modules.json that says how to pool. --task embed takes the mean."
        )
    lines = [line.strip() for line in shipped_text().splitlines() if line.strip() and line.isascii()]
    most = min(_MOST_TOKENS, task.medium.longest(_MOST_TOKENS))
    texts = [
        text[: most - 8] if len(tokenizer(text, verbose=False)["input_ids"]) > most else text
        for text in dict.fromkeys(lines)
    ]
    texts = texts[:: max(len(texts) // _TEXTS, 1)][:_TEXTS]

    def embedded(weights: Tensors) -> torch.Tensor:
        batch = Batch(dict(tokenizer(texts, padding=True, return_tensors="pt")), 0)
        outputs = reference.original.run(Setup(batch, reference.weights | weights)).outputs
        return torch.nn.functional.normalize(task.derived(outputs, batch)[SENTENCE].double())

    rows, exact = [*server.embed(texts[:1]), *server.embed(texts[1:])], embedded({})
    if sizes := {len(row) for row in rows} - {exact.shape[1]}:
        yield Fault("inference", COSINE, f"its embeddings have {min(sizes)} values, and the model's {exact.shape[1]}")
        return
    found = torch.nn.functional.normalize(torch.tensor(rows, dtype=torch.float64))
    cosines = torch.cosine_similarity(found, exact).nan_to_num(-1)
    # Some models put all texts close together, so that a wrong pooling has a high cosine too.
    apart = torch.cosine_similarity(found - found.mean(0), exact - exact.mean(0)).nan_to_num(-1)
    lowest = Figure(COSINE, float(cosines.min()), "cosine")
    hint = "look at its pooling, its prefix and its tokenizer"
    yield Floored(lowest, f"the worst of {len(texts)} texts", hint, [mean_of("mean cosine", cosines, "cosine")])
    yield Floored(mean_of(OWN_COSINE, apart, "cosine"), f"{len(texts)} texts, less their mean", hint)
    if base:
        yield FineTune(None, {}, shares.share(shares.IN_PREDICTIONS, shares.sums(found, exact, embedded(base.weights))))
