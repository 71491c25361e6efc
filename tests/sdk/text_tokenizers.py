"""A small tokenizer with the settings of each family, all trained on the same seeded text."""

import functools
import json
import random

from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS as PATTERNS

from qsample.exporter.text_tables.passages import FIXED, passage
from tests.checkpoints import PIECES, SPECIAL, byte_tokenizer
from tests.text.tokenizers_of_each_kind import KINDS, core_of

SPACE = "▁"
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
]
ADDED = [
    *(AddedToken(name, special=True, normalized=False) for name in SPECIAL[:3]),
    AddedToken("<turn>", special=True, normalized=False, rstrip=True),
    AddedToken("<turn>2", special=True, normalized=False, lstrip=True),
    AddedToken("end of it", special=True, normalized=False),
    AddedToken("<think>", normalized=False),
    AddedToken("</think>", normalized=True),
    AddedToken("é ü", normalized=True, lstrip=True, rstrip=True),
    AddedToken("\n\n\n", normalized=False),
]


def _corpus():
    generator = random.Random(1)
    return [*FIXED, *(passage(generator) for _ in range(600))]


@functools.cache
def _trained(kind):
    """Its pieces cross the ends of words, so that a wrong cut gives other ids."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre.ByteLevel(False, use_regex=False) if kind == "bytes" else pre.Metaspace(split=False)
    alphabet = {"initial_alphabet": pre.ByteLevel.alphabet()} if kind == "bytes" else {}
    texts = [text if kind == "bytes" else "".join(x for x in text if x < "\u0400") for text in _corpus()]
    core.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=1200, show_progress=False, **alphabet))
    model = json.loads(core.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [tuple(pair) for pair in model["merges"]]


def _bpe(kind, more=(), **options):
    pieces, merges = _trained(kind)
    return models.BPE({x: at for at, x in enumerate(dict.fromkeys([*SPECIAL, *more, *pieces]))}, merges, **options)


def _unigram(more=(), **options):
    generator, pieces = random.Random(2), dict.fromkeys([*SPECIAL, *more, *_trained("pieces")[0]])
    return models.Unigram([(x, -generator.choice((2.0, 4.0, generator.uniform(1, 9)))) for x in pieces], 0, **options)


def _tokenizer(model, cuts=(), normalizer=None, decoder=None, added=(), template=None):
    core = Tokenizer(model)
    core.normalizer, core.pre_tokenizer, core.decoder = normalizer, pre.Sequence(list(cuts)), decoder
    core.add_tokens([*ADDED, *added])
    if template:
        around = processors.TemplateProcessing(template, special_tokens=[("<bos>", 2), ("<eos>", 1)])
        core.post_processor = processors.Sequence([processors.ByteLevel(), around])
    return core


def _byte_level(*cuts, options=None, **more):
    cuts = [pre.Split(Regex(each), "isolated") if isinstance(each, str) else each for each in cuts]
    cuts += [] if any(isinstance(each, pre.ByteLevel) for each in cuts) else [pre.ByteLevel(False, use_regex=False)]
    return _tokenizer(_bpe("bytes", **options or {}), cuts, decoder=decoders.ByteLevel(), **more)


def _pieces(*cuts, byte_names=BYTES, fuses=True, strips=1, **more):
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * strips)
    model = _bpe("pieces", byte_names, unk_token="<pad>", fuse_unk=fuses, byte_fallback=True)
    return _tokenizer(model, cuts, decoder=decoder, template="<bos> $A", **more)


def _words():
    core = Tokenizer(models.WordLevel({piece: at for at, piece in enumerate(PIECES)}, unk_token="<pad>"))
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    core.add_special_tokens(PIECES[:3])
    return core


def _real(repo):
    return Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json"))


_REPLACE = normalizers.Replace(" ", SPACE)
_BEHAVIORS = ("removed", "merged_with_previous", "merged_with_next", "contiguous")
TOKENIZERS = {
    "smollm2": lambda: _real("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "gpt2": lambda: _real("distilbert/distilgpt2"),
    "llama3": lambda: _byte_level(
        PATTERNS["llama3"], options={"ignore_merges": True, "more": ["camelCase", "Ġthere"]}, template="<bos> $A"
    ),
    "qwen2": lambda: _byte_level(PATTERNS["qwen2"], normalizer=normalizers.NFC()),
    "qwen3.5": lambda: _byte_level(PATTERNS["qwen35"], normalizer=normalizers.NFC()),
    "o200k": lambda: _byte_level(PATTERNS["gpt-4o"]),
    "tekken": lambda: _byte_level(PATTERNS["tekken"], template="<bos> $A <eos>"),
    "deepseek3": lambda: _byte_level(*DEEPSEEK, normalizer=normalizers.Sequence([])),
    "deepseek-coder": lambda: _byte_level(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", r"\s+$", pre.Digits(True)),
    "falcon": lambda: _byte_level(pre.Punctuation("contiguous"), pre.ByteLevel(False), pre.Digits(), "[0-9][0-9][0-9]"),
    "prefix-space": lambda: _byte_level(
        pre.Digits(True), pre.ByteLevel(True), added=[AddedToken("the", single_word=True, normalized=False)]
    ),
    **{
        f"{behavior}{'-inverted' * inverts}": lambda behavior=behavior, inverts=inverts: _byte_level(
            pre.Split(Regex(r"\s|'"), behavior, inverts)
        )
        for behavior in _BEHAVIORS
        for inverts in (False, True)
    },
    "llama2": lambda: _pieces(normalizer=normalizers.Sequence([normalizers.Prepend(SPACE), _REPLACE])),
    "gemma": lambda: _pieces(pre.Split(" ", "merged_with_previous"), normalizer=_REPLACE, strips=0),
    "mistral": lambda: _pieces(pre.Metaspace(prepend_scheme="first", split=False)),
    "some-bytes": lambda: _pieces(pre.Metaspace(prepend_scheme="always"), byte_names=BYTES[:0xE8]),
    "no-bytes": lambda: _pieces(pre.Metaspace(prepend_scheme="never"), byte_names=(), fuses=False),
    "unigram": lambda: _tokenizer(_unigram(), [pre.Metaspace()], normalizers.NFKC(), decoders.Metaspace()),
    "unigram-bytes": lambda: _tokenizer(_unigram(BYTES, byte_fallback=True), [pre.Metaspace()], normalizers.NFD()),
    "words": _words,
    "tiny": lambda: byte_tokenizer().backend_tokenizer,
    **{f"tiny-{kind}": functools.partial(core_of, kind) for kind in KINDS},
}
