"""A small chat template for each way of writing tool calls, and the tiny Llama's bundle with it."""

import functools
import json
from dataclasses import replace

from qsample.bundle import Bundle, write_manifest
from tests.checkpoints import TEMPLATE, byte_tokenizer
from tests.text.tokenizers_of_each_kind import with_tokenizer

_VALUE = """{% macro value(x) %}{% if x is string %}Q{{ x }}Q{% elif x is mapping %}{{ '{' }}
{%- for key, item in x | dictsort %}{{ key }}:{{ value(item) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}
{%- elif x is sequence %}[{% for item in x %}{{ value(item) }}{{ ',' if not loop.last }}{% endfor %}]
{%- else %}{{ x | tojson }}{% endif %}{% endmacro %}"""
_OBJECT = '{"name": "{{ f.name }}", "KEY": {{ f.arguments | tojson }}}'
_JSON = _OBJECT.replace("KEY", "arguments")
_NINE = "{{ raise_exception('an id has 9 characters') if c.id | length != 9 }}"


def _template(call, before="", between="", after="", start="", prompt=""):
    calls = f"{before}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}"
    calls += f"{{{{ {json.dumps(between)} if not loop.last }}}}{{% endfor %}}{after}"
    return (
        start + "{{ bos_token }}{% for t in tools or [] %}{{ t.function.description }}{% endfor %}"
        "{% for m in messages %}<turn>{{ m.role }}{{ m.name }}\n{{ m.content }}"
        f"{{% if m.tool_calls %}}{calls}{{% endif %}}{{{{ eos_token }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<turn>assistant\n{prompt}{{% endif %}}"
    )


_HERMES = {"call": f"<tool_call>\n{_JSON}\n</tool_call>", "between": "\n"}
_NO_THINKING = "{{ '<think></think>' if enable_thinking is false }}"
_GEMMA = "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>"
_FUNCTION_GEMMA = "<start_function_call>call:{{ f.name }}{{ value(f.arguments) }}<end_function_call>"
_XML = "<tool_call>\n<function={{ f.name }}>\n{% for key, x in f.arguments | items %}<parameter={{ key }}>\n"
_XML += (
    "{{ x | tojson if x is iterable and x is not string else x }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
_PYTHON = "{{ f.name }}({% for key, x in f.arguments | items %}{{ key }}={{ x | pprint }}"
_PYTHON += "{{ ', ' if not loop.last }}{% endfor %})"
_ONE_SYSTEM = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('one system message') }}{% endfor %}"
_LISTS_TOOLS = "{% for t in tools or [] %}{{ t.function.description }}{% endfor %}"
_TEXT_ONLY = "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}<turn>assistant\n\n"
_HARMONY = (
    _LISTS_TOOLS
    + "{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "{{ raise_exception('not both') if m.content and m.thinking }}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}{{ eos_token }}"
    "{% else %}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
_LFM2 = ["<|tool_call_start|>", "<|tool_call_end|>"]
# By name: the template, and its special tokens.
FORMATS = {
    "hermes": (_template(**_HERMES), []),
    "qwen3": (_template(**_HERMES, prompt=_NO_THINKING), []),
    "opens-thinking": (_template(**_HERMES, prompt="<think>\n"), []),
    "llama": (_template(_OBJECT.replace("KEY", "parameters")), ["<|python_tag|>"]),
    "mistral-7b": (_template(_JSON + _NINE, "[TOOL_CALLS] [", ", ", "]"), ["[TOOL_CALLS]"]),
    "mistral-nemo": (
        _template(_JSON[:-1] + ', "id": "{{ c.id }}"}' + _NINE, "[TOOL_CALLS][", ", ", "]"),
        ["[TOOL_CALLS]"],
    ),
    "mistral-small": (
        _template("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}" + _NINE),
        ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
    ),
    "ministral": (
        _template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", start="{# [THINK] #}"),
        ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"],
    ),
    "gemma4": (
        _template(_GEMMA, start=_VALUE.replace("Q", '<|"|>') + "{# <channel|> #}"),
        ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
    ),
    "function-gemma": (_template(_FUNCTION_GEMMA, start=_VALUE.replace("Q", "<escape>")), []),
    "qwen3.5": (_template(_XML, between="\n", start=_ONE_SYSTEM, prompt=_NO_THINKING), []),
    "lfm2.5": (_template(_PYTHON, f"{_LFM2[0]}[", ", ", f"]{_LFM2[1]}"), _LFM2),
    "harmony": (_HARMONY, ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"]),
    # These four write no calls. The first two show tools.
    "lfm2": (_LISTS_TOOLS + _TEXT_ONLY, _LFM2),
    "smollm3": (_LISTS_TOOLS + "{{ '<tool_call>\n{\"name\": ...' if tools }}" + _TEXT_ONLY, []),
    "smollm2": ("{# named SmolLM, trained by Hugging Face #}" + _TEXT_ONLY, []),
    "generic": (TEMPLATE, []),
}
# For a format whose own template writes no calls: one that writes them as its model does.
WRITERS = {
    "lfm2": FORMATS["lfm2.5"][0],
    "smollm3": FORMATS["hermes"][0],
    "smollm2": _template(_JSON, "<tool_call>[", ", ", "]</tool_call>"),
    "generic": FORMATS["hermes"][0],
}


@functools.cache
def tokenizer_of(name):
    """Its special tokens take the ids of bytes that UTF-8 never has, since the model has no others to spare."""
    content = json.loads(byte_tokenizer().backend_tokenizer.to_str())
    vocabulary = content["model"]["vocab"]
    for special, byte in zip(FORMATS[name][1], range(0xFF, 0xF4, -1), strict=False):
        vocabulary[special] = vocabulary.pop(chr(byte))
        content["added_tokens"].append(content["added_tokens"][0] | {"id": vocabulary[special], "content": special})
    return json.dumps(content)


def with_format(source, folder, name):
    with_tokenizer(source, folder, template=FORMATS[name][0])
    (folder / "tokenizer.json").write_text(tokenizer_of(name))
    write_manifest(folder, replace(Bundle(folder).manifest, files={}))
    return folder
