"""`AutoModelForCausalLM`: transformers' `generate` over `LLM`."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from transformers.generation import GenerateDecoderOnlyOutput

from qsample import backends
from qsample.compat import padding
from qsample.compat.configs import GENERATION_CONFIG, generation_config
from qsample.compat.loading import dtype_name, sort_keywords
from qsample.compat.settings import Settings, resolve, sampling_params
from qsample.errors import ParameterError, QsampleError
from qsample.exporter.destination import new_bundle
from qsample.params import SamplingParams
from qsample.runtime.llm import LLM
from qsample.runtime.request import Completion
from qsample.runtime.runner import located_for
from qsample.store.hub.contents import contents, write_contents
from qsample.store.hub.download import hub_access
from qsample.store.hub.upload import Repo
from qsample.store.locate import Located


class Requests(NamedTuple):
    """The prompts and parameters to give `LLM` for the rows of one call to `generate`."""

    prompts: list[list[int]]
    params: list[SamplingParams]
    rows: list[int]  # for each row, the prompt that answers it

    @classmethod
    def of(cls, prompts: Sequence[list[int]], widths: Sequence[int], settings: Settings) -> "Requests":
        params = [sampling_params(settings, width) for width in widths]
        if settings["do_sample"]:
            seeds = torch.randint(2**52, (len(prompts),)).tolist()  # so that torch.manual_seed decides them
            seeded = [replace(own, seed=seed) for own, seed in zip(params, seeds, strict=True)]
            return cls(list(prompts), seeded, list(range(len(prompts))))
        # Kernels round differently by batch size, so equal prompts are sure of equal rows only if they run once.
        index: dict[tuple[int, ...], int] = {}
        rows = [index.setdefault(tuple(prompt), len(index)) for prompt in prompts]
        return cls(list(map(list, index)), list(dict(zip(rows, params, strict=True)).values()), rows)

    def outputs(self, completions: list[Completion]) -> list[list[list[int]]]:
        """For each row, the new ids of each of its sequences."""
        n = self.params[0].n
        for at, done in enumerate(completions):
            if done.error:
                raise QsampleError(f"row {self.rows.index(at // n)} failed: {done.error}")
            if done.finish_reason == "length" and len(done.token_ids) < (self.params[at // n].max_tokens or 0):
                raise ParameterError(
                    f"row {self.rows.index(at // n)} filled the context after {len(done.token_ids)} new tokens, "
                    "and had not ended. Give from_pretrained a larger max_context, or lower max_new_tokens.",
                    field="max_new_tokens",
                    code="context_length_exceeded",
                )
        return [[done.token_ids for done in completions[row * n : (row + 1) * n]] for row in self.rows]


class AutoModelForCausalLM:
    """A model with transformers' `generate`. Make one with `from_pretrained`; `llm` is the `LLM` that runs it."""

    device = torch.device("cpu")  # where ids are best kept; the back end decides where the graph runs

    def __init__(self, located: Located, **engine: Any) -> None:
        self._bundle = located.bundle
        self._checkpoint = located.checkpoint
        self._backend = engine.get("backend", "auto")
        self.llm = LLM(self._bundle.path, **engine)
        self.generation_config = generation_config(*located)

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str], *, device_map: Any = None, **keywords: Any
    ) -> Self:
        """Load a model, exporting a checkpoint once into the cache. Also takes the keywords of `export` and `LLM`."""
        access, options, engine = sort_keywords(keywords)
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else {device_map}
        if len(places) != 1:
            raise ParameterError(f"device_map must name one device, got {device_map!r:.60}")
        device = None if (place := places.pop()) in (None, "auto") else _device("device_map", place)
        backends.check_settings(engine.get("backend", "auto"), 1, None, engine.get("device"))  # before a long export
        with hub_access(access):
            located = located_for(
                pretrained_model_name_or_path, engine.get("backend", "auto"), options, "speculate" in engine
            )
            return cls(located, **engine).to(device)

    def generate(self, inputs: Any = None, generation_config: Any = None, **keywords: Any) -> Any:
        """Return each padded prompt followed by its output, [rows, length], in the prompts' own type of array."""
        requests, finish = self._prepare(inputs, generation_config, keywords)
        return finish(self.llm.generate(requests.prompts, requests.params))

    async def agenerate(self, inputs: Any = None, generation_config: Any = None, **keywords: Any) -> Any:
        """`generate` for asyncio. Calls share one batch, and cancelling one frees its slots."""
        requests, finish = self._prepare(inputs, generation_config, keywords)
        return finish(await self.llm.agenerate(requests.prompts, requests.params))

    def save_pretrained(self, save_directory: str | os.PathLike[str], **keywords: Any) -> None:
        """Write the bundle, with `generation_config`."""
        _refuse("save_pretrained", keywords)
        with new_bundle(Path(save_directory).expanduser()) as folder:
            write_contents(contents(self._bundle, self._config_file()), folder)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool | None = None,
        token: str | bool | None = None,
        commit_message: str | None = None,
        **keywords: Any,
    ) -> str:
        """Publish the bundle, with `generation_config`. It is private unless `private=False`. Returns its address."""
        _refuse("push_to_hub", keywords)
        repo = Repo(repo_id, public=private is False, token=token if isinstance(token, str) else None)
        return repo.push(self._bundle, self._config_file(), commit_message)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, str(self._bundle.manifest.options.dtype))

    def to(self, device: Any = None, dtype: Any = None) -> Self:
        """Check a device or a dtype, and move nothing: the export fixed the type, and the back end the device."""
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        if dtype not in (None, self.dtype):
            raise ParameterError(f"dtype is fixed at {dtype_name(self.dtype)}: give another to from_pretrained")
        if device is not None and _device("device", device).type != "cpu":
            backend = backends.resolve(self._backend, self._bundle)
            if "cuda" not in backend and "tensorrt" not in backend:
                warnings.warn(
                    f"the model stays on the CPU, not {device}: choose a GPU with from_pretrained(backend=...)",
                    stacklevel=2,
                )
        return self

    def cuda(self) -> Self:
        return self.to("cuda")

    def eval(self) -> Self:
        return self

    def _config_file(self) -> dict[str, bytes]:
        return {GENERATION_CONFIG: self.generation_config.to_json_string().encode()}

    def _prepare(
        self, inputs: Any, config: Any, keywords: dict[str, Any]
    ) -> tuple[Requests, Callable[[list[Completion]], Any]]:
        if inputs is not None and "input_ids" in keywords:
            raise ParameterError("inputs and input_ids are the same thing: give one")
        given, mask = keywords.pop("input_ids", inputs), keywords.pop("attention_mask", None)
        keywords.pop("tokenizer", None)  # transformers needs it for stop_strings, and a bundle has its own
        types = keywords.pop("token_type_ids", None)
        if types is not None and padding.as_matrix("token_type_ids", types).any():
            raise ParameterError("token_type_ids other than 0 are not supported by qsample")
        settings = resolve(self.generation_config, config, keywords)
        if given is None and settings["bos_token_id"] is None:
            raise ParameterError("input_ids is needed, as there is no bos_token_id to start from")
        ids = padding.as_matrix("input_ids", [[settings["bos_token_id"]]] if given is None else given)
        requests = Requests.of(padding.unpad(ids, mask, settings), [ids.shape[1]] * len(ids), settings)

        def finish(completions: list[Completion]) -> Any:
            outputs = [output for row in requests.outputs(completions) for output in row]
            sequences = padding.like(given, padding.extend(ids, outputs, settings))
            return GenerateDecoderOnlyOutput(sequences=sequences) if settings["return_dict_in_generate"] else sequences

        return requests, finish


def _device(name: str, value: Any) -> torch.device:
    try:
        return torch.device("cpu" if value == -1 else f"cuda:{value}" if str(value).isdecimal() else value)
    except (RuntimeError, TypeError):
        raise ParameterError(f"{name} must name a device, got {value!r:.60}") from None


def _refuse(method: str, keywords: dict[str, Any]) -> None:
    for name, value in keywords.items():
        if value and name not in ("safe_serialization", "max_shard_size"):  # a bundle has one layout, with no pickle
            raise ParameterError(f"{name} is not supported by qsample's {method}")
