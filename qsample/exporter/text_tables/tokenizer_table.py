"""Compile a tokenizer, and check the result against it."""

import itertools
import json
import random

import tokenizers

from qsample.exporter.text_tables import passages
from qsample.exporter.text_tables.packing import Json, NotCovered, Packer
from qsample.exporter.text_tables.reader import Reader
from qsample.exporter.text_tables.steps import compile_steps, special_tokens
from qsample.exporter.text_tables.vocabulary import compile_decoder, compile_model

_CHECKED_PASSAGES, _STORED_PROBES = 100, 10
_MOST_STEPS, _LONGEST_PROBE = 32, 1024  # as the C library limits them
_LONGEST_STRINGS = {"old": 64, "text": 64, "pattern": 1 << 15}


def compile_tokenizer(core: tokenizers.Tokenizer) -> tuple[Json, bytes]:
    """Return the table, and the binary file that it points into."""
    description, packer = json.loads(core.to_str()), Packer()
    table = {
        "steps": compile_steps(core, description, packer),
        "model": compile_model(description["model"], packer),
        "specials": packer.searched_lexicon(special_tokens(core)),
        **compile_decoder(core, description["decoder"], packer),
        **_surroundings(core),
    }
    if len(table["steps"]) > _MOST_STEPS:
        raise NotCovered(f"it has over {_MOST_STEPS} steps")
    for step, (key, longest) in itertools.product(table["steps"], _LONGEST_STRINGS.items()):
        if len(step.get(key, "").encode()) > longest:
            raise NotCovered(f"a step has a string of over {longest} bytes")
    data = bytes(packer.data)
    return table | {"probes": _checked(core, Reader(table, data), table["tokens"][1])}, data


def _surroundings(core: tokenizers.Tokenizer) -> Json:
    """The ids that the post-processor puts before and after a text."""
    sample = core.encode("".join(passages.FIXED))
    before = len(list(itertools.takewhile(bool, sample.special_tokens_mask)))
    after = len(list(itertools.takewhile(bool, reversed(sample.special_tokens_mask[before:]))))
    return {"before": sample.ids[:before], "after": sample.ids[len(sample.ids) - after :]}


def _checked(core: tokenizers.Tokenizer, reader: Reader, id_count: int) -> list[Json]:
    """Refuse a table that differs from its tokenizer. Returns the probes that the C library repeats."""
    generator, added = random.Random(0), [token.content for _, token in sorted(core.get_added_tokens_decoder().items())]
    texts = [*passages.FIXED, *(passages.passage(generator, added) for _ in range(_CHECKED_PASSAGES))]
    probes: list[Json] = []
    for text in texts:
        ids = core.encode(text).ids
        if reader.encode(text) != ids:
            raise NotCovered(f"its table gives other ids for {text!a:.80}")
        probes.append({"text": text, "ids": ids, "decoded": core.decode(ids)})

    every_id = list(range(id_count + 1))
    for ids in (every_id, *(each["ids"] for each in probes), *(generator.choices(every_id, k=4) for _ in texts)):
        if reader.decode(ids) != core.decode(ids):
            raise NotCovered(f"its table gives other text for the ids {ids!s:.80}")
    return [each for each in probes if len(each["text"].encode()) <= _LONGEST_PROBE][:_STORED_PROBES]
