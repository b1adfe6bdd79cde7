"""Tiny model folders of many kinds, and what the stock libraries answer with one. Nothing here uses zoo."""

import json
import string
from functools import cache
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

CORPUS = (Path(__file__).parents[2] / "LICENSE").read_text()
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
TEXT = SMALL | {"max_position_embeddings": 130}
DECODER = SMALL | {"num_key_value_heads": 1, "head_dim": 8, "max_position_embeddings": 64}
HALVES = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24}
HALVES |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "decoder_start_token_id": 0}
DISTIL = {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24, "max_position_embeddings": 64}
PATCHES = SMALL | {"image_size": 16, "patch_size": 8}
WAVES = SMALL | {"conv_dim": (8, 8), "conv_kernel": (40, 16), "conv_stride": (40, 16), "num_conv_pos_embeddings": 8}
WAVES |= {"num_conv_pos_embedding_groups": 2}
LABELS = {"id2label": {0: "no", 1: "maybe", 2: "yes"}, "label2id": {"no": 0, "maybe": 1, "yes": 2}}
SQUARE = {"height": 16, "width": 16}
TEMPLATE = "{% for m in messages %}{{ bos_token + m.role }}: {{ m.content + eos_token }}{% endfor %}"


def word_pieces():
    letters = string.ascii_lowercase + string.digits + string.punctuation
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{one}" for one in letters), "the", "##ing"]
    return transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)}, model_max_length=64)


def byte_pairs(kind=None):
    made = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    made.train_from_iterator([CORPUS], 300, show_progress=False, special_tokens=special)
    named = dict(zip(("bos_token", "pad_token", "eos_token", "unk_token"), special, strict=False), model_max_length=64)
    if kind is None:
        core = tokenizers.Tokenizer.from_str(made.to_str())
        return transformers.PreTrainedTokenizerFast(tokenizer_object=core, padding_side="left", **named)
    model = json.loads(made.to_str())["model"]
    return getattr(transformers, kind)(vocab=model["vocab"], merges=list(map(tuple, model["merges"])), **named)


def unigrams():
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.digits, ".", "▁the", "ing", "th", "▁a"]
    scores = [(piece, -1.0 - at % 7) for at, piece in enumerate(pieces)]
    return transformers.T5Tokenizer(vocab=scores, extra_ids=2, model_max_length=64)


def letters_and_waves():
    Path("vocab.json").write_text(
        json.dumps({one: at for at, one in enumerate(["<pad>", "<s>", "</s>", "<unk>", *"|ABCDE"])})
    )
    tokenizer = transformers.Wav2Vec2CTCTokenizer("vocab.json")
    return transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer)


def images(kind, **settings):
    return lambda: getattr(transformers, kind)(**settings)


# By name: the class, its settings, its preprocessing, and what it is for.
KINDS = {
    "bert": ("BertForSequenceClassification", TEXT | LABELS, word_pieces, "text-classification"),
    "llama": ("LlamaForCausalLM", DECODER | {"rope_theta": 1e5}, byte_pairs, "chat"),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
        unigrams,
        "translation",
    ),
    "vit": (
        "ViTForImageClassification",
        PATCHES | LABELS,
        images("ViTImageProcessor", size=SQUARE),
        "image-classification",
    ),
    "wav2vec2": ("Wav2Vec2ForCTC", WAVES, letters_and_waves, "automatic-speech-recognition"),
    "sentence-bert": ("BertModel", TEXT, word_pieces, "sentences"),
    "roberta": (
        "RobertaForTokenClassification",
        TEXT | LABELS,
        lambda: byte_pairs("RobertaTokenizer"),
        "token-classification",
    ),
    "distilbert": ("DistilBertForSequenceClassification", DISTIL | LABELS, word_pieces, "text-classification"),
    "qwen2": ("Qwen2ForCausalLM", DECODER, lambda: byte_pairs("Qwen2Tokenizer"), "chat"),
    "gemma2": ("Gemma2ForCausalLM", DECODER | {"sliding_window": 12, "query_pre_attn_scalar": 8}, byte_pairs, "chat"),
    "gpt2": (
        "GPT2LMHeadModel",
        {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64},
        lambda: byte_pairs("GPT2Tokenizer"),
        "chat",
    ),
    "bart": (
        "BartForConditionalGeneration",
        HALVES | {"max_position_embeddings": 64},
        lambda: byte_pairs("RobertaTokenizer"),
        "translation",
    ),
    "convnext": (
        "ConvNextForImageClassification",
        {"hidden_sizes": [8, 8], "depths": [1, 1], "num_stages": 2} | LABELS,
        images("ConvNextImageProcessor", size={"shortest_edge": 16}),
        "image-classification",
    ),
    "deit": (
        "DeiTForImageClassification",
        PATCHES | LABELS,
        images("DeiTImageProcessor", size={"height": 20, "width": 20}, crop_size=SQUARE),
        "image-classification",
    ),
    "hubert": (
        "HubertForSequenceClassification",
        WAVES | LABELS | {"classifier_proj_size": 8},
        transformers.Wav2Vec2FeatureExtractor,
        "audio-classification",
    ),
    "sentence-mpnet": ("MPNetModel", TEXT, lambda: byte_pairs("RobertaTokenizer"), "sentences"),
}


