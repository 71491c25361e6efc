"""Write the tiny checkpoints in `written/`, each with its makers' own tool. Run it by hand:

    LLAMA_CPP=/path/to/llama.cpp python -m tests.quantized.write_checkpoints NAME...

Beside each checkpoint go the logits for `IDS` of the model as that tool loads or dequantizes it. The tools patch torch
and transformers, so give each its own run. The files were written with gptqmodel 7.7.0, autoawq 0.2.9, llmcompressor
0.15.0 on compressed-tensors 0.20.1, nvidia-modelopt 0.49.0, bitsandbytes 0.51.0, transformers 5.27.1, and the llama.cpp
of llama-cpp-python 0.3.38, all on a CPU.
"""

import copy
import ctypes
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import sentencepiece
import torch
import transformers

from qsample.exporter.cache_type import PROSE

WRITTEN = Path(__file__).with_name("written")
VOCAB = 96
IDS = np.random.default_rng(0).integers(3, VOCAB, 24).tolist()
CALIBRATION = torch.randint(3, VOCAB, (16, 48), generator=torch.Generator().manual_seed(1))
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}assistant:"
# A row of 256 is the shortest that GGUF's K and IQ types take.
SIZES = {"vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 1, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64, "initializer_range": 0.15}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None, "tie_word_embeddings": True}
SMALLEST = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
SMALLEST |= {"initializer_range": 0.25}
# The converter tells a byte-level tokenizer by a checksum, so it has to be told what ours is like.
AS_QWEN2 = "import conversion.base as b, convert_hf_to_gguf as c; b.TextModel.get_vocab_base_pre = lambda *_: 'qwen2'"
AS_QWEN2 += "; c.main()"
FLOAT32_CACHE = {"type_k": 0, "type_v": 0}
KEPT = ("config.json", "hf_quant_config.json", "*.safetensors")


def original(folder, kind="llama", dtype=torch.float16, **settings):
    """Save a seeded model, and a SentencePiece tokenizer."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # they start out neutral, which would hide a dropped one
            parameter.add_(torch.randn_like(parameter) * 0.2)
    model.to(dtype).save_pretrained(folder)
    trained, lines = io.BytesIO(), iter(PROSE.read_text().lower().splitlines())
    training = {"model_type": "bpe", "vocab_size": VOCAB, "control_symbols": ["<|im_end|>"], "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=trained, **training)
    (folder / "tokenizer.model").write_bytes(trained.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer", "chat_template": TEMPLATE, "pad_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def load(folder, **settings):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **settings)


@torch.no_grad()
def logits_of(model):
    return model(torch.tensor([IDS])).logits[0].float().numpy()


@torch.no_grad()
def with_projections(source, loaded, dequantize):
    """The logits in float32 of the tool's `loaded` model, whose quantized layers `dequantize` turns into matrices."""
    model = load(source, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        path, _, leaf = name.rpartition(".")
        module = loaded.get_submodule(path)
        parameter.copy_(dequantize(module) if name.endswith("proj.weight") else getattr(module, leaf))
    return logits_of(model)


def gptq(scratch, out, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    source = original(scratch)
    model = GPTQModel.load(str(source), QuantizeConfig(**settings, device="cpu", offload_to_disk=False))
    model.quantize([{"input_ids": ids[None], "attention_mask": torch.ones_like(ids[None])} for ids in CALIBRATION])
    model.save(str(out))
    loaded = GPTQModel.load(str(out), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16).model
    return with_projections(source, loaded, lambda layer: layer.dequantize_weight().T)


def awq(scratch, out):
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    source = original(scratch)
    model = AutoAWQForCausalLM.from_pretrained(str(source), device_map="cpu")
    settings = {"zero_point": True, "q_group_size": 64, "w_bit": 4, "version": "GEMM"}
    model.quantize(None, settings, calib_data=CALIBRATION.tolist(), max_calib_seq_len=48, apply_clip=False)
    model.save_quantized(str(out))
    return with_projections(
        source, model.model, lambda layer: dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, 64).T
    )


def compressed(scratch, out, preset, kind="llama", sizes=(), cache=None, **weights):
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    source = original(scratch, kind, torch.bfloat16, **dict(sizes))
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | weights)
    recipe = QuantizationModifier(config_groups={"all": scheme}, ignore=["lm_head"], kv_cache_scheme=cache)
    data = Dataset.from_dict({"input_ids": CALIBRATION.tolist(), "attention_mask": [[1] * 48] * 16})
    model = oneshot(model=load(source), recipe=recipe, dataset=data, pipeline="basic", num_calibration_samples=16)
    model.save_pretrained(out, save_compressed=True)
    loaded = load(out, dtype=torch.float32, quantization_config=transformers.CompressedTensorsConfig(dequantize=True))
    return with_projections(source, loaded, lambda layer: layer.weight)


def modelopt(scratch, out, preset, block=None, cache=False):
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.unified_export_hf import requantize_resmooth_fused_llm_layers

    source, settings = original(scratch), copy.deepcopy(getattr(quantization, preset))
    for entry in settings["quant_cfg"]:
        if block and entry["quantizer_name"] == "*weight_quantizer":
            entry["cfg"]["block_sizes"][-1] = block
    settings["quant_cfg"] += quantization.FP8_KV_CFG["quant_cfg"] if cache else []
    model = quantization.quantize(load(source, dtype=torch.float32), settings, lambda model: model(CALIBRATION))
    requantize_resmooth_fused_llm_layers(model)  # the export's first step, by which siblings share their scales

    def dequantize(layer):
        scale = layer.input_quantizer.pre_quant_scale
        if not preset.startswith("NVFP4"):
            return layer.weight_quantizer(layer.weight) * (1 if scale is None else scale)
        nvfp4 = quantization.qtensor.NVFP4QTensor  # the quantizer itself needs a GPU for this format
        overall = nvfp4.get_weights_scaling_factor_2_from_quantizer(layer.weight_quantizer)
        packed, scales, _ = nvfp4.quantize(layer.weight, 16, weights_scaling_factor_2=overall)
        return packed.dequantize(scale=scales, double_scale=overall, block_sizes={-1: 16})

    logits = with_projections(source, model, dequantize)
    export_hf_checkpoint(model, export_dir=out)
    if preset == "FP8_DEFAULT_CFG":  # as earlier releases wrote it
        config = json.loads((out / "config.json").read_text())
        del config["quantization_config"]
        (out / "config.json").write_text(json.dumps(config, indent=2))
    return logits


def bitsandbytes(scratch, out, **settings):
    from transformers.integrations.bitsandbytes import dequantize_bnb_weight

    source = original(scratch)
    load(source, quantization_config=transformers.BitsAndBytesConfig(**settings), device_map="cpu").save_pretrained(out)
    loaded = load(out, device_map="cpu")
    return with_projections(
        source, loaded, lambda layer: dequantize_bnb_weight(layer.weight, getattr(layer, "state", None))
    )


def fp8(scratch, out):
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    settings = transformers.FineGrainedFP8Config(weight_block_size=(32, 32))
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):  # only its products need a GPU
        load(original(scratch), quantization_config=settings).save_pretrained(out)
    settings = transformers.FineGrainedFP8Config(dequantize=True)
    return logits_of(load(out, dtype=torch.float32, quantization_config=settings))


