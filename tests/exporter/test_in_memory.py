import copy

import peft
import pytest
import torch
import transformers

import qsample
from qsample import LLM, QsampleError, SamplingParams
from qsample.bundle import Bundle
from qsample.exporter import in_memory, source
from tests.checkpoints import byte_tokenizer, tiny_model

IDS = torch.tensor([[2, 40, 41, 42]])


def test_a_model_in_memory_is_exported_as_it_is_now_and_left_as_it_was(tmp_path):
    model, tokenizer = tiny_model("llama"), byte_tokenizer()
    model.model.norm.weight.data.neg_()
    model.generation_config.update(temperature=0.5)  # without do_sample, transformers would refuse to save it
    tokenizer.backend_tokenizer.enable_truncation(5)
    unspelled = list(range(len(tokenizer), model.config.vocab_size))
    expected = model.generate(IDS, do_sample=False, max_new_tokens=8, suppress_tokens=unspelled)[0, 4:].tolist()
    config, weights = copy.deepcopy(vars(model.config)), copy.deepcopy(model.state_dict())

    out = qsample.export(model.train(), tmp_path / "out", tokenizer=tokenizer)
    assert vars(model.config) == config and tokenizer.backend_tokenizer.truncation
    assert all(module.training for module in model.modules())
    assert all(x.requires_grad and torch.equal(x, weights[name]) for name, x in model.named_parameters())
    assert list(tmp_path.iterdir()) == [out]
    assert not any(tmp_path.name.encode() in path.read_bytes() for path in out.iterdir())

    manifest = Bundle(out).manifest
    assert (manifest.source.model, manifest.source.revision) == ("LlamaForCausalLM in memory", None)
    assert manifest.generation.defaults["temperature"] == 0.5
    llm, greedy = LLM(out), SamplingParams(temperature=0, max_tokens=8)
    assert list(llm.generate(IDS.tolist(), greedy)[0].token_ids) == expected
    assert llm.chat([{"role": "user", "content": "Hi"}], greedy)
    with pytest.raises(QsampleError, match="was a model in memory"):
        LLM(out, backend="torch")


def test_a_peft_model_is_merged_in_a_copy(tmp_path):
    lora = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_model("llama"), lora)
    expected = model(IDS).logits
    with pytest.warns(UserWarning, match="token ids only"):
        checkpoint = in_memory.saved(model, None, tmp_path, None)
    loaded = source.load_model(checkpoint, "float32")
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    torch.testing.assert_close(loaded(IDS).logits, expected, atol=1e-4, rtol=0)
    assert torch.equal(model(IDS).logits, expected) and any("lora_A" in name for name in model.state_dict())


def test_what_cannot_be_exported_from_memory_is_refused(tmp_path):
    model, hooked, out = tiny_model("llama"), tiny_model("llama").bfloat16(), tmp_path / "out"
    hooked.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 1.2)
    with torch.device("meta"):
        empty = transformers.LlamaForCausalLM(model.config)
    for arguments, keywords, message in [
        ((model,), {}, "needs output"),
        ((hooked, out), {}, "gives other logits"),
        ((model.model, out), {}, "no language-model head"),
        ((empty, out), {}, "meta device"),
        ((model.lm_head, out), {}, "qsample.attach"),
        ((model, out), {"tokenizer": "gpt2"}, "must be a transformers tokenizer"),
        ((tmp_path, out), {"tokenizer": byte_tokenizer()}, "for a model in memory"),
    ]:
        with pytest.raises(QsampleError, match=message):
            qsample.export(*arguments, **keywords)
    assert not list(tmp_path.iterdir())
