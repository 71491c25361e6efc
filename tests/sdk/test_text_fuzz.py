"""Damaged text tables, with checksums to match, get an error or some ids under the address sanitizer."""

import json
import random
import struct
from dataclasses import asdict

import pytest

from qsample.bundle import MANIFEST, checksum
from qsample.exporter.text_tables.passages import FIXED
from qsample.exporter.text_tables.writing import CHAT_TABLE, TOKENIZER_DATA, TOKENIZER_TABLE
from tests.sdk.text_tables import ask, encoding, opening, text_bundle
from tests.sdk.text_templates import TEMPLATES
from tests.sdk.text_tokenizers import TOKENIZERS

pytestmark = pytest.mark.system

NUMBERS = [0, 1, 2, 3, 7, 255, 513, 1 << 22, (1 << 31) - 1, 1 << 31, (1 << 32) - 1]
VALUES = [*NUMBERS, -1, 0.5, None, True, False, [], {}, [[]], [0, 1], "", "x" * 70, "split", "added", "unigram", "own"]
VALUES += ["(", r"(?:[\x00-\xff]*)*x", r"[\x00-\xff]\K", r"(?=[\x00-\xff]+\K)", "(?R)", "(*UTF).", "(*ACCEPT)"]
CONVERSATION = [{"role": "system", "content": " <eos> <tu"}, {"role": "user", "content": "<turn>2 \u00e9\n"}]
REQUESTS = [
    encoding("".join(FIXED) + " <turn> <eos>the <turn>2 \u00e9 \u00fc"),
    {"ids": [-1, *range(0, 1500, 23), (1 << 31) - 1]},
    {"messages": CONVERSATION},
]


def _slots(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _slots(value[key])


def _damaged_json(generator, content):
    table = json.loads(content)
    part = generator.choice(list(table))
    slots = [(table, part), *_slots(table[part])]
    for holder, key in generator.choices(slots, k=generator.randint(1, 2)):
        nearby = [holder[key] + step for step in (-4, -1, 1, 4)] * 4 if type(holder[key]) is int else []
        holder[key] = generator.choice([*VALUES, *nearby])
    return json.dumps(table).encode()


def _damaged_data(generator, content):
    data = bytearray(content)
    for _ in range(generator.choice((1, 30, 1000))):
        word = generator.choice((generator.choice(NUMBERS), generator.randrange(1500), generator.randrange(len(data))))
        struct.pack_into("<I", data, generator.randrange(3, len(data) // 4) * 4, word)
    return data[: generator.randrange(len(data))] if generator.random() < 0.05 else data


def fuzz(build, source, folder, generator, count):
    """Returns the replies to each copy of `source`: to opening it, and then to REQUESTS."""
    original = {name: (source / name).read_bytes() for name in (TOKENIZER_TABLE, TOKENIZER_DATA, CHAT_TABLE)}
    # The probes would refuse most damage before it reached any other text.
    unprobed = {x: json.dumps(json.loads(original[x]) | {"probes": []}).encode() for x in (TOKENIZER_TABLE, CHAT_TABLE)}
    manifest = json.loads((source / MANIFEST).read_bytes())
    manifest = {
        key: manifest[key]
        for key in ("format_version", "vocab_size", "max_context", "max_chunk", "generation", "files")
    }
    requests = []
    for number in range(count):
        files = original | (unprobed if number % 4 else {})
        name = generator.choice(list(files))
        files[name] = (_damaged_data if name == TOKENIZER_DATA else _damaged_json)(generator, files[name])
        (copy := folder / str(number)).mkdir()
        for name, content in files.items():
            (copy / name).write_bytes(content)
            manifest["files"][name] = asdict(checksum(copy / name))
        (copy / MANIFEST).write_text(json.dumps(manifest))
        requests += [opening(copy), *REQUESTS]
    replies = ask(build, requests)
    return [replies[at : at + 1 + len(REQUESTS)] for at in range(0, len(replies), 1 + len(REQUESTS))]


@pytest.mark.parametrize(
    ("tokenizer", "template"), [("qwen2", "drops-reasoning"), ("some-bytes", "dated"), ("unigram", "harmony")]
)
def test_damaged_tables_cause_no_crash(tokenizer, template, bundle, built, tmp_path):
    source = text_bundle(bundle("llama"), tmp_path / "text", TOKENIZERS[tokenizer](), TEMPLATES[template])
    outcomes = fuzz(built("address"), source, tmp_path, random.Random(tokenizer), 120)
    assert sum(bool(opened["chat"]) for opened, *_ in outcomes) > 10
    assert len({str(encoded["ids"]) for _, encoded, *_ in outcomes if encoded}) > 5  # the damage reached the encoder