def convert_to_gguf(source, path, is_known=True):
    converter = Path(os.environ["LLAMA_CPP"]) / "convert_hf_to_gguf.py"
    arguments = [source, "--outfile", path, "--outtype", "f16"]
    program = [converter] if is_known else ["-c", AS_QWEN2]
    subprocess.run([sys.executable, *program, *arguments], check=True, cwd=converter.parent)


def quantize_gguf(source, path, kind, pure=False):
    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.pure, settings.allow_requantize = kind, pure, True
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)) == 0


def llama_cpp_logits(path, ids, **settings):
    import llama_cpp

    model = llama_cpp.Llama(str(path), n_ctx=len(ids), logits_all=True, verbose=False, **settings)
    model.eval(ids)
    return np.array(model.scores[: len(ids)])


def gguf(scratch, out, quantization, kind="llama", pure=False, **settings):
    import llama_cpp

    out.mkdir()
    (source := scratch / "tiny").mkdir()
    original(source, kind, **settings)
    if needs_merges := kind == "qwen3_moe":  # its converter takes no SentencePiece
        (source / "tokenizer.model").unlink()
        pieces = ["<|endoftext|>", "<s>", "<|im_end|>", "Ġ", *map(chr, range(33, 123)), "Ġt", "he"]
        vocabulary = {piece: token for token, piece in enumerate(pieces)}
        transformers.Qwen2Tokenizer(vocabulary, [("Ġ", "t"), ("h", "e")], chat_template=TEMPLATE).save_pretrained(
            source
        )
    convert_to_gguf(source, scratch / "half.gguf", is_known=not needs_merges)
    file_type = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quantization}")
    quantize_gguf(scratch / "half.gguf", out / "model.gguf", file_type, pure)
    quantize_gguf(out / "model.gguf", scratch / "wide.gguf", llama_cpp.LLAMA_FTYPE_ALL_F32)
    return llama_cpp_logits(scratch / "wide.gguf", IDS, **FLOAT32_CACHE)