def write(name, folder):
    class_name, settings, preprocessing, task = KINDS[name]
    kind, before = getattr(transformers, class_name), preprocessing()
    if hasattr(tokenizer := getattr(before, "tokenizer", before), "get_vocab"):
        ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("pad", "bos", "eos")}
        settings = settings | ids | {"vocab_size": len(tokenizer)}
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings))
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    if task == "chat":
        tokenizer.chat_template = TEMPLATE
        model.generation_config.update(do_sample=True, temperature=0.7, top_p=0.9, repetition_penalty=1.1)
    elif task == "translation":
        model.generation_config.update(num_beams=2, no_repeat_ngram_size=2, min_length=3, max_length=10)
    model.save_pretrained(folder)
    before.save_pretrained(folder)
    if task == "sentences":
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.sentence_transformer import modules

        steps = [modules.Transformer(str(folder)), modules.Pooling(16, "cls" if "bert" in name else "mean")]
        steps += [modules.Dense(16, 8), modules.Normalize()]
        prompts = {"query": "query: ", "document": ""}
        SentenceTransformer(modules=steps, prompts=prompts, device="cpu").save(str(folder), create_model_card=False)


def save_again(name, folder, copy):
    class_name, _, _, task = KINDS[name]
    if task == "sentences":
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(str(folder), device="cpu").save(str(copy), create_model_card=False)
    getattr(transformers, class_name).from_pretrained(folder).save_pretrained(copy, max_shard_size="10KB")
    preprocessing_of(task, folder).save_pretrained(copy)


def preprocessing_of(task, folder):
    auto = transformers.AutoFeatureExtractor if task == "audio-classification" else transformers.AutoProcessor
    return auto.from_pretrained(folder)


@cache
def texts():
    lines = [line.strip() for line in CORPUS.splitlines() if line.strip()][:6]
    odd = ["Café 中文 \x00\t 12,345 I'm  here . ", "<s>a </s> b<pad> <unk> x<mask> [MASK]y [mask] [SEP]", "z" * 70]
    return [*(line[: 9 * at + 5] for at, line in enumerate(lines)), *odd, CORPUS[:900]]


