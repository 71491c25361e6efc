"""Which file a name means, what a GGUF file brings besides its weights, and what is refused."""

import re
import shutil

import numpy as np
import pytest
import torch

from qsample import QsampleError
from qsample.exporter import assets, source
from qsample.store.checkpoint import find
from qsample.store.hub.contents import hub_id
from qsample.store.hub.download import hub_access
from qsample.store.locate import cache_entry
from qsample.store.sources import find_source, source_of
from qsample.verify.dequantizing import dequantized
from tests.hub import stand_in_hub
from tests.quantized.stored import loaded, rewritten
from tests.quantized.write_checkpoints import TEMPLATE, WRITTEN

FILE = WRITTEN / "gguf-gemma" / "model.gguf"
NAMES = ["m-Q4_K.gguf", "m-Q4_K_M.gguf", "m.F16.gguf", "m.BF16.gguf", "mmproj-F16.gguf", "IQ4_XS/m-IQ4_XS.gguf"]


@pytest.fixture
def several(tmp_path):
    (tmp_path / "IQ4_XS").mkdir()
    for name in NAMES:
        shutil.copyfile(FILE, tmp_path / name)
    return tmp_path


@pytest.mark.parametrize(("tag", "index"), [("Q4_K", 0), ("q4_k_m", 1), ("F16", 2), ("IQ4_XS", 5)])
def test_a_type_picks_one_file_of_a_folder(several, tag, index):
    assert find(f"{several}:{tag}").gguf.paths == (several / NAMES[index],)


@pytest.mark.parametrize(
    ("end", "message"),
    [
        ("", r"several GGUF files: .*m-Q4_K\.gguf.* Name one"),
        (":Q2_K", "no GGUF file for 'Q2_K'"),
        ("/x.gguf", "no file"),
    ],
)
def test_a_name_that_means_no_one_file_is_refused(several, end, message):
    with pytest.raises(QsampleError, match=message):
        find(f"{several}{end}")


def test_the_files_of_one_folder_have_their_own_entries_in_the_cache(several):
    first, second = (find(f"{several}:{tag}") for tag in ("Q4_K", "F16"))
    before = cache_entry(first, {})
    (several / NAMES[0]).write_bytes(FILE.read_bytes() + b"\0")
    assert len({before, cache_entry(first, {}), cache_entry(second, {})}) == 3


def test_only_the_file_that_is_named_is_downloaded():
    with stand_in_hub() as hub:
        hub.repos["model", "maker/many"] = dict.fromkeys([*NAMES, "model.safetensors"], FILE.read_bytes())
        hub.repos["model", "maker/one"] = {"m.gguf": FILE.read_bytes(), "mmproj.gguf": b"", "config.json": b"{}"}
        by_type, by_path = find("maker/many:Q4_K_M"), find("maker/many/IQ4_XS/m-IQ4_XS.gguf")
        assert (by_type.name, by_path.gguf.paths[0].name) == ("maker/many/m-Q4_K_M.gguf", "m-IQ4_XS.gguf")
        assert find("maker/one").name == "maker/one/m.gguf"
        fetched = {path.rpartition("/")[2] for method, path in hub.requests if method == "GET" and "/resolve/" in path}
        assert fetched <= {"m-Q4_K_M.gguf", "m-IQ4_XS.gguf", "m.gguf", "config.json"}
        named = source_of(by_type, None)
        assert (hub_id(named), find_source(named)) == ("maker/many", by_type)
        hub.fail_everything = True
        with hub_access({"local_files_only": True}):
            assert find("maker/many:Q4_K_M") == by_type


def test_a_split_file_is_read_whole_from_any_part(tmp_path):
    rewritten("gguf-mixtral", tmp_path / "m.gguf", split_max_tensors=5)
    first, second, third = sorted(tmp_path.iterdir())
    expected, checkpoint = loaded(WRITTEN / "gguf-mixtral").state_dict(), find(tmp_path)
    for model in (loaded(second), source.load_model(checkpoint, "float32", dequantized(checkpoint))):
        torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    third.unlink()
    for name in (first, tmp_path):
        with pytest.raises(QsampleError, match=re.escape(third.name)):
            find(name)
    with pytest.raises(QsampleError, match="one of 3 parts"):
        find(first.rename(tmp_path / "renamed.gguf"))


def test_a_file_brings_its_own_settings_and_none_of_its_neighbours(tmp_path):
    stated = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.license": "mit"}
    checkpoint = find(rewritten("gguf-q4_0", tmp_path / "m.gguf", stated))
    for name in ("README.md", "LICENSE", "tokenizer.json", "config.json", "generation_config.json"):
        (tmp_path / name).write_text('{"temperature": 2}')
    tokenizer = source.load_tokenizer(checkpoint)
    generation = assets.generation(checkpoint, source.load_config(checkpoint), tokenizer)
    assert generation.defaults == {"temperature": 0.6, "top_k": 20}
    assert tokenizer.convert_ids_to_tokens(list(generation.eos_token_ids)) == ["</s>", "<|im_end|>"]
    assert tokenizer.chat_template == TEMPLATE
    (bundle := tmp_path / "bundle").mkdir()
    assert (assets.write_license(checkpoint, bundle).license, list(bundle.iterdir())) == ("mit", [])


