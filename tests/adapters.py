"""Seeded LoRA adapters that PEFT itself writes, and what PEFT computes with them."""

import warnings
from itertools import cycle

import peft
import torch
import transformers

from qsample import SamplingParams
from tests.checkpoints import loader
from tests.native.test_pages import ids


def load(checkpoint):
    kind = loader(transformers.AutoConfig.from_pretrained(checkpoint))
    return kind.from_pretrained(checkpoint, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def save_adapter(checkpoint, folder, seed=0, *, size=0.1, dtype="float32", **settings):
    """Both factors are random, so that it changes the model. Those of a tower stay as a text's training leaves them."""
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):  # of tied weights, and of GPT-2's transposed ones
        model = peft.get_peft_model(load(checkpoint), peft.LoraConfig(**{"target_modules": "all-linear"} | settings))
        for path, parameter in model.named_parameters():
            if ".lora_" in path and not any(word in path for word in ("vision", "visual", "projector")):
                parameter.data = (torch.randn_like(parameter) * size).to(getattr(torch, dtype))
        model.save_pretrained(folder)
    return folder


@torch.no_grad()
def peft_logprobs(checkpoint, adapter, ids):
    """Of each id but the first. `adapter` may be None."""
    model = load(checkpoint)
    with warnings.catch_warnings(action="ignore"):
        model = model if adapter is None else peft.PeftModel.from_pretrained(model, adapter)
    logits = model.eval()(input_ids=torch.tensor([ids]), use_cache=False).logits[0, :-1].double()
    return logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]].numpy()


# Adapters for the tiny Llama. No two have the same ranks, targets and type.
SETTINGS = {
    "all": {"r": 16, "lora_alpha": 8},
    "qv": {"r": 3, "target_modules": ["q_proj", "v_proj"], "use_rslora": True, "dtype": "bfloat16"},
    "patterns": {"r": 5, "target_modules": ["k_proj", "up_proj", "down_proj"], "layers_to_transform": [0, 2]}
    | {"rank_pattern": {r"2\.mlp\..*": 21}, "alpha_pattern": {"k_proj": 2.5, "up_proj": 11}, "dtype": "float16"},
    "tables": {"r": 9, "target_modules": ["embed_tokens", "lm_head", "gate_proj"]},
}


def requests(names, lengths=(40, 3, 21, 1, 11), **settings):
    """A prompt for each name, and parameters that report every log-probability."""
    settings = {"max_tokens": 4, "ignore_eos": True, "logprobs": 2, "prompt_logprobs": 1} | settings
    prompts = [ids(seed, length) for seed, (_, length) in enumerate(zip(names, cycle(lengths)))]
    return prompts, [SamplingParams(adapter=name, seed=seed, **settings) for seed, name in enumerate(names)]
