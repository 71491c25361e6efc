"""Compile a bundle's chat template, with all else that decides a conversation's ids."""

from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime

from qsample.bundle import CHAT_TEMPLATE
from qsample.exporter.text_tables import passages
from qsample.exporter.text_tables.learning import DATES, Learner
from qsample.exporter.text_tables.packing import Json, NotCovered
from qsample.exporter.text_tables.turns import ROLES, Conversation, Turns
from qsample.runtime.preparation import Preparation
from qsample.text import template
from qsample.text.chat import ChatOptions
from qsample.text.rendering import Renderer
from qsample.text.tokenizer import Tokenizer


def compile_chat(preparation: Preparation) -> Json:
    bundle, tokenizer, chat = preparation.bundle, preparation.needs_tokenizer(), preparation.chat
    source = bundle.file(CHAT_TEMPLATE).read_text("utf-8", "replace")
    renderer = Renderer(tokenizer, bundle.manifest.generation.special_tokens)

    def render(samples: Sequence[Conversation], now: datetime | None) -> list[template.Outcome]:
        return renderer.render_each(source, [each.messages() for each in samples], now)

    learner = Learner(render, template.constants(source))
    learner.learn()
    turns, contents = learner.turns, (" Be brief. ", "Caf\u00e9?\n", "\nYes \U0001f600", "12 more")
    samples = [Conversation(roles, contents[: len(roles)]) for roles in ("u", "uau", "su", "suau")]
    samples = list(filter(turns.takes, samples))
    for sample in samples:
        _check_whole(preparation, turns, sample)

    support = chat.system_support
    return {
        "rows": turns.rows,
        "refusals": learner.refusals,
        "refused_contents": {ROLES[role]: texts for role, texts in turns.refused.items()},
        "joins_later_systems": support.first and not support.later,
        "joins_leading_systems": support.first and not support.several,
        "takes_spelled_tokens": _keeps_spelled_tokens_apart(tokenizer),
        "reasoning": chat.reasoning and asdict(chat.reasoning),
        "probe_time": list(DATES[0].timetuple()[:7]),
        "probes": [
            {"messages": sample.messages(), "ids": tokenizer.encode_plain(outcome.text)}
            for sample, outcome in zip(samples, render(samples, DATES[0]), strict=True)
            if not any(name in text for name in tokenizer.special for text in sample.contents)
        ],
    }


def _check_whole(preparation: Preparation, turns: Turns, sample: Conversation) -> None:
    """Compare with a request's own path, which does more than render the template."""
    started = datetime.now()
    ids = list(preparation.chat.encode(sample.messages(), ChatOptions()))
    encode, bos = preparation.needs_tokenizer().encode_plain, preparation.manifest.generation.chat_bos
    expected = [encode(turns.render(sample, now)) for now in (started, datetime.now())]
    if not any(ids in (each, [bos, *each]) for each in expected):
        raise NotCovered(f"its table gives other ids for the roles {', '.join(ROLES[x] for x in sample.roles)}")


def _keeps_spelled_tokens_apart(tokenizer: Tokenizer) -> bool:
    """Whether a template's special tokens can be found by their positions alone, beside a message that spells one."""
    core = tokenizer.core
    special = [token for token in core.get_added_tokens_decoder().values() if token.special]
    if any(token.single_word or (token.normalized and core.normalizer) for token in special):
        return False
    names = [*sorted(tokenizer.special)[:8], *sorted(tokenizer.special)[-8:]]
    samples = [[passages.FIXED[3], name, " \n ", name, passages.FIXED[1]] for name in names]
    return all(tokenizer.literal.encode_between(each) == tokenizer.encode_plain("".join(each)) for each in samples)