def test_sentencepiece_is_rebuilt_from_its_scores(tmp_path):
    pieces = {"<unk>": 0, "<s>": 0, "</s>": 0, "<0x21>": 0, "▁": -9, "a": -9, "b": -9, "ab": -2, "ba": -1, "▁a": -3}
    stated = {"tokens": list(pieces), "scores": list(map(float, pieces.values())), "token_type": [2, 3, 3, 6, *[1] * 6]}
    path = rewritten("gguf-q4_0", tmp_path / "m.gguf", {f"tokenizer.ggml.{key}": x for key, x in stated.items()})
    tokenizer = source.load_tokenizer(find(path))
    ids = tokenizer.encode("aba ab!</s>")
    assert tokenizer.convert_ids_to_tokens(ids) == ["<s>", "▁a", "ba", "▁", "ab", "<0x21>", "</s>"]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "aba ab!"


def test_a_file_as_google_writes_it_and_a_template_that_leaves_bos_to_the_runtime(tmp_path):
    stated = {
        "gemma3.mm.tokens_per_image": 256,
        "gemma3.vision.block_count": 27,
        "tokenizer.ggml.add_space_prefix": None,
    }
    stated |= {"tokenizer.ggml.add_bos_token": True, "tokenizer.chat_template": "{{ messages[0].content }}"}
    checkpoint = find(rewritten("gguf-gemma3", tmp_path / "m.gguf", stated))
    tokenizer = source.load_tokenizer(checkpoint)
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode("a")) == ["<s>", "a"]
    assert assets.generation(checkpoint, source.load_config(checkpoint), tokenizer).chat_bos == tokenizer.bos_token_id


@pytest.mark.parametrize(("pre", "expected"), [("gpt-2", "1212"), ("smollm", "1 2 1 2"), ("llama-bpe", "<s> 12 1 2")])
def test_text_is_split_as_the_file_says(tmp_path, pre, expected):
    stated = {"tokens": ["1", "2", "12", "1212", "<s>", "[PAD5]"], "token_type": [1, 1, 1, 1, 3, 5], "pre": pre}
    stated |= {"merges": ["1 2", "12 12"], "bos_token_id": 4, "add_bos_token": None}
    stated |= dict.fromkeys(["eos_token_id", "unknown_token_id", "padding_token_id"])
    path = rewritten("gguf-qwen3-moe", tmp_path / "m.gguf", {f"tokenizer.ggml.{key}": x for key, x in stated.items()})
    tokenizer = source.load_tokenizer(find(path))
    assert (tokenizer.convert_ids_to_tokens(tokenizer.encode("1212")), len(tokenizer)) == (expected.split(), 5)


def open_fully(path):
    checkpoint = find(path)
    return source.load_config(checkpoint), source.load_tokenizer(checkpoint), source.load_model(checkpoint, "float32")


@pytest.mark.parametrize(
    ("metadata", "added", "message"),
    [
        ({"general.architecture": "rwkv7"}, {}, "architecture 'rwkv7'"),
        ({"general.type": "adapter"}, {}, "general.type is 'adapter'"),
        ({"gemma.logit_scale": 0.5}, {}, "it sets gemma.logit_scale"),
        ({"gemma.rope.scaling.type": "new", "gemma.rope.scaling.factor": 2.0}, {}, "rope.scaling.type is 'new'"),
        ({"gemma.block_count": None}, {}, "lacks gemma.block_count"),
        ({"gemma.feed_forward_length": 2**30}, {}, "far larger model"),
        ({"gemma.feed_forward_length": 16}, {}, "has the shape"),
        ({"tokenizer.ggml.model": "t5"}, {}, "tokenizer.ggml.model is 't5'"),
        ({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "new"}, {}, "tokenizer.ggml.pre is 'new'"),
        ({}, {"blk.0.attn_q.scale": np.ones(1, np.float32)}, "no place for: blk.0.attn_q.scale"),
        ({}, {"blk.0.attn_q_norm.weight": np.ones(16, np.float32)}, "no place for .*q_norm"),
        ({}, {"blk.0.attn_q.bias": np.ones(32, np.int8)}, "in the type I8"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tmp_path, metadata, added, message):
    with pytest.raises(QsampleError, match=message):
        open_fully(rewritten("gguf-gemma", tmp_path / "m.gguf", metadata, added))


@pytest.mark.parametrize("size", [0, 4, 20, 1000, 3500, -100])
def test_a_file_that_is_cut_short_is_named(tmp_path, size):
    (tmp_path / "m.gguf").write_bytes(FILE.read_bytes()[:size])
    with pytest.raises(QsampleError, match=r"m\.gguf is (damaged or cut short|not a GGUF file)"):
        open_fully(tmp_path / "m.gguf")