def family(kind, quantization="Q8_0", **settings):
    return partial(gguf, quantization=quantization, kind=kind, **SMALLEST | settings)


def rope(kind, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0, **values}}


SHORT = {"original_max_position_embeddings": 16}
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
WINDOWS = {"sliding_window": 4, "query_pre_attn_scalar": 16}
LONG = {"short_factor": [1.0, 1.5, 2.0] * 2, "long_factor": [4.0] * 6, "partial_rotary_factor": 0.75}
CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}
WRITERS = {
    "gptq-v1": partial(gptq, bits=4, group_size=64, sym=False, desc_act=False),
    "gptq-v2": partial(gptq, bits=8, group_size=-1, sym=False, act_group_aware=False, format="gptq_v2"),
    "gptq-act-order": partial(gptq, bits=4, group_size=32, desc_act=True, act_group_aware=False),
    "gptq-3-bit": partial(gptq, bits=3, group_size=32, sym=False, desc_act=False),
    "awq": awq,
    "compressed-packed": partial(compressed, preset="W4A16_ASYM", group_size=32),
    "compressed-int8": partial(compressed, preset="W8A8"),
    "compressed-fp8": partial(compressed, preset="FP8", cache=CACHE),
    "compressed-nvfp4": partial(compressed, preset="NVFP4"),
    "compressed-mxfp4": partial(compressed, preset="MXFP4A16"),
    "modelopt-fp8": partial(modelopt, preset="FP8_DEFAULT_CFG", cache=True),
    "modelopt-nvfp4": partial(modelopt, preset="NVFP4_DEFAULT_CFG"),
    "modelopt-int4-awq": partial(modelopt, preset="INT4_AWQ_CFG", block=64),
    "modelopt-int8": partial(modelopt, preset="INT8_SMOOTHQUANT_CFG"),
    "bitsandbytes-nf4": partial(
        bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "bitsandbytes-fp4": partial(bitsandbytes, load_in_4bit=True, bnb_4bit_quant_storage="bfloat16"),
    "bitsandbytes-int8": partial(bitsandbytes, load_in_8bit=True),
    "fp8-blocks": fp8,
    "gguf-q4_0": partial(gguf, quantization="Q4_0", pure=True),
    "gguf-q4_k_m": partial(gguf, quantization="Q4_K_M"),
    "gguf-llama3": family(
        "llama",
        "Q4_1",
        attention_bias=True,
        tie_word_embeddings=False,
        **rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT),
    ),
    "gguf-mixtral": family("mixtral", "Q4_0", **EXPERTS, **rope("linear", factor=2.0)),
    "gguf-qwen2": family("qwen2", "IQ4_NL"),
    "gguf-qwen3": family("qwen3", head_dim=32, **rope("yarn", factor=4.0, **SHORT)),
    "gguf-qwen3-moe": family("qwen3_moe", "Q4_0", moe_intermediate_size=32, norm_topk_prob=True, **EXPERTS),
    "gguf-gemma": family("gemma"),
    "gguf-gemma2": family(
        "gemma2", num_hidden_layers=2, attn_logit_softcapping=2.0, final_logit_softcapping=3.0, **WINDOWS
    ),
    "gguf-gemma3": family("gemma3_text", "Q4_0", num_hidden_layers=6, **WINDOWS),
    "gguf-phi3": family(
        "phi3", max_position_embeddings=1024, original_max_position_embeddings=256, **rope("longrope", **LONG)
    ),
}


def write(name):
    folder = WRITTEN / name
    with tempfile.TemporaryDirectory() as scratch:
        (source := Path(scratch) / "source").mkdir()
        logits = WRITERS[name](source, out := Path(scratch) / "out")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        for path in (path for pattern in (*KEPT, "*.gguf") for path in out.glob(pattern)):
            shutil.copyfile(path, folder / path.name)
    np.save(folder / "logits.npy", logits.astype(np.float16))


if __name__ == "__main__":
    for each in sys.argv[1:]:
        write(each)
