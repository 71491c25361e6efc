"""The parameter `grammar` matches the texts that its notation says, and a bad one harms no other request."""

import ast
import itertools
import json
import re

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from qsample import LLM, SamplingParams
from qsample.cli import main
from qsample.text.grammar_source import GrammarError
from qsample.text.parameter_grammar import tried
from tests.checkpoints import SPECIAL
from tests.runtime.test_speculation import drafting
from tests.triton.test_repository import asked

BYTES = LLTokenizer("byte")
SUMS_IN_GBNF = """\ufeff# start: a sum, such as (1+22)+3\r
root ::= root "+" one-term |  # left recursion\r
    one-term\r
one-term ::= (\r
    [1-9] [0-9]{0,2}\r
    | "(" root ")"\r
)\r
"""
SUMS_IN_LARK = """\ufeff// root ::= <a sum>\r
start: start "+" term\r
    # or only one\r
    \r
    | term\r
term: /[1-9][0-9]{0,2}/ | "(" start ")"\r
"""
RECURSION = '\nunused ::= "(" unused ")" | ""'  # any recursion changes how the whole grammar is translated


def matched(grammar, texts):
    start = LLMatcher(BYTES, tried("grammar", grammar)["source"], log_level=0)

    def fits(text):
        matcher = start.deep_copy()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    return [text for text in texts if fits(text)]


def assert_is_a_sum(text):
    kinds = {type(node) for node in ast.walk(ast.parse(text, mode="eval"))}
    assert kinds <= {ast.Expression, ast.BinOp, ast.Add, ast.Constant} and re.fullmatch(r"[0-9+()]+", text)


@pytest.mark.parametrize("recursion", ["", RECURSION], ids=["regular", "recursive"])
@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', ["cats", "ss"], ["s", "cat"]),
        ('root ::= "a" "b" "x" | "abc" "d"', ["abx", "abcd"], ["abd"]),
        (r'root ::= "\x41\u00e9\U0001F600\t\"\\\[\]" "東/#"', ['Aé😀\t"\\[]東/#'], ["A"]),
        (r"root ::= [\u0000-\u0009ぁ-ん\]\-]", ["\0", "の", "]", "-"], ["\n", "ア", "\\"]),
        ("root ::= [a&&b~~[:^/-]", [*"a&b~[:^/-"], ["c", "."]),
        ('root ::= [^a-c"] .', ["é\n", "\n東"], ["ad", '"d', "d"]),
        ('root ::= "ab"{2}? "c"{0} "d"{ 1, } "e"{1,2}', ["de", "ababddee"], ["abde", "cde", "deee"]),
        ('root ::= a-b a_b aB A start 1\na-b ::= "1"\na_b ::= "2"\naB ::= "3"\nA ::= "4"\nstart ::= "5"\n1 ::= "6"',
         ["123456"], ["5"]),
        ('root ::= | "a"\n  # more\n  | "b" ( | "c")', ["", "a", "b", "bc"], ["c"]),
        ('root ::= "old"\nroot ::=\n  "new" # no newline', ["new"], ["old"]),
        ('root ::= "\nstart: <s>"', ["\nstart: <s>"], [""]),
    ],
    ids=range(11),
)  # fmt: skip
def test_gbnf_means_what_it_does_in_llama_cpp(grammar, good, bad, recursion):
    assert matched(grammar + recursion, good + bad) == good


# Each is a pair of the same expression, in GBNF and for Python's `re`.
EXPRESSIONS = st.recursive(
    st.sampled_from([('"a"', "a"), ('"ab"', "ab"), ('""', ""), ("[ab]", "[ab]"), ("[^a]", "[^a]"), (".", ".")]),
    lambda inner: st.one_of(
        st.tuples(inner, inner).map(lambda two: (f"{two[0][0]} {two[1][0]}", two[0][1] + two[1][1])),
        st.tuples(inner, inner).map(lambda two: (f"({two[0][0]} | {two[1][0]})", f"({two[0][1]}|{two[1][1]})")),
        st.tuples(inner, st.sampled_from([*"*+?", "{2}", "{0,2}", "{2,}"])).map(
            lambda two: tuple(f"({each}){two[1]}" for each in two[0])
        ),
    ),
    max_leaves=5,
)
SHORT_TEXTS = ["".join(each) for length in range(4) for each in itertools.product("abé", repeat=length)]


@settings(max_examples=30)
@given(EXPRESSIONS, st.sampled_from(["", RECURSION]))
def test_gbnf_matches_the_same_texts_as_a_pattern(expression, recursion):
    gbnf, pattern = expression
    assert matched(f"root ::= {gbnf}{recursion}", SHORT_TEXTS) == list(
        filter(re.compile(pattern).fullmatch, SHORT_TEXTS)
    )


def test_what_is_quoted_in_lark_is_only_text():
    grammar = 'start: "a ::= <s> # stop=" /<b>\\/\\/#/ %json {"const": "<c> //"}'
    assert matched(grammar, [text := 'a ::= <s> # stop=<b>//#"<c> //"', "a"]) == [text]


