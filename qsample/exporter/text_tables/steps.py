"""A tokenizer's added tokens, normalizer and pre-tokenizer, as one list of steps that rewrite or cut a text."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tokenizers

from qsample.exporter.text_tables import characters, patterns
from qsample.exporter.text_tables.packing import Json, NotCovered, Packer

# The flags of an added token. The last is for the list of special tokens alone.
SPECIAL, STRIPS_LEFT, STRIPS_RIGHT, SINGLE_WORD, BEGINS_AS_WORD = 1, 2, 4, 8, 16

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# For each way to split, the neighbours that stay together, as whether the first and the second is a match.
_JOINED: dict[str, list[tuple[bool, bool]]] = {
    "Isolated": [],
    "Removed": [],
    "Contiguous": [(False, False), (True, True)],
    "MergedWithPrevious": [(False, True)],
    "MergedWithNext": [(True, False)],
}


def compile_steps(core: tokenizers.Tokenizer, description: Json, packer: Packer) -> list[Json]:
    added = core.get_added_tokens_decoder()
    normalize = core.normalizer.normalize_str if core.normalizer else str
    raw = [(token.content, index, _flags(token)) for index, token in added.items() if not token.normalized]
    later = [(normalize(token.content), index, _flags(token)) for index, token in added.items() if token.normalized]

    steps = [_added(raw, packer)]
    for each in flattened(description["normalizer"], "normalizers"):
        steps.append(_normalizer(each, packer))
    steps += [_added(later, packer)] if later else []
    for each in flattened(description["pre_tokenizer"], "pretokenizers"):
        # Which piece is the first is decided by offsets into the original text, which the steps do not follow.
        if each.get("prepend_scheme") == "first" and any(step["kind"] != "added" for step in steps):
            raise NotCovered("its Metaspace prepends to the first piece of a text that was already changed")
        steps += _pre_tokenizer(each, packer)
    return steps


def special_tokens(core: tokenizers.Tokenizer) -> list[tuple[str, int, int]]:
    added = core.get_added_tokens_decoder().items()
    return [(x.content, index, _flags(x) | BEGINS_AS_WORD * x.content[:1].isalnum()) for index, x in added if x.special]


def flattened(part: Json | None, key: str) -> Iterator[Json]:
    if part and part["type"] == "Sequence":
        for each in part[key]:
            yield from flattened(each, key)
    elif part:
        yield part


def _flags(token: Any) -> int:
    strips = STRIPS_LEFT * token.lstrip | STRIPS_RIGHT * token.rstrip
    return int(SPECIAL * token.special | strips | SINGLE_WORD * token.single_word)


def _added(tokens: list[tuple[str, int, int]], packer: Packer) -> Json:
    words = characters.word_characters() if any(flags & SINGLE_WORD for _, _, flags in tokens) else ()
    classes = packer.array(characters.as_rows(words))
    return {"kind": "added", "tokens": packer.searched_lexicon(tokens), "classes": classes}


def _normalizer(part: Json, packer: Packer) -> Json:
    match part:
        case {"type": "NFC" | "NFD" | "NFKC" | "NFKD" as form}:
            classes = packer.array(characters.as_rows(characters.normalizable("K" in form)))
            return {"kind": "normalize", "form": form, "classes": classes}
        case {"type": "Prepend", "prepend": text}:
            return {"kind": "prepend", "text": text}
        case {"type": "Replace", "pattern": {"String": old}, "content": text} if old:
            return {"kind": "replace", "old": old, "text": text}
    raise NotCovered(f"its normalizer is {part['type']}")


def _pre_tokenizer(part: Json, packer: Packer) -> Iterator[Json]:
    def split(compiled: tuple[str, np.ndarray], behavior: str = "Isolated", inverts: bool = False) -> Json:
        joins = sum(1 << 2 * (first != inverts) + (second != inverts) for first, second in _JOINED[behavior])
        drops = 1 << (not inverts) if behavior == "Removed" else 0
        classes = packer.array(compiled[1])
        return {"kind": "split", "pattern": compiled[0], "classes": classes, "joins": joins, "drops": drops}

    match part:
        case {"type": "Split", "pattern": {"Regex": pattern}}:
            yield split(patterns.from_regex(pattern), part["behavior"], part["invert"])
        case {"type": "Split", "pattern": {"String": text}}:
            yield split(patterns.over_classes(list(map(characters.only, text))), part["behavior"], part["invert"])
        case {"type": "Digits"}:
            yield split(patterns.over_classes([characters.digits(), "" if part["individual_digits"] else "+"]))
        case {"type": "Punctuation"}:
            yield split(patterns.over_classes([characters.punctuation()]), part["behavior"])
        case {"type": "ByteLevel"}:
            if part["add_prefix_space"]:
                yield {"kind": "prepend", "text": " ", "unless_there": True}
            if part["use_regex"]:
                yield split(patterns.from_regex(_GPT2))
            yield {"kind": "bytes"}
        case {"type": "Metaspace", "replacement": space, "prepend_scheme": scheme}:
            yield {"kind": "replace", "old": " ", "text": space}
            if scheme != "never":
                yield {"kind": "prepend", "text": space, "unless_there": True, "only_first": scheme == "first"}
            if part["split"]:
                yield split(patterns.over_classes([characters.only(space)]), "MergedWithNext")
        case _:
            raise NotCovered(f"its pre-tokenizer is {part['type']}")
