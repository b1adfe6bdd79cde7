"""Where llama.cpp stops: at a file's three named end tokens, and at those that it knows by their text.

It also feeds the end-of-turn token to the model when a user interrupts, so that one must be what ends a turn.
"""

from collections.abc import Sequence

from zoo.checkpoints.checkpoint import listing
from zoo.errors import BadInput

TURN_ENDS = ("<|eot_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<EOT>", "_<EOT>")
MESSAGE_END = "<|eom_id|>"
KNOWN_BY_TEXT = (*TURN_ENDS, MESSAGE_END, "<|endoftext|>", "<|end_of_text|>")
# Only recent builds know these, so zoo's own files do not count on it.
KNOWN_LATELY = (
    *("</s>", "<eos>", "[EOS]", "[EOT]", "<|eot|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<turn|>"),
    *("<end_of_utterance>", "<|tool_response>", "<｜end▁of▁sentence｜>", "[e~[", "<|ifm|im_end|>"),  # noqa: RUF001
    *("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
)


def end_of_turn(tokens: Sequence[str], ends: Sequence[int]) -> int | None:
    """The one among the model's end tokens, if its text says so."""
    return next((index for index in ends if tokens[index] in TURN_ENDS), None)


def named_ends(tokens: Sequence[str], ends: Sequence[int]) -> dict[str, int]:
    """By role. The first of `ends` is the tokenizer's own."""
    if not ends:
        raise BadInput(
            "the model names no end token, and llama.cpp would stop at an ordinary one. "
            "Set eos_token in tokenizer_config.json, or eos_token_id in config.json."
        )
    named = {"eos": ends[0]}
    if MESSAGE_END in (texts := [tokens[index] for index in ends]):
        named["eom"] = ends[texts.index(MESSAGE_END)]
    if (turn := end_of_turn(tokens, ends)) is not None:
        named["eot"] = turn
    unknown = [index for index in ends[1:] if tokens[index] not in KNOWN_BY_TEXT]
    # A token that ends no turn goes where it displaces none that llama.cpp would find by itself.
    free = ["eom"] if turn is not None else ["eom", "eot"] if set(tokens) & set(TURN_ENDS) else ["eot", "eom"]
    if lost := unknown[len(free) :]:
        raise BadInput(
            f"a GGUF file has no place for the end tokens {listing([tokens[index] for index in lost])}, so llama.cpp "
            "would not stop at them. Take those that it need not stop at out of eos_token_id in the model's configs."
        )
    return named | dict(zip(free, unknown, strict=False))