@pytest.mark.parametrize("grammar", [SUMS_IN_GBNF, SUMS_IN_LARK], ids=["gbnf", "lark"])
def test_an_output_that_stops_fits_its_grammar(llm, grammar):
    params = SamplingParams(grammar=grammar, seed=0, n=8, max_tokens=60, logit_bias={1: 3})
    outputs = [*llm.generate("a", params), *llm.chat([{"role": "user", "content": "a"}], params)]
    texts = [done.text for done in outputs if done.finish_reason == "stop"]
    assert len(texts) > 8 and not any(done.error for done in outputs)
    for text in texts:
        assert_is_a_sum(text)


def test_speculation_changes_no_output(bundle):
    folder = bundle("llama", speculative_tokens=4)
    params = SamplingParams(grammar='root ::= "abc" root "x" | "abcabcabc"', seed=0, n=4, max_tokens=40)
    found = drafting(LLM(folder, slots=4, speculate="lookup")).generate("abcabc", params)
    assert [done.text for done in found] == [done.text for done in LLM(folder, slots=4).generate("abcabc", params)]
    assert sum(done.accepted for done in found) > 0


def test_a_special_token_is_never_part_of_the_text(llm):
    eager = dict.fromkeys(range(len(SPECIAL)), 100)
    grammars = [f'root ::= "{SPECIAL[2]}"', 'start: TEXT\nTEXT: ~""']
    spelled, free = llm.generate(
        ["a"] * 2, [SamplingParams(grammar=each, logit_bias=eager, seed=0) for each in grammars]
    )
    assert (spelled.text, spelled.finish_reason) == (SPECIAL[2], "stop")
    assert free.text and free.finish_reason == "stop"


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        ("", "no start rule"),
        ('main ::= "a"', "no rule named root"),
        ('main: "a"', "no start rule"),
        ("root ::= a\r\n\r\na ::= b", "line 3: the rule b is not defined"),
        ("start: a\r\n\r\na: b", 'line 3: unknown name: "b"'),
        ('root ::= a\na ::= "b\n', 'line 2: a closing " is missing'),
        ('root ::= a\na ::= "b" ;\n', "line 2: unexpected ';'"),
        ("root ::= a\na ::= [\\d]", r"line 2: \d does not start a valid escape"),
        ("root ::= (\n a\n)\na ::= [z-a]", "line 4: invalid regex"),
        ('root ::= "a"\n  | !<think>', "line 2: a grammar describes text"),
        ('start: "a"\n  | <[1]>', "line 2: a grammar describes text"),
        ("start: a\na[max_tokens=2]: /a{5}/", "line 2: a rule cannot have the option max_tokens"),
        ('{"grammars": [{"lark_grammar": "start: <[1]>"}]}', "line 1"),
        ("root ::= " + "(" * 5000 + ")" * 5000, "nested too deeply"),
        ('root ::= "a"' + " " * 70_000, "the limit is 65536"),
        ("start: /" + "a?" * 30000 + "/", "too complex"),
        ('root ::= "a"{99999999999}', "line 1"),
    ],
    ids=range(17),
)
def test_a_bad_grammar_is_refused_alone(llm, grammar, reason):
    refused, beside = llm.generate(["a"] * 2, [SamplingParams(grammar=each) for each in (grammar, 'root ::= "ok"')])
    assert (refused.finish_reason, beside.text) == ("error", "ok")
    assert refused.error.startswith("grammar ") and reason in refused.error


def test_a_grammar_whose_mask_is_slow_fails_alone(llm, monkeypatch):
    monkeypatch.setattr("qsample.text.grammar.MASK_SECONDS", -1)
    slow, beside = llm.generate(["a"] * 2, [SamplingParams(grammar='root ::= "a"'), SamplingParams(regex="ok")])
    assert "seconds for one token" in slow.error and beside.text == "ok"


def test_a_grammar_reads_no_file(tmp_path, monkeypatch):
    (tmp_path / "words.lark").write_text('WORD: "a"')
    (schema := tmp_path / "schema.json").write_text('{"const": 1}')
    monkeypatch.chdir(tmp_path)
    for grammar in ("%import .words.WORD\nstart: WORD", f'start: %json {{"$ref": "{schema.as_uri()}"}}'):
        with pytest.raises(GrammarError, match="grammar is not valid: line 1"):
            tried("grammar", grammar)


def test_the_command_takes_text_or_a_file(bundle, tmp_path):
    (saved := tmp_path / "word.gbnf").write_bytes('\ufeff# a word\r\nroot ::= "é"{3}\r\n'.encode())
    (prompts := tmp_path / "prompts.csv").write_text('prompt,grammar\na,"root ::= x x x\nx ::= ""é"""\n', "utf-8")
    for flags in (["--grammar", saved], ["--grammar", 'start:"ééé"'], ["--grammar", "root::=[é]{3}"], []):
        source = ["--prompt", "a"] if flags else ["--input", prompts]
        result = CliRunner().invoke(
            main, list(map(str, ["generate", "--model", bundle("llama"), "--json", *source, *flags]))
        )
        assert result.exit_code == 0, result.stderr
        assert json.loads(result.stdout)["text"] == "ééé"


def test_triton_takes_a_grammar_in_either_input():
    guide = {"guided_decoding_guide_type": "ebnf_grammar", "guided_decoding_guide": SUMS_IN_GBNF}
    for inputs in (guide, {"grammar": SUMS_IN_GBNF}):
        assert asked(text_input="a", **inputs).params == SamplingParams(grammar=SUMS_IN_GBNF)
