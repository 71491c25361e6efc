"""`pipeline("text-generation")`. All the prompts of a call share the engine's batch."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from qsample.compat.loading import ACCESS
from qsample.compat.model import AutoModelForCausalLM, Requests
from qsample.compat.settings import FIELDS, Settings, resolve, stated
from qsample.compat.tokenizer import AutoTokenizer, bundle_tokenizer
from qsample.errors import ParameterError, first_line
from qsample.text.messages import has_parts, read_messages, text_of

TASK = "text-generation"
_DEFAULTS = {"do_sample": True, "temperature": 0.7, "max_new_tokens": 256}  # as transformers has them
_OPTIONS = (
    *("return_full_text", "return_text", "return_tensors", "skip_special_tokens", "clean_up_tokenization_spaces"),
    *("prefix", "add_special_tokens", "truncation", "continue_final_message", "tools", "documents"),
    *("tokenizer_encode_kwargs", "stop_sequence", "generation_config"),
    *("batch_size", "num_workers", "padding"),  # these have no effect, as the engine does the batching
)


def pipeline(
    task: str = TASK,
    model: str | os.PathLike[str] | AutoModelForCausalLM | None = None,
    *,
    tokenizer: Any = None,
    device: Any = None,
    model_kwargs: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> "TextGenerationPipeline":
    """Make a text-generation pipeline. Keywords that a call takes become its defaults; the rest load the model."""
    if task != TASK:
        raise ParameterError(f"task must be {TASK!r}, got {task!r:.60}")
    defaults = {name: keywords.pop(name) for name in (*FIELDS, *_OPTIONS) if name in keywords}
    keywords |= model_kwargs or {}
    if not isinstance(model, AutoModelForCausalLM):
        if not isinstance(model, str | os.PathLike):
            raise ParameterError(f"model must be a name, a path or qsample's AutoModelForCausalLM, got {model!r:.60}")
        model = AutoModelForCausalLM.from_pretrained(model, **keywords)
    elif unused := keywords.keys() - {"device_map", "trust_remote_code"}:
        raise ParameterError(f"{min(unused)} cannot apply to a model that is already loaded")
    if tokenizer is None and (model._checkpoint is None or model._checkpoint.gguf):
        tokenizer = bundle_tokenizer(model._bundle)
    elif tokenizer is None and model._checkpoint:
        tokenizer = AutoTokenizer.from_pretrained(model._checkpoint.tokenizer_folder or model._checkpoint.folder)
    elif isinstance(tokenizer, str | os.PathLike):
        tokenizer = AutoTokenizer.from_pretrained(
            tokenizer, **{key: keywords[key] for key in ACCESS if key in keywords}
        )
    return TextGenerationPipeline(model.to(device), tokenizer, defaults)


class TextGenerationPipeline:
    def __init__(self, model: AutoModelForCausalLM, tokenizer: Any, defaults: Mapping[str, Any]) -> None:
        self.model, self.tokenizer, self._defaults = model, tokenizer, dict(defaults)

    def __call__(self, text_inputs: Any, **keywords: Any) -> list[Any]:
        """Generate a list of records for a string or a chat, or a list of such lists for several."""
        if isinstance(text_inputs, Mapping) or not isinstance(text_inputs, Iterable):
            raise ParameterError(f"text_inputs must be a string, a chat or a list of them, got {text_inputs!r:.60}")
        items = text_inputs if isinstance(text_inputs, str) else list(text_inputs)
        if not (single := isinstance(items, str) or (items and isinstance(items[0], Mapping))) and not items:
            return []
        prompts = [items] if single else list(items)
        replaced = FIELDS if keywords.get("generation_config") else ()  # a call's config stands in for the defaults
        keywords = {name: value for name, value in self._defaults.items() if name not in replaced} | keywords
        options = {name: value for name in _OPTIONS if (value := keywords.pop(name, None)) is not None}
        if options.get("return_tensors") and options.keys() & {"return_text", "return_full_text"}:
            raise ParameterError("return_tensors cannot be combined with return_text or return_full_text")
        settings = self._settings(options, keywords)
        encoded = [self._encode(prompt, options, keywords.get("max_length")) for prompt in prompts]
        requests = Requests.of(encoded, list(map(len, encoded)), settings)
        outputs = requests.outputs(self.model.llm.generate(requests.prompts, requests.params))
        records = [
            [self._record(prompt, ids, output, options) for output in own]
            for prompt, ids, own in zip(prompts, encoded, outputs, strict=True)
        ]
        return records[0] if single else records

    def _settings(self, options: Settings, keywords: Settings) -> Settings:
        config = options.get("generation_config")
        given = stated(self.model.generation_config) | stated(config) | keywords
        defaults = {name: value for name, value in _DEFAULTS.items() if name not in given}
        if "max_length" in given:
            defaults.pop("max_new_tokens", None)
        stops = {"stop_strings": options["stop_sequence"]} if "stop_sequence" in options else {}
        return resolve(self.model.generation_config, config, defaults | keywords | stops)

    def _encode(self, prompt: Any, options: Settings, max_length: int | None) -> list[int]:
        if isinstance(prompt, str):
            return self._tokenize(prompt, options, max_length)
        messages = read_messages(prompt)
        try:
            return self._tokenize(messages, options, max_length)
        except ParameterError:
            if not has_parts(messages):
                raise
        return self._tokenize([each | {"content": text_of(each)} for each in messages], options, max_length)

    def _tokenize(self, prompt: Any, options: Settings, max_length: int | None) -> list[int]:
        arguments = {"truncation": options["truncation"], "max_length": max_length} if "truncation" in options else {}
        arguments |= options.get("tokenizer_encode_kwargs", {})
        if isinstance(prompt, str):
            arguments.setdefault("add_special_tokens", options.get("add_special_tokens", True))
            return self.tokenizer(options.get("prefix", "") + prompt, **arguments)["input_ids"]
        continues = _continues(prompt, options)
        arguments |= {name: options.get(name) for name in ("tools", "documents")}
        try:
            return self.tokenizer.apply_chat_template(
                prompt, add_generation_prompt=not continues, continue_final_message=continues, **arguments
            )["input_ids"]
        except Exception as error:  # a template can raise anything
            raise ParameterError(f"the chat template cannot take text_inputs: {first_line(error)}") from error

    def _record(self, prompt: Any, ids: list[int], output: list[int], options: Settings) -> dict[str, Any]:
        if options.get("return_tensors"):
            return {"generated_token_ids": ids + output}
        parses = getattr(self.tokenizer, "response_template", None) is not None
        text = self.tokenizer.decode(
            output,
            skip_special_tokens=options.get("skip_special_tokens", True) and not parses,
            clean_up_tokenization_spaces=options.get("clean_up_tokenization_spaces"),
        )
        if not options.get("return_full_text", True):
            return {"generated_text": text}
        if isinstance(prompt, str):
            return {"generated_text": prompt + text}
        if _continues(prompt, options):
            last = {"role": prompt[-1]["role"], "content": text_of(prompt[-1]) + text}
            return {"generated_text": [*prompt[:-1], last]}
        reply = {"role": "assistant", "content": text}
        if parses:
            reply = self.tokenizer.parse_response(output, prefix=ids, tools=options.get("tools"))
        return {"generated_text": [*prompt, reply]}


def _continues(messages: Any, options: Settings) -> bool:
    return options.get("continue_final_message", messages[-1]["role"] == "assistant")
