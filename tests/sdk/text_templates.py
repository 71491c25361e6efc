"""A chat template with each habit that the families' own have."""

from tests.checkpoints import TEMPLATE
from tests.text.templates import FORMATS

_ALTERNATE = (
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('roles must alternate') }}{% endif %}"
)
_APART = (
    "{% set has_system = messages[0].role == 'system' %}{% set system = messages[0].content if has_system else '' %}"
    "{% set turns = messages[1:] if has_system else messages %}"
)


def plain(content="m.content", start="", turns="messages", end="<turn>assistant\n"):
    return f"{start}{{% for m in {turns} %}}<turn>{{{{ m.role }}}}\n{{{{ {content} }}}}<eos>{{% endfor %}}{end}"


TEMPLATES = {
    "tiny": TEMPLATE,
    "default-system": plain(start="{% if messages[0].role != 'system' %}<turn>system\nBe kind.<eos>{% endif %}"),
    "dated": plain(
        "m.content | trim", _APART + "{{ strftime_now('%a %d %b %Y, %B %m/%y') }}{{ system | trim }}", "turns"
    ),
    "folds-into-first": _APART + "{% for m in turns %}" + _ALTERNATE + "<turn>{{ m.role }}\n"
    "{{ system + '\n\n' if has_system and loop.first }}{{ m.content | trim }}<eos>\n{% endfor %}<turn>model\n",
    "folds-into-last": _APART + "<bos>{% for m in turns %}" + _ALTERNATE + "{% if m.role == 'user' %}[INST] "
    "{{ system + '\n\n' if has_system and loop.last }}{{ m.content }}[/INST]{% else %} {{ m.content | trim }}<eos>"
    "{% endif %}{% endfor %}",
    "trims-both-together": _APART + "{% for m in turns %}" + _ALTERNATE + "[{{ (('<<' + system + '>>\n' "
    "if has_system and loop.first else '') + m.content).strip() }}]{% endfor %}",
    "drops-reasoning": "{% set ns = namespace(query=-1) %}{% for m in messages if m.role %}{% if m.role == 'user' and "
    "not (m.content.startswith('<result>') and m.content.endswith('</result>')) %}{% set ns.query = loop.index0 %}"
    "{% endif %}{% endfor %}{% for m in messages %}<turn>{{ m.role }}\n{% if m.role != 'assistant' %}{{ m.content }}"
    "{% else %}{% set text = m.content.split('</think>')[-1] %}"
    "{{ '<think></think>' + text.lstrip('\n') if loop.index0 > ns.query else text }}{% endif %}<eos>{% endfor %}"
    "<turn>assistant\n<think>\n",
    "skips-empty-system": plain(start=_APART + "{% if system %}Rules: {{ system }}{% endif %}", turns="turns"),
    "drops-system": plain(turns="messages if m.role != 'system'"),
    "side-by-side": "{% for m in messages %}{{ m.content | trim }}{% endfor %}> ",
    "only-parts": plain("m.content[0].text if m.content[0].type != 'image'"),
    **{name: FORMATS[name][0] for name in ("qwen3.5", "harmony")},
}