@torch.no_grad()
def answers(name, folder):
    """All that a user would see, on many inputs. Raises where a library does."""
    task, folder = KINDS[name][3], str(folder)
    chance, seen = np.random.default_rng(0), {}
    if task == "sentences":
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(folder, device="cpu")
        vectors = [encode(texts()) for encode in (model.encode, model.encode_query, model.encode_document)]
        return {"vectors": vectors, "similarity": model.similarity(*vectors[:2]), "tokens": tokens(model.tokenizer)}
    if task in ("chat", "translation"):
        return generated(task, folder)
    pipe = transformers.pipeline(task, folder, device="cpu")
    pipe.model.register_forward_hook(lambda _, args, out: seen.setdefault("logits", []).append(out.logits))
    if task == "image-classification":
        shapes = [(16, 16, 3), (40, 23, 3), (9, 50, 3), (64, 64)]
        seen["answers"] = pipe([Image.fromarray(chance.integers(0, 255, shape, np.uint8)) for shape in shapes])
    elif task.startswith("au"):
        waves = [(chance.normal(0.1, 0.3, size)).astype(np.float32) for size in (16000, 5000, 9000)]
        seen["answers"] = pipe(waves, batch_size=2), pipe({"raw": waves[0], "sampling_rate": 16000})
    else:
        options = {"truncation": True, "top_k": None} if task == "text-classification" else {"ignore_labels": []}
        seen["answers"] = pipe(texts(), batch_size=4, **options)
        if task == "text-classification":
            seen["pairs"] = pipe([{"text": text, "text_pair": texts()[1]} for text in texts()], **options)
    if pipe.tokenizer is not None:
        seen["tokens"] = tokens(pipe.tokenizer)
    is_joint = isinstance(preprocessing_of(task, folder), transformers.ProcessorMixin)
    return seen | {"numbers of labels": pipe.model.config.label2id, "has a joint processor": is_joint}


@torch.no_grad()
def one_batch(name, folder):
    """The network's first output on fixed tensors, as a usual parity test takes it."""
    model = getattr(transformers, KINDS[name][0]).from_pretrained(folder)
    waves = torch.arange(1536.0).sin()
    given = {"input_ids": torch.arange(16).view(2, 8) + 4, "pixel_values": waves.view(2, 3, 16, 16)}
    inputs = {model.main_input_name: given.get(model.main_input_name, waves[None])}
    return model(**inputs, **{"decoder_input_ids": given["input_ids"]} if KINDS[name][3] == "translation" else {})[0]


def tokens(tokenizer):
    every = list(range(len(tokenizer)))
    words = [*texts(), CORPUS, *(tokenizer.decode([number]) for number in every)]
    calls = tokenizer(words), tokenizer(texts(), texts()[::-1], padding=True, truncation=True)
    decoded = [tokenizer.decode(every + calls[0]["input_ids"][6], skip_special_tokens=skip) for skip in (True, False)]
    seen = [[dict(call) for call in calls], decoded, tokenizer.special_tokens_map]
    if (file := Path(tokenizer.name_or_path, "tokenizer.json")).exists():  # as runtimes without transformers read it
        core = tokenizers.Tokenizer.from_file(str(file))
        core.no_padding()
        core.no_truncation()
        encoded = core.encode_batch([*words, *zip(texts(), texts()[::-1], strict=True)])
        seen += [(one.ids, one.type_ids, core.decode(one.ids)) for one in encoded]
        seen += tokenizer(texts(), return_offsets_mapping=True)["offset_mapping"]
    return seen


def generated(task, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    auto = transformers.AutoModelForCausalLM if task == "chat" else transformers.AutoModelForSeq2SeqLM
    model = auto.from_pretrained(folder)
    whole = tokenizer(texts(), padding=True, truncation=True, return_tensors="pt")
    short = tokenizer(texts(), padding=True, truncation=True, max_length=20, return_tensors="pt")
    seen = {"tokens": tokens(tokenizer), "logits": model(**whole, labels=whole["input_ids"]).logits}
    if task == "chat":
        seen["chat"] = tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)

    def ending(ids, scores):  # A random model seldom ends a text by itself.
        scores[0, tokenizer.eos_token_id] += 50 * (ids.shape[1] % 3 == 0)
        return scores

    for seed, steering in enumerate([[], [ending]]):
        torch.manual_seed(seed)
        out = model.generate(**short, logits_processor=steering, return_dict_in_generate=True, output_scores=True)
        seen[seed] = out.sequences, out.scores
    return seen


def same(one, other):
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(same, one, other))
    if isinstance(one, torch.Tensor | np.ndarray | np.floating | float):
        one, other = (torch.as_tensor(held).double() for held in (one, other))
        return one.shape == other.shape and torch.allclose(one, other, 1e-5, 1e-5)  # A cache moves them by 3e-6.
    return one == other
