"""A tokenizer's files as GGUF metadata. tokenizer.json is the truth, and the other files name the special tokens."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from gguf import TokenType

from zoo.checkpoints.checkpoint import listing
from zoo.checkpoints.huggingface import model_files
from zoo.checkpoints.huggingface.configs import Config
from zoo.checkpoints.huggingface.model_config import read_config
from zoo.errors import BadInput, blaming
from zoo.models.gguf.ends import named_ends
from zoo.models.gguf.splitting import flat, inexpressible, is_a_run_of_spaces, splitting_of

TOKENIZER = "tokenizer.json"
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_BYTES = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_NO_MERGE = -1e9
_PHI, _NOT_STRIPPING = re.compile("phi-?3", re.I), ("<unk>", "<s>", "<|endoftext|>")


def vocabulary_metadata(files: Mapping[str, Path], config: Config, rows: int, notes: list[str]) -> dict[str, Any]:
    """`rows` is the size of the model's token table, which may be padded."""
    if TOKENIZER not in files:
        raise BadInput(
            f"a GGUF file holds its tokenizer, and the model has no {TOKENIZER}. Save one beside its config."
        )
    tokenizer = read_config(files[TOKENIZER])
    named = _optional(files, "special_tokens_map.json") | _optional(files, "tokenizer_config.json")
    generation = _optional(files, model_files.GENERATION_CONFIG)
    with blaming("the tokenizer's files are malformed"):
        splitting = splitting_of(tokenizer)
        tokens, kinds = _tokens(tokenizer, named, rows)
        roles = _roles(tokenizer, named, tokens, [generation, config], notes)
        merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in tokenizer["model"]["merges"]]
        own: dict[str, Any] = {"model": splitting.model, "pre": splitting.name, "tokens": tokens, "token_type": kinds}
        if splitting.model == "llama":
            own |= {"scores": _scores(tokens, kinds, merges), "add_space_prefix": splitting.adds_space}
        elif not merges:
            raise inexpressible("it has no merges")
        else:
            own["merges"] = [" ".join(pair) for pair in merges]
        templates = _templates(files, named)
    if splitting.difference:
        notes.append(splitting.difference)
    return (
        {f"tokenizer.ggml.{key}": value for key, value in (own | roles).items()}
        | templates
        | _sampling(generation, notes)
    )


def name_for(name: str, files: Mapping[str, Path]) -> str:
    """It is by a model's name that llama.cpp has special tokens take the spaces after them, as Phi-3's do."""
    if _strips_as_phi(read_config(files[TOKENIZER]).get("added_tokens") or ()):
        return name if _PHI.search(name) else f"{name} (phi3)"
    return _PHI.sub("Phi 3", name)


def _strips_as_phi(added: Collection[Config]) -> bool:
    stripping = {token["content"] for token in added if token.get("rstrip")}
    others = {token["content"] for token in added} - stripping
    return "</s>" in stripping and others == set(_NOT_STRIPPING)


def _optional(files: Mapping[str, Path], name: str) -> Config:
    return {key: value for key, value in read_config(files[name]).items() if value is not None} if name in files else {}


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _tokens(tokenizer: Config, named: Config, rows: int) -> tuple[list[str], list[int]]:
    texts = {index: text for text, index in tokenizer["model"]["vocab"].items()}
    added = {int(index): token for index, token in named.get("added_tokens_decoder", {}).items()}
    added |= {token["id"]: token for token in tokenizer.get("added_tokens") or ()}
    unknown_to_it = ("lstrip", "single_word", *["rstrip"] * (not _strips_as_phi(added.values())))
    if odd := [(token, key) for token in added.values() for key in unknown_to_it if token.get(key)]:
        raise inexpressible(f"its token {odd[0][0]['content']!r} has {odd[0][1]}")
    texts |= {index: token["content"] for index, token in added.items()}
    if max(texts) >= rows:
        raise BadInput(f"the tokenizer has ids up to {max(texts)}, and the model's table only {rows} rows.")
    tokens = [texts.get(index, f"[PAD{index}]") for index in range(rows)]
    if len(set(tokens)) != rows or "" in tokens:
        raise inexpressible("one of its tokens is empty, or has two ids")
    special = {_content(named.get(f"{role}_token")) for role in _ROLES}
    has_bytes, unknown = tokenizer["model"].get("byte_fallback"), tokenizer["model"].get("unk_token")

    def kind(index: int, text: str) -> TokenType:
        if index not in texts:
            return TokenType.UNUSED
        if has_bytes and (text == unknown or text in _BYTES):
            return TokenType.UNKNOWN if text == unknown else TokenType.BYTE
        if text in special or added.get(index, {}).get("special"):
            return TokenType.CONTROL
        # llama.cpp would print the marks in Gemma's runs of spaces, which are added tokens and merged ones too.
        return TokenType.NORMAL if index not in added or is_a_run_of_spaces(text) else TokenType.USER_DEFINED

    return tokens, [int(kind(index, text)) for index, text in enumerate(tokens)]


