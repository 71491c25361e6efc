"""The models that are timed, and each contender's build of them, made once and kept in the user's cache."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from qsample.bench.backends import target_of
from qsample.bundle import TOKENIZER, Bundle, is_bundle
from qsample.errors import QsampleError
from qsample.staging import staged_folder
from qsample.store.checkpoint import Checkpoint, find
from qsample.store.locate import cache_entry, locate
from qsample.store.recipe import Recipe
from qsample.store.sources import find_source

SMOLLM2 = "smollm2"
# Timed with random weights: Gemma 3 270M, LFM2-350M and Llama 3.2 1B.
SHAPES: dict[str, dict[str, Any]] = {
    "gemma-shape": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_hidden_layers": 18,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
        "max_position_embeddings": 32768,
    },
    "lfm2-shape": {
        "model_type": "lfm2",
        "vocab_size": 65536,
        "hidden_size": 1024,
        "intermediate_size": 4608,
        "block_auto_adjust_ff_dim": False,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
    "llama-shape": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "tie_word_embeddings": True,
        "max_position_embeddings": 131072,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500000.0,
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
}
_find = cache(find)  # each call asks the hub


@dataclass(frozen=True)
class Model:
    name: str
    precision: str
    checkpoint: str | None  # what `find` takes; None for a bundle whose source is gone or quantized
    revision: str | None = None
    bundle: Path | None = None  # set if the user named a bundle

    @property
    def random(self) -> bool:
        return self.name in SHAPES

    @property
    def title(self) -> str:
        return f"{Path(self.name).name}{' (random weights)' if self.random else ''} {self.precision}"

    def find(self) -> Checkpoint:
        if self.checkpoint is None:
            raise QsampleError("the checkpoint that the bundle was exported from cannot be found, or is quantized")
        return _find(random_checkpoint(self.name) if self.random else self.checkpoint, revision=self.revision)


def resolve(name: str, precisions: tuple[str, ...]) -> list[Model]:
    """The model that `--model` names, once for each precision. A bundle has only its own precision."""
    if not is_bundle(name):
        if name not in SHAPES and ((named := find(name)).gguf or named.is_quantized):
            raise QsampleError(f"{name} has a precision of its own. Export it, and give the benchmark its bundle.")
        return [Model(name, precision, name) for precision in precisions]
    bundle = Bundle(name).of_kind("model")
    options, source = bundle.manifest.options, bundle.manifest.source
    precision = options.quantize or "float32"  # a CPU runs half precision as float32
    try:
        found = find_source(source)
    except QsampleError:
        found = None
    is_plain = found and not (found.gguf or found.is_quantized)  # the other engines' models are built from floats
    checkpoint, revision = (found.name, found.revision) if found and is_plain else (None, None)
    return [Model(str(bundle.path), precision, checkpoint, revision, bundle.path)]


def export_options(model: Model, backend: str | None = None) -> dict[str, object]:
    """The export options for `model`: a user's defaults, except that random weights are not calibrated."""
    options: dict[str, object] = {}
    if model.bundle:
        return options
    if target := target_of(backend):
        options["target"] = target
    if model.precision != "float32":
        options["quantize"] = model.precision
    if model.precision == "int4" and model.random:
        options["calibration"] = "none"
    return options


def qsample_model(model: Model, backend: str | None = None, **asked: int) -> Path:
    """The user's bundle, or else an export for `backend` that also has the options `asked` for."""
    source = random_checkpoint(model.name) if model.random else model.name
    return model.bundle or locate(source, **export_options(model, backend), **asked).path


def peer_model(model: Model, backend: str, **asked: int) -> Path:
    """A bundle for a back end of ours that is a peer. If the user's bundle lacks its target, the source is exported."""
    if model.bundle and target_of(backend) not in Bundle(model.bundle).manifest.graphs:
        model = replace(model, name=str(model.find().folder), bundle=None)
    return qsample_model(model, backend, **asked)


