"""What transformers would read from a checkpoint is carried into the bundle, or named."""

import io
import json
import shutil
import sys
from pathlib import Path

import peft
import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file

import qsample
from qsample import LLM, QsampleError, SamplingParams, export, pipeline
from qsample.bundle import Bundle
from qsample.exporter import pipeline as exporter
from qsample.exporter import source
from qsample.exporter.quantize import calibration
from qsample.nn import SamplingLM
from qsample.nn.lm import context_limit
from qsample.store import checkpoint as checkpoints
from qsample.store import recipe
from qsample.store.hub import download
from qsample.store.locate import cache_entry
from qsample.verify.checks import verify
from tests.checkpoints import byte_tokenizer, tiny_model
from tests.exporter.test_targets import edit_manifest
from tests.hub import stand_in_hub

IDS = [5, 9, 30, 7]
PROSE = Path(qsample.__file__).with_name("exporter") / "prose.txt"


@pytest.fixture
def copy(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama"), tmp_path / "checkpoint")


def edit(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def adapted(checkpoint, tmp_path):
    """An adapter's folder, and the logits of its base with it, unmerged."""
    base = transformers.AutoModelForCausalLM.from_pretrained(checkpoint("llama"))
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    with torch.no_grad():
        return tmp_path / "adapter", model(torch.tensor([IDS])).logits[0, -1]


def test_an_adapter_alone_exports_merged_and_verifies(adapted, llm, tmp_path):
    folder, logits = adapted
    out, params = export(folder, tmp_path / "out", target="onnxruntime"), SamplingParams(max_tokens=1, logprobs=5)
    (found,), (plain,) = LLM(out).generate(IDS, params)[0].top_logprobs, llm.generate(IDS, params)[0].top_logprobs
    assert list(found.values()) == pytest.approx(logits.log_softmax(-1)[list(found)].tolist(), abs=1e-4)
    assert list(found.values()) != pytest.approx(list(plain.values()), abs=1e-2)
    assert verify(Bundle(out), tokens=32).passed


@pytest.mark.parametrize("where", ["beside its base", "on the Hub"])
def test_an_adapter_is_merged_wherever_it_is(adapted, copy, where):
    folder, logits = adapted
    with stand_in_hub() as hub:
        edit(folder / "adapter_config.json", base_model_name_or_path="me/base")
        if where == "on the Hub":
            hub.repos["model", "me/base"], hub.repos["model", "me/adapter"] = files_of(copy), files_of(folder)
        else:
            shutil.copytree(folder, copy, dirs_exist_ok=True)
        found = checkpoints.find("me/adapter" if where == "on the Hub" else copy)
        assert source.load_tokenizer(found).eos_token == "<eos>"
        torch.testing.assert_close(
            source.load_model(found, "float32")(torch.tensor([IDS])).logits[0, -1], logits, atol=1e-4, rtol=0
        )


def test_an_adapter_that_cannot_be_merged_is_refused(adapted, copy, tmp_path, monkeypatch):
    shutil.copytree(adapted[0], copy, dirs_exist_ok=True)
    with monkeypatch.context() as patch, pytest.raises(QsampleError, match="the extra `lora`"):
        patch.setitem(sys.modules, "peft", None)
        export(copy, tmp_path / "out")
    weights = load_file(copy / "adapter_model.safetensors")
    save_file(dict(list(weights.items())[1:]), copy / "adapter_model.safetensors")
    with pytest.raises(QsampleError, match="does not fit its base"):
        export(copy, tmp_path / "out")
    edit(copy / "adapter_config.json", peft_type="PREFIX_TUNING")
    with pytest.raises(QsampleError, match="only LoRA"):
        export(copy, tmp_path / "out")
    (copy / "adapter_model.safetensors").rename(copy / "adapter_model.bin")
    with pytest.raises(QsampleError, match=r"the adapter in .* has no \.safetensors"):
        export(copy, tmp_path / "out")


def test_a_change_to_an_adapters_base_is_a_new_export(adapted, copy):
    edit(adapted[0] / "adapter_config.json", base_model_name_or_path=str(copy))
    before = cache_entry(checkpoints.find(adapted[0]), None)
    edit(copy / "config.json", rms_norm_eps=0.5)
    assert cache_entry(checkpoints.find(adapted[0]), None) != before


def test_every_template_of_a_hub_model_reaches_the_pipeline_and_its_token_every_download(copy, tmp_path, monkeypatch):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = {"default": "plain", "tool_use": "{{ tools[0].name }}"}
    tokenizer.save_pretrained(copy)
    asked, snapshot = [], download._snapshot
    monkeypatch.setattr(download, "_snapshot", lambda repo, **named: (asked.append(named), snapshot(repo, **named))[1])
    with stand_in_hub() as hub:
        hub.repos["model", "me/tools"] = files_of(copy)
        model = qsample.AutoModelForCausalLM.from_pretrained(
            "me/tools", token="mine", local_files_only=False, target="onnxruntime"
        )
    assert len(asked) > 1 and {(each["token"], each["local_files_only"]) for each in asked} == {("mine", False)}
    model.save_pretrained(tmp_path / "saved")
    chat, run = (
        [{"role": "user", "content": "Hi"}],
        pipeline(model=tmp_path / "saved", max_new_tokens=1, return_tensors=True),
    )
    prompts = [run(chat, tools=tools)[0]["generated_token_ids"][:-1] for tools in (None, [{"name": "search"}])]
    assert tokenizer.batch_decode(prompts) == ["plain", "search"]


def test_a_context_that_yarn_was_added_for_exports(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen2"), tmp_path / "qwen")
    config = json.loads((folder / "config.json").read_text())
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    config["rope_scaling"] = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    (folder / "config.json").write_text(json.dumps(config))
    assert context_limit(transformers.AutoConfig.from_pretrained(folder), None) == 64
    assert verify(Bundle(export(folder, tmp_path / "out", max_context=256, target="onnxruntime")), tokens=32).passed
    with pytest.raises(QsampleError, match="at most 256"):
        export(folder, tmp_path / "out", max_context=257)


def test_a_sentencepiece_model_alone_becomes_the_tokenizer(copy, tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (copy / name).unlink()
    trained = io.BytesIO()
    settings = {"vocab_size": 200, "model_type": "bpe", "normalization_rule_name": "identity", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(input=PROSE, model_writer=trained, **settings)
    (copy / "tokenizer.model").write_bytes(trained.getvalue())
    (copy / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    tokenizer = LLM(export(copy, tmp_path / "out", target="onnxruntime"))._runner.preparation.tokenizer
    expected = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue()).encode("the river and the town")
    assert tokenizer.encode_plain("the river and the town") == expected


def test_what_is_left_out_is_named(copy, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([f"<extra{index}>" for index in range(70)])
    tokenizer.save_pretrained(copy)
    save_file(
        load_file(copy / "model.safetensors") | {"value_head": torch.ones(1)},
        copy / "model.safetensors",
        {"format": "pt"},
    )
    with pytest.warns(UserWarning) as caught:
        export(copy, tmp_path / "out", target="onnxruntime")
    said = "\n".join(str(warning.message) for warning in caught)
    named = ["330 tokens and the model 320", "value_head"]
    assert [words for words in named if words not in said] == []


def test_a_calibration_file_that_changes_is_a_new_export(checkpoint, bundle, tmp_path, monkeypatch):
    exports = []

    def record(model, output, **options):
        exports.append(shutil.copytree(bundle("llama"), output))

    monkeypatch.setattr(exporter, "export", record)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("QSAMPLE_CACHE", str(tmp_path / "cache"))
    for text in ("one", "one", "two"):
        (tmp_path / "file").write_text(text)
        qsample.AutoModelForCausalLM.from_pretrained(checkpoint("llama"), quantize="int8", calibration="~/file")
    assert len(exports) == 2


def test_only_a_little_of_a_large_calibration_file_is_tokenized_from_all_over_it():
    class Watched:
        def __init__(self):
            self.real, self.backend_tokenizer, self.lengths = byte_tokenizer(), self, []

        def __call__(self, text):
            return self.real(text)

        def encode(self, text, **options):
            self.lengths.append(len(text))
            return self.real.backend_tokenizer.encode(text, **options)

    tokenizer = Watched()
    ids = calibration.from_text("a" * 10_000_000 + "b" * 10_000_000, "big", tokenizer, 2048)
    assert sum(tokenizer.lengths) < 200_000
    assert "".join(tokenizer.real.batch_decode(ids[:, 64:65])) == "a" * 24 + "b" * 24


def test_calibration_reads_what_the_other_commands_read(tmp_path):
    files = {
        "a.txt": "one\n\ntwo",
        "a.csv": "id,text\n1,one\n2,two",
        "a.jsonl": '"one"\n[{"role": "user", "content": "two"}]',
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
        assert exporter._calibration_text(str(tmp_path / name)) == "one\n\ntwo"
    (tmp_path / "b.csv").write_text("a,b\n1,2")
    with pytest.warns(UserWarning, match="calibrating on it whole"):
        assert exporter._calibration_text(str(tmp_path / "b.csv")) == "a,b\n1,2"


def test_an_empty_list_in_a_recipe_overrides_the_familys(checkpoint, tmp_path):
    (tmp_path / "mine.toml").write_text("unsafe_dtypes = []")
    assert checkpoints.find(checkpoint("gemma3")).recipe.unsafe_dtypes == ["float16"]
    assert checkpoints.find(checkpoint("gemma3"), recipe=recipe.read(tmp_path / "mine.toml")).recipe.unsafe_dtypes == []


@pytest.mark.parametrize(("defaults", "reason"), [({"top_z": 1}, "sets 'top_z'"), ({"top_p": 7}, "top_p must be")])
def test_a_bad_default_in_a_manifest_is_named(bundle, tmp_path, defaults, reason):
    folder = shutil.copytree(bundle("llama"), tmp_path / "bundle")
    edit_manifest(folder, lambda manifest: manifest["generation"].update(defaults=defaults))
    with pytest.raises(QsampleError, match=reason):
        LLM(folder)


@torch.no_grad()
def test_a_model_with_dynamic_rope_is_its_own_again_once_its_attention_is_set_back():
    model, past_its_length = tiny_model("llama-dynamic-rope"), torch.arange(4, 204)[None]
    SamplingLM(model)
    model.set_attn_implementation("sdpa")
    assert torch.equal(model(past_its_length).logits, tiny_model("llama-dynamic-rope")(past_its_length).logits)