def _scores(tokens: list[str], kinds: list[int], merges: list[list[str]]) -> list[float]:
    """llama.cpp joins any neighbours that make a token, the best score first. The merges have to say the same."""
    if not _BYTES.issubset(tokens):
        raise inexpressible("it falls back to bytes, and lacks the tokens of some")
    pieces = {text for text, kind in zip(tokens, kinds, strict=True) if kind == TokenType.NORMAL}
    listed = set(map(tuple, merges))
    for text in sorted(pieces):
        for pair in ((text[:at], text[at:]) for at in range(1, len(text))):
            if pair not in listed and pieces.issuperset(pair):
                raise inexpressible(f"llama.cpp would join {pair[0]!r} and {pair[1]!r}, and its merges do not")
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    return [-float(ranks[text]) if text in ranks else _NO_MERGE for text in tokens]


def _roles(tokenizer: Config, named: Config, tokens: list[str], configs: list[Config], notes: list[str]) -> Config:
    def stated(role: str) -> list[int]:
        text = _content(named.get(f"{role}_token"))
        found = [tokens.index(text)] if text in tokens else []
        for value in (config.get(f"{role}_token_id") for config in configs):
            listed = value if isinstance(value, list) else [value]
            found += [index for index in listed if isinstance(index, int) and 0 <= index < len(tokens)]
        return list(dict.fromkeys(found))

    before, after = _added_around(tokenizer)
    ids = {role: stated(role) for role in _ROLES}
    ends = list(dict.fromkeys(after + ids["eos"]))
    ids |= {"bos": before or ids["bos"] or ends, "eos": ends}  # Left open, llama.cpp would take an ordinary token.
    found: Config = {f"{_ROLES[role]}_token_id": indices[0] for role, indices in ids.items() if indices}
    found |= {f"{role}_token_id": index for role, index in named_ends(tokens, ends).items()}
    for key, adds in (("add_bos_token", bool(before)), ("add_eos_token", bool(after))):
        found[key] = adds
        if named.get(key, adds) != adds:
            notes.append(f"{key} is {adds}, as in {TOKENIZER}, although tokenizer_config.json says otherwise")
    return found


def _added_around(tokenizer: Config) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after a text."""
    before: list[int] = []
    after: list[int] = []
    for step in flat(tokenizer.get("post_processor")):
        if step["type"] == "TemplateProcessing":
            side = before
            for piece in step["single"]:
                if "Sequence" in piece:
                    side = after
                else:
                    side += step["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
        elif step["type"] != "ByteLevel":
            raise inexpressible(f"its post-processor is {step['type']}")
    if max(len(before), len(after)) > 1:
        raise inexpressible("it adds more than one token at an end of a text")
    return before, after


def _templates(files: Mapping[str, Path], named: Config) -> dict[str, Any]:
    inline = named.get("chat_template") or _optional(files, "chat_template.json").get("chat_template") or []
    found = {"default": inline} if isinstance(inline, str) else {item["name"]: item["template"] for item in inline}
    own = {"default" if "/" not in name else path.stem: path for name, path in files.items() if name.endswith(".jinja")}
    found = {name: path.read_text("utf-8-sig") for name, path in own.items()} or found
    others = {re.sub(r"\W", "_", name, flags=re.A): text for name, text in found.items() if name != "default"}
    return (
        ({"tokenizer.chat_template": found["default"]} if found.get("default") else {})
        | ({"tokenizer.chat_templates": sorted(others)} if others else {})
        | {f"tokenizer.chat_template.{name}": text for name, text in others.items()}
    )


def _sampling(generation: Config, notes: list[str]) -> dict[str, Any]:
    usable = {key: value for key, value in generation.items() if key in _SAMPLING and isinstance(value, int | float)}
    usable = {key: int(max(value, 0)) if key == "top_k" else float(value) for key, value in usable.items()}
    idle = re.compile(r"_.*|.*_token_id|transformers_version|use_cache|do_sample")
    if rest := [key for key, value in generation.items() if value and key not in usable and not idle.fullmatch(key)]:
        notes.append(f"left out of the generation config: {listing(rest, 12)}")
    return {f"general.sampling.{_SAMPLING[key]}": value for key, value in usable.items()}
