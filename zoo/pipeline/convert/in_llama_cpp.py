"""Runs a new GGUF file in llama.cpp, where that is installed, before the file gets its name."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from zoo.checkpoints.checkpoint import Checkpoint
from zoo.converters.language.comparing import distance
from zoo.converters.language.decoder import Decoder
from zoo.converters.language.texts import Texts
from zoo.errors import CheckFailed, Unavailable
from zoo.models.gguf.engine import Crashed, Engine, arithmetic_of, why_no_llama_cpp
from zoo.models.gguf.token_ids import id_differences
from zoo.options import Floors
from zoo.pipeline.convert.language import EXACT_KL
from zoo.pipeline.convert.result import Conversion
from zoo.progress import progress
from zoo.tasks.figures import KL
from zoo.validate.policy import limits

_TOKENS = 64  # All their logits are held at once.
_ROUNDINGS = {"fp16": "float16", "bf16": "bfloat16", "int8": "int8"}


@progress("running the file in llama.cpp")
def check_in_llama_cpp(
    path: Path, written: Checkpoint, decoder: Decoder, texts: Texts, tokenizer: Any, asked: Floors, result: Conversion
) -> None:
    """`decoder` runs the file's own weights, so only llama.cpp's rounding of activations lies between the two."""
    ids, rounding = texts.test[0, :_TOKENS], _ROUNDINGS.get(arithmetic_of(written))
    try:
        if why := why_no_llama_cpp():
            raise Unavailable(why)
        with closing(Engine(path, exact=rounding is None)) as engine:
            differences = id_differences(engine, tokenizer)
            logits = engine.logits(ids, np.arange(len(ids)), np.zeros_like(ids))
    except Unavailable as error:
        result.unchecked.append({"what": "llama.cpp", "why": str(error)})
        return
    except Crashed as crash:
        raise CheckFailed(f"the file was discarded, as {crash}") from None
    for name, difference in differences.items():
        if difference:
            raise CheckFailed(f"the file was discarded, as llama.cpp gives other {name}: {difference}")
    kl = distance(decoder, logits, ids[None]).kl
    ceiling = max((rounding and limits.FLOORS[KL].of(rounding)) or EXACT_KL, asked.max_kl or 0)
    measured = f"a KL of {kl:.1e} from its decoded weights on {len(ids)} tokens (ceiling {ceiling:g})"
    if not kl <= ceiling:
        advice = (
            "Its activations may overflow float16: try --dtype bf16" if rounding == "float16" else "--max-kl moves that"
        )
        raise CheckFailed(f"the file was discarded, as in llama.cpp it has {measured}. {advice}.")
    result.checks.append(f"ran in llama.cpp: the tokenizer's ids on hard texts, and {measured}")
