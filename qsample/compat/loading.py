"""The keywords of `from_pretrained`, sorted into those for the Hub, for the export and for `LLM`."""

from collections.abc import Mapping
from typing import Any

from qsample.errors import ParameterError
from qsample.options import OPTIONS
from qsample.params import unknown_name
from qsample.runtime.llm import LLM

ACCESS = ("token", "local_files_only")
_EXPORT = tuple(OPTIONS)
_ENGINE = tuple(LLM.__init__.__kwdefaults__ or ())
_RENAMED = {"torch_dtype": "dtype", "max_batch_size": "slots", "max_output_length": "max_context"}
_RENAMED |= {"tp": "tensor_parallel", "pp": "pipeline_parallel"}
# Remote code is never run, whatever is allowed. The others steer how another library loads or computes.
_HARMLESS = (
    *("trust_remote_code", "low_cpu_mem_usage", "use_safetensors", "weights_only", "attn_implementation"),
    *("use_cache", "use_cuda_graph", "max_prompt_length"),
)
_NEUTRAL = {"subfolder": ""} | dict.fromkeys(("force_download", "load_in_8bit", "load_in_4bit"), 0)
_ADVICE = {
    **dict.fromkeys(("load_in_8bit", "load_in_4bit", "quantization_config"), ': use quantize="int8" or "int4"'),
    "adapters": ": generate could not choose one. Use LLM, or give the adapter itself as the model",
    "cache_dir": ": set HF_HUB_CACHE and QSAMPLE_CACHE",
    **dict.fromkeys(("subfolder", "force_download", "config", "state_dict", "max_memory", "gguf_file"), ""),
}


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def sort_keywords(keywords: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Three groups of keywords: those for the Hub, those for the export, and those for `LLM`."""
    given = {_RENAMED.get(name, name): value for name, value in keywords.items() if value is not None}
    if given.pop("use_fp8", False) and given.setdefault("quantize", "fp8") != "fp8":
        raise ParameterError("use_fp8 cannot be combined with quantize")
    if (dtype := dtype_name(given.pop("dtype", "auto"))) != "auto":
        given["dtype"] = dtype
    known = (*ACCESS, *_EXPORT, *_ENGINE, *_HARMLESS)
    for name, value in given.items():
        if name not in known and name not in _ADVICE:
            raise ParameterError(unknown_name(name, known, "argument of from_pretrained"))
        if name in _ADVICE and value != _NEUTRAL.get(name):
            raise ParameterError(f"{name} is not supported by qsample{_ADVICE[name]}")
    return [{name: given[name] for name in names if name in given} for names in (ACCESS, _EXPORT, _ENGINE)]
