"""The tokenizer of a GGUF file, which splits text as llama.cpp does.

transformers' own reading of one falls back on GPT-2's way to split words, which is wrong for SmolLM2 among others.
"""

from typing import Any

import msgspec
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from qsample.store.gguf.header import Header

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # the types of token
_SPACE = "▁"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# By `tokenizer.ggml.pre`: the patterns that cut text into words, one after another.
_SPLITS = {name: [pattern] for name, pattern in GGUF_PRE_TOKENIZER_SPLITS.items()}
_SPLITS |= {name: [_GPT2] for name in ("gpt-2", "mpt", "olmo")}
_SPLITS |= {name: [r"\p{N}", _GPT2] for name in ("smollm", "starcoder", "refact", "command-r")}
_SPLITS["deepseek-coder"] = [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", r"\p{N}"]
# With these a word that is a token is never built up by merges, and a text begins with BOS unless the file says not.
_LIKE_LLAMA_3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "tekken", "pixtral")
# A chat model's file often names only one of the tokens that end a reply. llama.cpp knows the others by their text.
_ENDS = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|end|>",
    "<|endoftext|>",
    "<end_of_turn>",
    "<eos>",
}


class _Vocabulary(msgspec.Struct):
    """The metadata whose keys begin with `tokenizer.ggml`."""

    model: str = "none"
    pre: str | None = None
    tokens: list[str] = []
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool | None = None
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None

    def text(self, token: int | None) -> str | None:
        return self.tokens[token] if token is not None and 0 <= token < len(self.tokens) else None


def _vocabulary(header: Header) -> _Vocabulary:
    prefix = "tokenizer.ggml."
    stated = {key.removeprefix(prefix): value for key, value in header.metadata.items() if key.startswith(prefix)}
    vocabulary = msgspec.convert(stated, _Vocabulary)
    vocabulary.token_type = vocabulary.token_type or [NORMAL] * len(vocabulary.tokens)
    if len(vocabulary.token_type) != len(vocabulary.tokens):
        raise ValueError("its tokens and their types differ in number")
    if vocabulary.model == "llama":  # SentencePiece's own numbers
        for name, usual in (("unknown_token_id", 0), ("bos_token_id", 1), ("eos_token_id", 2)):
            setattr(vocabulary, name, stated.get(name, usual))
    return vocabulary


def end_tokens(header: Header) -> list[int]:
    found = _vocabulary(header)
    stated = {found.eos_token_id, found.eot_token_id, found.eom_token_id}
    known = {token for token, text in enumerate(found.tokens) if text in _ENDS}
    return sorted(token for token in stated | known if token is not None)


def read_tokenizer(header: Header) -> Any:
    """The file's tokenizer, or None if it has none. Raises ValueError for one that qsample cannot build."""
    found = _vocabulary(header)
    if found.model in ("none", "no_vocab"):
        return None
    if found.model not in ("gpt2", "llama"):
        raise ValueError(f"its tokenizer.ggml.model is {found.model!r:.40}, and qsample builds only gpt2 and llama")
    is_pieces = found.model == "llama"
    # Rows that only pad the embedding table get no token, so that they are never sampled.
    while found.tokens and found.token_type[-1] == UNUSED and found.tokens[-1].startswith("[PAD"):
        del found.tokens[-1], found.token_type[-1]
    ids = {text: token for token, text in enumerate(found.tokens)}
    if found.add_space_prefix is None:  # Google's own files leave it out, and no Gemma has one
        found.add_space_prefix = not header.architecture.startswith("gemma")
    core = _sentencepiece(found, ids) if is_pieces else _byte_level(found, ids)

    ends = set(end_tokens(header))
    kinds = [CONTROL if token in ends else kind for token, kind in enumerate(found.token_type)]
    core.add_tokens(
        [
            AddedToken(text, normalized=False, special=kind != USER_DEFINED, rstrip=_takes_spaces(header, text))
            for text, kind in zip(found.tokens, kinds, strict=True)
            if text and kind in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )
    adds_bos = (is_pieces or found.pre in _LIKE_LLAMA_3) if found.add_bos_token is None else found.add_bos_token
    named = {"bos": found.bos_token_id, "eos": found.eos_token_id, "unk": found.unknown_token_id}
    named["pad"] = found.padding_token_id
    special = {f"{name}_token": text for name, token in named.items() if (text := found.text(token))}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=_templates(header), **special)
    before = ["bos"] if adds_bos and "bos_token" in special else []
    after = ["eos"] if found.add_eos_token and "eos_token" in special else []
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        special_tokens=[{"id": x, "ids": [named[x]], "tokens": [special[f"{x}_token"]]} for x in (*before, *after)],
    )
    return tokenizer


def _takes_spaces(header: Header, text: str) -> bool:
    """Whether a token swallows the white space after it, as Phi-3's own do. The file has no way to say so."""
    is_phi = header.architecture == "phi3" and header.metadata["tokenizer.ggml.model"] == "llama"
    return is_phi and text not in ("<unk>", "<s>", "<|endoftext|>")


def _templates(header: Header) -> str | dict[str, str] | None:
    key = "tokenizer.chat_template"
    named = {name.removeprefix(f"{key}."): text for name, text in header.metadata.items() if name.startswith(f"{key}.")}
    default = header.metadata.get(key)
    return named | ({"default": default} if default else {}) if named else default


def _byte_level(found: _Vocabulary, ids: dict[str, int]) -> Tokenizer:
    if found.pre not in _SPLITS:
        raise ValueError(f"its tokenizer.ggml.pre is {found.pre!r:.40}, and qsample does not know how that splits text")
    merges = [(merge[: merge.index(" ", 1)], merge[merge.index(" ", 1) + 1 :]) for merge in found.merges]
    core = Tokenizer(models.BPE(ids, merges, ignore_merges=found.pre in (*_LIKE_LLAMA_3, "lfm2")))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[str(found.pre)]]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence([*splits, as_bytes]), decoders.ByteLevel()
    return core


def _sentencepiece(found: _Vocabulary, ids: dict[str, int]) -> Tokenizer:
    """SentencePiece joins whichever neighbours make the piece with the best score. Here that is a list of merges."""
    if len(found.scores) < len(found.tokens):
        raise ValueError("its tokens and their scores differ in number")
    pieces = [text for text, token in ids.items() if found.token_type[token] == NORMAL]
    pieces.sort(key=lambda text: -found.scores[ids[text]])
    merges = [(x[:cut], x[cut:]) for x in pieces for cut in range(1, len(x)) if x[:cut] in ids and x[cut:] in ids]
    unknown = found.text(found.unknown_token_id)
    core = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    has_prefix = bool(found.add_space_prefix)
    core.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * has_prefix, normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1, 0)] * has_prefix])
    return core
