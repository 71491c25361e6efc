"""The tiny Llama's bundle with other tokenizers. Each has the same special and added tokens."""

import functools
import shutil
import string
from dataclasses import replace

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from qsample.bundle import Bundle, write_manifest
from tests.checkpoints import NUM_VALID, SPECIAL, TEMPLATE

KINDS = ("byte-level", "sentencepiece", "metaspace")
ADDED = ["<think>", "</think>"]
FOREIGN = "é€東😀"
LETTERS = sorted(set(string.ascii_letters[:26] + 'HIY<>/{}[]":,.\n0123456789'))
MERGES = [("l", "l"), ("H", "e"), ("He", "ll"), ("Hell", "o"), ("t", "h"), ("th", "e"), ("r", "e"), ("the", "re")]


def _bpe(pieces, space, **options):
    merges = [*MERGES, (space, "Hello"), (space, "there"), (space, "a")]
    names = dict.fromkeys([*SPECIAL, *pieces, space, *map("".join, merges)])
    return Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, merges, **options))


@functools.cache
def core_of(kind):
    used = sorted({*range(128), *FOREIGN.encode()})
    if kind == "byte-level":
        level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core = _bpe(level.pre_tokenize_str(bytes(range(128)).decode() + FOREIGN)[0][0], "Ġ")
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    elif kind == "sentencepiece":  # as Llama 2's
        core = _bpe([*(f"<0x{byte:02X}>" for byte in used), *LETTERS], "▁", byte_fallback=True)
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        core.decoder = decoders.Sequence(steps)
    else:  # as T5's
        pieces = ["▁", "▁Hello", "▁there", "▁a", *map(chr, range(33, 128)), "\n", *FOREIGN]
        core = Tokenizer(models.Unigram([*((name, 0.0) for name in SPECIAL), *((name, -5.0) for name in pieces)], 0))
        core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    # <turn> strips the space after it.
    core.add_special_tokens([AddedToken(name, rstrip=name == "<turn>", normalized=False) for name in SPECIAL])
    core.add_tokens([AddedToken(name, normalized=False) for name in ADDED])
    assert core.get_vocab_size() <= NUM_VALID
    return core


@functools.cache
def in_transformers(kind, template=TEMPLATE):
    tokens = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core_of(kind), chat_template=template, **tokens)


def with_tokenizer(source, folder, kind=None, template=TEMPLATE):
    shutil.copytree(source, folder)
    manifest = Bundle(folder).manifest
    if kind is not None:
        core_of(kind).save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    write_manifest(folder, replace(manifest, files={}))
    return folder
