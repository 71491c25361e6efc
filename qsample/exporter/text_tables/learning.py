"""Find a chat template's table of turns by rendering samples, and keep only what further samples confirm."""

import itertools
import random
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime

from qsample.exporter.text_tables import passages
from qsample.exporter.text_tables.packing import NotCovered
from qsample.exporter.text_tables.turns import ROLES, STRIPPED, Conversation, Row, Turns, places, stripped
from qsample.text.template import DATE_MARK, Constants, Outcome

Render = Callable[[Sequence[Conversation], datetime | None], list[Outcome]]

# They differ in every field, and lie on either side of the ends of a month and a year.
DATES = (datetime(2031, 1, 1, 3, 4, 5), datetime(2028, 12, 31, 22, 58, 59))
# Orders of the roles after any leading system message, from all of them to the usual ones.
_ORDERS = tuple(map(re.compile, ("[sua]*", "[ua]*", "u[ua]*", "(ua)*ua?", "(ua)*u")))
_PADDING = "\x1f\u2003\n"  # after a content, and reversed before it. Each way to strip leaves a different part
_SLOT = re.compile(rf"Qz(\d+)zQ|{DATE_MARK}(.*?){DATE_MARK}", re.DOTALL)
_DATE_FIELD = re.compile("%([YymdbBaAHMS])")
_LONGEST_CONTENT, _MOST_MESSAGES, _MOST_CONSTANTS = 1 << 14, 100, 400


def marked(roles: str) -> Conversation:
    return Conversation(roles, tuple(f"Qz{at}zQ" for at in range(len(roles))))


