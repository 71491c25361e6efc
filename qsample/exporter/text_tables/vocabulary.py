"""A tokenizer's model, which turns a word into ids, and its decoder, which gives each id its bytes."""

import re
from collections.abc import Callable

import numpy as np
import tokenizers

from qsample.exporter.text_tables.packing import Json, NotCovered, Packer
from qsample.exporter.text_tables.steps import flattened
from qsample.limits import MAX_VOCAB
from qsample.text.spelling import BYTE_OF_CHARACTER

# The flags of an id. A run of tokens with the last flag is decoded as one.
IS_KNOWN, IS_SPECIAL, IS_NAMED_AS_BYTE, IS_FALLBACK = 1, 2, 4, 8

_BYTE_NAME = re.compile(r"<0x[0-9A-F]{2}>")
_FALLBACK_NAME = re.compile(r"<0x[0-9A-Fa-f+][0-9A-Fa-f]>")
_UNKNOWN_PENALTY = 10.0  # how far below the worst piece a unigram model scores an unknown character


def compile_model(model: Json, packer: Packer) -> Json:
    if model["type"] == "Unigram":
        scores = [score for _, score in model["vocab"]]
        ids = {text: token for token, (text, _) in enumerate(model["vocab"])}
        if model["unk_id"] is None:
            raise NotCovered("its unigram model has no unknown token")
        return {
            "kind": "unigram",
            "pieces": packer.searched_lexicon([(text, token, 0) for text, token in ids.items()]),
            "scores": packer.array([*scores, min(scores) - _UNKNOWN_PENALTY], "<f8"),
            "unknown": model["unk_id"],
            "falls_back": model["byte_fallback"],
        }
    if model["type"] == "WordLevel" and model["unk_token"] in model["vocab"]:
        return {
            "kind": "words",
            "pieces": packer.lexicon((text, token, 0) for text, token in model["vocab"].items()),
            "unknown": model["vocab"][model["unk_token"]],
            "takes_whole_words": True,
        }
    if model["type"] != "BPE":
        raise NotCovered(f"its model is {model['type']}")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model[option]:
            raise NotCovered(f"its model has {option}")
    ids, pairs = model["vocab"], enumerate(model["merges"])
    if model["unk_token"] is not None and model["unk_token"] not in ids:
        raise NotCovered("its unknown token is not in its vocabulary")
    merges = np.array([(ids[a], ids[b], rank, ids[a + b]) for rank, (a, b) in pairs], np.uint32).reshape(-1, 4)
    return {
        "kind": "pairs",
        "pieces": packer.lexicon((text, token, 0) for text, token in ids.items()),
        "merges": packer.array(merges[np.lexsort((merges[:, 1], merges[:, 0]))]),
        "unknown": ids.get(model["unk_token"]),
        "falls_back": model["byte_fallback"],
        "fuses_unknown": model["fuse_unk"],
        "takes_whole_words": model["ignore_merges"],
    }


def compile_decoder(core: tokenizers.Tokenizer, decoder: Json | None, packer: Packer) -> Json:
    count = max(core.get_vocab().values()) + 1
    if count > MAX_VOCAB:
        raise NotCovered(f"it has over {MAX_VOCAB} ids")
    names = [core.id_to_token(token) for token in range(count)]
    special = {index for index, token in core.get_added_tokens_decoder().items() if token.special}
    parts = list(flattened(decoder, "decoders"))
    falls_back = any(part["type"] == "ByteFallback" for part in parts)

    def stored(spell: Callable[[str], bytes]) -> tuple[int, int]:
        def row(token: int, name: str | None) -> tuple[int, int, int]:
            if name is None:
                return 0, 0, 0
            flags = IS_KNOWN | IS_NAMED_AS_BYTE * bool(_BYTE_NAME.fullmatch(name))
            if token in special:
                return *packer.string(name.encode()), flags | IS_SPECIAL
            if falls_back and _FALLBACK_NAME.fullmatch(name):
                return *packer.string(bytes([int(name[3:5], 16)])), flags | IS_FALLBACK
            return *packer.string(spell(name)), flags

        return packer.array([row(token, name) for token, name in enumerate(names)])

    middle, first, stripped = _spellings(parts)
    tokens = stored(middle)
    return {"tokens": tokens, "first_tokens": stored(first) if first else tokens, "stripped_spaces": stripped}


def _spellings(parts: list[Json]) -> tuple[Callable[[str], bytes], Callable[[str], bytes] | None, int]:
    """How a name is spelled, how it is if it comes first and that differs, and how many leading spaces a text loses."""
    match parts:
        case []:
            return lambda name: f" {name}".encode(), str.encode, 0
        case [{"type": "ByteLevel"}]:
            return _from_byte_level, None, 0
        case [{"type": "Metaspace", "replacement": space, "prepend_scheme": scheme}]:
            return _replacing(space, " "), None if scheme == "never" else _replacing(space, ""), 0

    rest, spell, stripped = parts, _replacing("", ""), 0
    match rest:
        case [{"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "}, *rest]:
            spell = _replacing("\u2581", " ")
    match rest:
        case [*before, {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": stripped, "stop": 0}]:
            rest = before
    if [part["type"] for part in rest] not in ([], ["Fuse"], ["ByteFallback"], ["ByteFallback", "Fuse"]):
        raise NotCovered(f"its decoder is {', '.join(part['type'] for part in parts)}")
    return spell, None, stripped


def _replacing(old: str, new: str) -> Callable[[str], bytes]:
    return lambda name: name.replace(old, new).encode()


def _from_byte_level(name: str) -> bytes:
    try:
        return bytes(map(BYTE_OF_CHARACTER.__getitem__, name))
    except KeyError:  # an added token
        return name.encode()