def random_checkpoint(name: str) -> Path:
    """The folder of a checkpoint with one of the SHAPES and seeded random weights, in bfloat16 like the real one."""
    folder = cache_entry(Checkpoint(name, "seed 0, bfloat16", Path(), SHAPES[name]["model_type"], Recipe()), None)
    if not folder.exists():
        import torch
        import transformers

        config = transformers.AutoConfig.for_model(**SHAPES[name])
        torch.manual_seed(0)
        with staged_folder(folder) as partial:
            transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(partial)
    return folder


def fastest_genai_model(model: Model, provider: str = "cpu") -> Path:
    checkpoint, precision = model.find(), model.precision
    config, options = checkpoint.read_json("config.json"), ["prune_lm_head=true"]
    if config.get("tie_word_embeddings"):
        options.append("shared_embeddings=true")
    if config.get("sliding_window"):
        options.append("windowed_kv_cache=false")  # in 0.18, that cache refuses a sequence shorter than the window
    if precision != "float32":
        if provider == "cpu":
            options.append("accuracy_level=4")  # int8 activations
        options.append(f"block_size={64 if precision == 'int4' else 32}")  # as large as qsample's own
    if provider == "cuda":
        options.append("enable_cuda_graph=true")
        overflows = "float16" in checkpoint.recipe.unsafe_dtypes
        if precision == "float32":  # in 0.18, CUDA graphs need GroupQueryAttention, which has only 16-bit kernels
            precision = "bf16" if overflows else "float16"
        elif precision == "int4" and overflows:  # its int8 has no such option
            options.append("use_cuda_bf16=true")
    return genai_model(checkpoint, precision, *options, provider=provider)


def genai_model(model: str | Checkpoint, precision: str = "float32", *options: str, provider: str = "cpu") -> Path:
    checkpoint = find(model) if isinstance(model, str) else model
    folder = cache_entry(checkpoint, ("onnxruntime-genai", provider, precision, options))
    if not folder.exists():
        print(f"Building {checkpoint.name} for onnxruntime-genai once, into {folder}", file=sys.stderr)
        with staged_folder(folder) as partial:
            scratch = partial / "scratch"
            command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", provider, "-o", str(partial)]
            command += ["-i", str(_for_genai(checkpoint, scratch / "source")), "-c", str(scratch / "cache")]
            command += ["-p", precision.replace("float", "fp"), "--extra_options", "hf_token=false", *options]
            built = subprocess.run(command, capture_output=True, text=True)
            shutil.rmtree(scratch, ignore_errors=True)
            if built.returncode:
                reason = (built.stderr.strip().splitlines() or [f"exit status {built.returncode}"])[-1]
                raise QsampleError(f"onnxruntime-genai cannot build {checkpoint.name}: {reason}")
    return folder


def _for_genai(checkpoint: Checkpoint, copy: Path) -> Path:
    """The checkpoint, or a copy that onnxruntime-genai 0.18's builder can read."""
    has_tokenizer = any((checkpoint.folder / name).exists() for name in (TOKENIZER, "tokenizer_config.json"))
    if has_tokenizer and checkpoint.model_type != "gemma3_text":
        return checkpoint.folder
    import transformers
    from tokenizers import Tokenizer, models

    shutil.copytree(checkpoint.folder, copy)
    if not has_tokenizer:  # the builder insists on one, though the benchmark passes only ids
        core = Tokenizer(models.WordLevel({"<pad>": 0, "<eos>": 1, "<bos>": 2}, unk_token="<pad>"))
        transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>").save_pretrained(copy)
    if checkpoint.model_type == "gemma3_text":  # the builder reads rotary settings by transformers 4's flat names
        config = transformers.AutoConfig.from_pretrained(copy).to_dict()
        rope = config["rope_parameters"]
        rope |= rope["full_attention"] | {"rope_local_base_freq": rope["sliding_attention"]["rope_theta"]}
        (copy / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return copy


def gguf_model(model: Model) -> Path:
    checkpoint = model.find()
    folder = cache_entry(checkpoint, ("gguf", model.precision))
    if not folder.exists():
        from qsample.bench.gguf_file import write_gguf

        print(f"Building {checkpoint.name} for llama.cpp once, into {folder}", file=sys.stderr)
        with staged_folder(folder) as partial:
            write_gguf(checkpoint, model.precision, partial / "model.gguf")
    return folder / "model.gguf"
