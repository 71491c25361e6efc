"""The C library's tokenizer gives the ids and the text that `tokenizers` gives."""

import json
import random

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from qsample.bundle import TOKENIZER, Bundle, write_manifest
from qsample.exporter.text_tables import steps, tokenizer_table
from qsample.exporter.text_tables.packing import NotCovered
from qsample.exporter.text_tables.passages import FIXED, passage
from qsample.exporter.text_tables.writing import TOKENIZER_DATA, TOKENIZER_TABLE
from qsample.text.spelling import Spelling
from qsample.text.tokenizer import Tokenizer as BundleTokenizer
from tests.sdk.text_tables import UNSUPPORTED, ask, encoding, opening, text_bundle
from tests.sdk.text_tokenizers import TOKENIZERS

pytestmark = pytest.mark.system

HARD = [
    "a\0b \0",
    "\U00010d50\U00010d70 \U00011f50\U00016ea0\U000323b0 x\U0001ccf01",  # letters and digits of Unicode 15 to 17
    "e\u1ac1\u0301 \U00011935\U00011930 \u1100\u1161\u11a7 \U000105d2\u0307",  # newer Unicode normalizes these
    "'\u017f '\u212a 'LL 'Ve \u0130\u00df",
    "<turn> \n\n\n  <turn>2 \u2003<turn>2<eos><eos <bos>\u0338 the other the_ éthe the",
    " \u180e\u180e x\x1c\x1c y\x85\x85 z \n",
    "ab" * 300 + " " * 700 + "x" + "\n " * 200 + "7" * 100,
]


@pytest.mark.parametrize("name", TOKENIZERS)
def test_ids_and_text_are_those_of_tokenizers(name, bundle, built, tmp_path):
    folder = text_bundle(bundle("llama"), tmp_path / "text", TOKENIZERS[name]())
    ours, generator = BundleTokenizer(Bundle(folder)), random.Random(name)
    size = max(ours.vocabulary().values()) + 3
    texts = [*FIXED, *HARD, *(passage(generator, sorted(ours.added)) for _ in range(400))]
    expected = list(map(ours.encode, texts))
    some = generator.sample(range(size), min(size, 1500))
    sequences = [some, *expected[:100], *(generator.choices(range(min(size, 300)), k=6) for _ in range(200))]

    requests = [opening(folder), *map(encoding, texts), *({"ids": ids} for ids in sequences)]
    opened, *replies = ask(built("address"), requests)
    assert opened["tokenizer"] is None
    for text, ids, reply in zip(texts, expected, replies, strict=False):
        assert reply == {"ids": ids, "error": None}, ascii(text)
    for ids, reply in zip(sequences, replies[len(texts) :], strict=True):
        assert bytes.fromhex(reply["text"]).decode() == ours.decode(ids), ids
    spelling = Spelling(ours, size, ())
    for token, (data, is_special, is_byte) in zip(some, replies[len(texts)]["tokens"], strict=True):
        assert (is_special, is_byte) == (token in ours.special_ids, ours.is_byte(token))
        assert bytes.fromhex(data) == spelling.data(token), token


def test_a_very_long_word_is_encoded(bundle, built, tmp_path):
    """Merging in quadratic time would not end."""
    core, text = TOKENIZERS["gemma"](), "thereHello  " * 40_000
    folder = text_bundle(bundle("llama"), tmp_path / "text", core)
    assert ask(built("address"), [opening(folder), encoding(text)])[1]["ids"] == core.encode(text).ids


def _with(**parts):
    core = TOKENIZERS["llama3"]()
    for name, part in parts.items():
        setattr(core, name, part)
    return core


def _splitting(pattern):
    return _with(pre_tokenizer=pre_tokenizers.Split(Regex(pattern), "isolated"))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Tokenizer(models.WordPiece({"[UNK]": 0})), "its model is WordPiece"),
        (lambda: _with(normalizer=normalizers.Lowercase()), "its normalizer is Lowercase"),
        (lambda: _with(pre_tokenizer=pre_tokenizers.UnicodeScripts()), "its pre-tokenizer is UnicodeScripts"),
        (lambda: _with(decoder=decoders.WordPiece()), "its decoder is WordPiece"),
        (lambda: _splitting(r"\d{1,3}+"), "its pattern has '{1,3}+'"),
        (lambda: _splitting(r"\bx"), "its pattern has"),
        (lambda: _splitting("(?i:ss)"), "its pattern ignores the case of 'ss'"),
        (lambda: _splitting("x*"), "its pattern matches an empty text"),
    ],
)
def test_a_tokenizer_that_is_not_covered_takes_ids_only(make, reason, bundle, built, tmp_path):
    folder = text_bundle(bundle("llama"), tmp_path / "text", make())
    code, message = ask(built("address"), [opening(folder)])[0]["tokenizer"]
    assert code == UNSUPPORTED and "token ids only" in message and reason in message
    assert not (folder / TOKENIZER_DATA).exists()


def test_the_export_refuses_a_table_that_gives_other_ids(monkeypatch):
    monkeypatch.setattr(steps, "_GPT2", r"\S+|\s+")
    with pytest.raises(NotCovered, match="gives other ids"):
        tokenizer_table.compile_tokenizer(TOKENIZERS["falcon"]())


def test_text_that_would_take_too_long_is_refused(bundle, built, tmp_path):
    marks = text_bundle(bundle("llama"), tmp_path / "marks", TOKENIZERS["qwen2"]())
    slow = text_bundle(bundle("llama"), tmp_path / "slow", _splitting("(?:@+@+)+[yz]"))
    requests = [opening(marks), encoding("a" + "\u0301\u0316" * 600), opening(slow), encoding("@" * 80 + " y")]
    errors = [reply["error"] for reply in ask(built("address"), requests)[1::2]]
    assert errors[0] == (UNSUPPORTED, "the text has over 1024 combining marks in a row")
    assert errors[1] == (UNSUPPORTED, "the tokenizer needs too much work for this text")


def _edit_table(**changes):
    return lambda folder: (path := folder / TOKENIZER_TABLE).write_text(
        json.dumps(json.loads(path.read_text()) | changes)
    )


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda folder: TOKENIZERS["tiny"]().save(str(folder / TOKENIZER)), "has changed. Export it again."),
        (lambda folder: (folder / TOKENIZER_TABLE).unlink(), "has no tokenizer_table.json. Export it again."),
        (lambda folder: [(folder / x).unlink() for x in (TOKENIZER, TOKENIZER_TABLE)], "has no tokenizer.json"),
        (_edit_table(version=2), "Upgrade this library."),
        (_edit_table(before=[]), "does not repeat the probes"),
    ],
)
def test_a_table_that_no_longer_fits_is_not_used(change, reason, bundle, built, tmp_path):
    folder = text_bundle(bundle("llama"), tmp_path / "text", TOKENIZERS["llama3"]())
    manifest = Bundle(folder).manifest
    change(folder)
    write_manifest(folder, manifest)
    code, message = ask(built("address"), [opening(folder)])[0]["tokenizer"]
    assert code == UNSUPPORTED and reason in message
