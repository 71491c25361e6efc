"""A merged LoRA has the logits of PEFT's unmerged model, or is refused."""

import peft
import pytest
import torch
import transformers

from qsample import LLM, QsampleError, SamplingParams, export
from qsample.exporter import source
from qsample.store import checkpoint as checkpoints
from tests.checkpoints import VOCAB, byte_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
REPEATED = {"layer_replication": [[0, 3], [1, 4]]}
TABLES = ["embed_tokens", "lm_head"]


def train(base, folder, vocab=None, save_embedding_layers="auto", **settings):
    """Saves an adapter in which every trainable weight has moved, and returns PEFT's model."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if vocab:
        model.resize_token_embeddings(vocab, mean_resizing=False)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, **{"target_modules": ["v_proj"]} | settings))
    with torch.no_grad():
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight.add_(0.1 * torch.randn_like(weight))
    adapted.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return adapted.eval().requires_grad_(False)


# The head of llama and of gemma3 is tied, and that of mistral is not.
CASES = {
    "a tied head": ("llama", {"target_modules": ["lm_head"]}),
    "a tied table": ("llama", {"target_modules": ["embed_tokens"]}),
    "a scaled table": ("gemma3", {"target_modules": TABLES}),
    "kept tied": ("llama", {"target_modules": TABLES, "ensure_weight_tying": True}),
    "a head trained whole": ("llama", {"modules_to_save": ["lm_head"]}),
    "repeated layers": ("llama", REPEATED),
    "repeated layers with biases": ("llama3-rope", {**REPEATED, "lora_bias": True}),
    "DoRA": ("llama", {"target_modules": ["v_proj", "lm_head"], "use_dora": True, **REPEATED}),
    "added tokens": ("llama", {"vocab": VOCAB + 8}),
    "added tokens, untied": ("mistral", {"vocab": VOCAB + 8, "modules_to_save": TABLES}),
    "added tokens trained alone": ("llama", {"vocab": VOCAB + 8, "trainable_token_indices": [VOCAB + 7]}),
    "a table cut to its tokenizer": ("llama", {"vocab": VOCAB - 60}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_merged_adapter_has_the_logits_of_pefts_unmerged_model(checkpoint, tmp_path, case):
    family, settings = CASES[case]
    adapted, found = train(checkpoint(family), tmp_path, **settings), checkpoints.find(tmp_path)
    ids = torch.linspace(4, settings.get("vocab", VOCAB) - 1, 64).long()[None]
    merged, config = source.load_model(found, "float32"), source.load_config(found)
    torch.testing.assert_close(merged(ids).logits, adapted(ids, use_cache=False).logits, atol=1e-4, rtol=0)
    assert (config.vocab_size, config.num_hidden_layers) == (len(merged.lm_head.weight), len(merged.model.layers))


def test_a_repeated_layer_keeps_its_kind_of_attention(checkpoint, tmp_path):
    train(checkpoint("qwen2"), tmp_path, **REPEATED)
    sliding, full = "sliding_attention", "full_attention"
    merged = source.load_model(checkpoints.find(tmp_path), "float32")
    assert merged.config.layer_types == [sliding, full, sliding, full, sliding, full]
    assert [layer.self_attn.sliding_window for layer in merged.model.layers] == [4, None] * 3


def test_a_head_that_no_adapter_touches_is_still_stored_once(checkpoint, tmp_path):
    train(checkpoint("llama"), tmp_path)
    merged = source.load_model(checkpoints.find(tmp_path), "bfloat16")
    assert merged.lm_head.weight is merged.model.embed_tokens.weight


def test_a_bundle_with_a_tied_head_repeated_layers_and_added_tokens_has_pefts_logits(checkpoint, tmp_path):
    settings = {"vocab": VOCAB + 8, "target_modules": ["v_proj", "lm_head"], **REPEATED}
    adapted, tokenizer = train(checkpoint("llama"), tmp_path / "adapter", **settings), byte_tokenizer()
    tokenizer.add_tokens([f"<added{index}>" for index in range(VOCAB + 8 - len(tokenizer))])
    tokenizer.save_pretrained(tmp_path / "adapter")
    llm = LLM(export(tmp_path / "adapter", tmp_path / "out", target="onnxruntime"))
    (found,) = llm.generate("a<added67>b", SamplingParams(max_tokens=1, logprobs=20))[0].top_logprobs
    ids = tokenizer("a<added67>b", return_tensors="pt").input_ids
    best = adapted(ids, use_cache=False).logits[0, -1].log_softmax(-1).topk(20)
    assert VOCAB + 7 in ids
    assert found == pytest.approx(dict(zip(best.indices.tolist(), best.values.tolist(), strict=True)), abs=1e-4)


def test_added_tokens_whose_head_was_not_saved_are_refused(checkpoint, tmp_path):
    train(checkpoint("mistral"), tmp_path, VOCAB + 8, save_embedding_layers=False, modules_to_save=["embed_tokens"])
    with pytest.raises(QsampleError, match="adds tokens without all their embeddings"):
        source.load_model(checkpoints.find(tmp_path), "float32")


def test_an_adapter_that_acts_only_after_some_tokens_is_refused(checkpoint, tmp_path):
    train(checkpoint("llama"), tmp_path, alora_invocation_tokens=[5, 6], task_type="CAUSAL_LM")
    with pytest.raises(QsampleError, match="aLoRA"):
        source.load_model(checkpoints.find(tmp_path), "float32")


def test_a_merge_that_gives_another_model_is_refused(checkpoint, tmp_path, monkeypatch):
    train(checkpoint("llama"), tmp_path)
    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", lambda *_, **__: None)
    with pytest.raises(QsampleError, match="logits are not those of PEFT's unmerged"):
        source.load_model(checkpoints.find(tmp_path), "float32")