class Learner:
    def __init__(self, render: Render, constants: Constants) -> None:
        self._render, self._constants, self._generator = render, constants, random.Random(0)
        self._outcomes: dict[tuple[Conversation, datetime | None], Outcome] = {}
        self.turns = Turns()
        self.refusals: dict[str, str] = {}  # by place, the template's words for a conversation that has it
        self.examples: list[str] = []  # orders of roles, which between them have every row

    def learn(self) -> None:
        if len(self._constants.tested) > _MOST_CONSTANTS:
            raise NotCovered(f"it tests for over {_MOST_CONSTANTS} strings")
        for system in ("", "s"):
            any(self._learn_rows(system, order) for order in _ORDERS)
        if not any("u" in roles for roles in self.examples):
            raise NotCovered(self._rendered([marked("u")], None)[0].error or "its turns follow no simple rule")
        for role in ROLES:
            self._learn_refused(role)
        if differing := self._differing(self._varied(), DATES[1]):
            raise NotCovered(f"its table gives another prompt for {differing[0].contents!a:.80}")

    def _learn_rows(self, system: str, order: re.Pattern[str]) -> bool:
        """Add the rows for some orders of roles, unless they would be wrong for any order that they then cover."""
        short = ["".join(each) for length in range(5) for each in itertools.product("uas", repeat=length)]
        short += ["uauau", "uauaua"]  # where roles must alternate, only these have a question between two others
        short = [system + each for each in short if system or each[:1] not in ("", "s")]
        chosen = [roles for roles in short if order.fullmatch(roles.removeprefix(system))]
        outcomes = dict(zip(chosen, self._rendered(map(marked, chosen), None), strict=True))
        examples, seen = [], set[str]()
        for roles in chosen:
            if not outcomes[roles].error and not seen.issuperset(places(roles)):
                examples.append(roles)
                seen.update(places(roles))

        earlier = self.turns.rows
        self.turns.rows = dict(earlier)
        for roles, padded in zip(examples, self._rendered(map(_padded, examples), None), strict=True):
            self.turns.rows = _rows(roles, outcomes[roles].text, padded.text) | self.turns.rows
        samples = [*map(marked, short), *map(marked, self._long_orders(system)), *map(_padded, examples)]
        if not seen <= self.turns.rows.keys() or self._differing(samples, DATES[0]):
            self.turns.rows = earlier
            return False
        self.examples += examples
        for roles, outcome in outcomes.items():
            unknown = [place for place in places(roles) if place not in self.turns.rows]
            if outcome.is_refusal and unknown:
                self.refusals.setdefault(unknown[0], outcome.error)
        return True

    def _long_orders(self, system: str) -> list[str]:
        """Orders that would show a template to count messages."""
        pairs = [2, 3, 4, 5, min(self._constants.largest_number, _MOST_MESSAGES) // 2 + 6]
        usual = ["ua" * count + last for count in pairs for last in ("", "u")]
        drawn = [self._generator.choices(roles, k=length) for roles in ("ua", "uas") for length in range(5, 13)]
        return [system + each for each in (*usual, *("u" + "".join(each) for each in drawn))]

    def _learn_refused(self, role: str) -> None:
        refused, constants = self.turns.refused[role], self._constants
        blanks = [
            marked(roles)._replace(contents=(*marked(roles).contents[:at], blank, *marked(roles).contents[at + 1 :]))
            for roles in self.examples
            for at, blank in itertools.product(range(len(roles)), ("", " \n"))
            if roles[at] == role
        ]
        refused += [""] if self._differing(blanks, DATES[0]) else []

        usual = [roles for roles in ("suaua", "suau", "uaua", "uau", "su", "u") if self.turns.covers(roles)]
        orders = [*usual[:1], *(roles for roles in usual if not roles.startswith("s") and roles.endswith("u"))][:2]

        def blame(texts: dict[str, list[str]]) -> None:
            """Refuse the constants that each text was made from, if the table is wrong for a content of that text."""
            samples = {_with_content(roles, role, text): text for text in texts for roles in orders if role in roles}
            for sample in self._differing(list(samples), DATES[0]):
                refused.extend(each for each in texts[samples[sample]] if self.turns.takes(sample))

        blame({form.format(each): [each] for each in constants.tested for form in ("{}", "Qz{}zQ")})
        # A template may look for several strings at once, as for one at each end.
        harmless = [each for each in constants.tested if self.turns.takes(_with_content(orders[0], role, each + "Q"))]
        middle = f"Qz{'Q'.join(harmless)}zQ"
        blame({middle: harmless})
        ends = itertools.product(("", *constants.at_ends), repeat=2)
        blame({a + text + b: [a or b] for a, b in ends if a or b for text in ("QzzQ", middle)})

    def _varied(self) -> list[Conversation]:
        long = "Q" * (min(self._constants.largest_number, _LONGEST_CONTENT) + 1000)
        samples = [_with_content(roles, role, long) for roles in ("uau", "suau") for role in ROLES]
        samples += [Conversation(roles, (text,) * len(roles)) for roles in ("uau", "suau") for text in passages.FIXED]
        for roles in self.examples:
            samples.append(Conversation(roles, tuple(passages.passage(self._generator) for _ in roles)))
        return samples

    def _differing(self, samples: list[Conversation], now: datetime) -> list[Conversation]:
        """The samples that the table takes, and for which it does not give the template's prompt."""
        taken = list(filter(self.turns.takes, samples))
        pairs = zip(taken, self._rendered(taken, now), strict=True)
        return [each for each, outcome in pairs if outcome.error or outcome.text != self.turns.render(each, now)]

    def _rendered(self, samples: Iterable[Conversation], now: datetime | None) -> list[Outcome]:
        samples = list(samples)
        if new := [each for each in dict.fromkeys(samples) if (each, now) not in self._outcomes]:
            self._outcomes |= zip(((each, now) for each in new), self._render(new, now), strict=True)
        return [self._outcomes[each, now] for each in samples]


def _with_content(roles: str, role: str, text: str) -> Conversation:
    return Conversation(roles, tuple(text if each == role else f"Qz{at}zQ" for at, each in enumerate(roles)))


def _padded(roles: str) -> Conversation:
    return Conversation(roles, tuple(_PADDING[::-1] + text + _PADDING for text in marked(roles).contents))


def _rows(roles: str, plain: str, padded: str) -> dict[str, Row]:
    """Cut a prompt into rows, given also the prompt for contents with padding. Returns none if it cannot be cut."""
    rows: list[Row] = [[]]
    done, has_system, contents = 0, roles.startswith("s"), _padded(roles).contents
    for found in _SLOT.finditer(plain):
        text = plain[done : found.start()]
        padded, done = padded[len(text) :], found.end()
        rows[-1] += [text] if text else []
        if found[1] is None:
            padded, pieces = padded[len(found[0]) :], _DATE_FIELD.split(found[2])
            rows[-1] += [{"date": piece} if at % 2 else piece for at, piece in enumerate(pieces) if piece]
            continue
        is_system = has_system and found[1] == "0"
        if not is_system and not int(found[1]) == len(rows) - 1 + has_system < len(roles):
            return {}
        content = contents[int(found[1])]
        # A newline of the template's own may follow, so the text up to the next content must fit too.
        following = _SLOT.split(plain[done:], maxsplit=1)[0]
        ways = itertools.product(STRIPPED, repeat=2)
        way = next((x for x in ways if padded.startswith(stripped(content, *x) + following)), None)
        if way is None:
            return {}
        padded = padded[len(stripped(content, *way)) :]
        rows[-1].append({"content": "system" if is_system else "own", "left": way[0], "right": way[1]})
        rows += [] if is_system else [[]]
    rows[-1] += [plain[done:]] if plain[done:] else []
    return dict(zip(places(roles), rows, strict=True)) if len(rows) + has_system == len(roles) + 1 else {}
