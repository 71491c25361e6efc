"""A prompt file's columns as sampling parameters."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from qsample import QsampleError, SamplingParams
from qsample.cli import main
from qsample.cli.prompt_file import read_records
from qsample.params import updated

CLEAN = SamplingParams(temperature=0.5, max_tokens=1024, ignore_eos=True)
FILES = {
    "clean.csv": "prompt,temperature,max_tokens,ignore_eos\nHi,0.5,1024,true",
    "headers.csv": "Prompt,TEMPERATURE,Max Tokens,ignore-EOS\nHi,0.5,1024,TRUE",
    "semicolons.csv": "prompt;temperature;maxTokens;ignore_eos\nHi;0,5;1.024;True",
    "quoted.csv": 'prompt,temperature,max_tokens,ignore_eos\nHi,"0,50","1,024",1',
    "spaces.tsv": "prompt\ttemperature\tmax_tokens\tignore_eos\tseed\nHi\t .5 \t1024.0\tyes\t ",
    "strings.jsonl": '{"prompt": "Hi", "Temperature": "0.5", "max_tokens": "1024", "ignore_eos": "true", "seed": ""}',
}


def params_of(path, content, chosen=None):
    path.write_text(content)
    return [updated(SamplingParams(), record.parameters) for record in read_records(str(path), None, chosen)]


@pytest.mark.parametrize("name", FILES)
def test_every_spelling_gives_what_the_clean_file_does(tmp_path, name):
    assert params_of(tmp_path / name, FILES[name]) == [CLEAN]


@pytest.mark.parametrize(
    "content",
    ['prompt,max_tokens,top_p\na,"2,000",0.5', "prompt;max_tokens\na;2.000\nb;16\nc;NA"],
    ids=["mark", "column"],
)
def test_the_rest_of_a_file_tells_thousands_from_decimals(tmp_path, content):
    assert params_of(tmp_path / "a.csv", content)[0].max_tokens == 2000


def test_parquet_columns_are_found_by_the_same_names(tmp_path):
    table = {"prompt": ["Hi"], "TEMPERATURE": ["0.5"], "Max Tokens": [1024], "ignore_eos": [True]}
    pq.write_table(pa.table(table), tmp_path / "a.parquet")
    (record,) = read_records(str(tmp_path / "a.parquet"), None, None)
    assert updated(SamplingParams(), record.parameters) == CLEAN


@pytest.mark.parametrize("column", ['"extra": {"source": "wiki"}', '"grammar": "present tense"'])
def test_a_column_that_only_has_a_parameters_name_can_be_ignored(tmp_path, column):
    content = f'{{"prompt": "Hi", "seed": 1, "typical": 5, {column}}}'
    with pytest.raises(QsampleError, match=r"line 1: the column .* add --parameters seed\."):
        params_of(tmp_path / "old.jsonl", content)
    assert params_of(tmp_path / "old.jsonl", content, ["seed"]) == [SamplingParams(seed=1)]


def test_settings_come_from_a_cell_of_json(tmp_path):
    assert params_of(tmp_path / "a.csv", 'prompt,extra\nHi,"{""bias"": 2}"\nYou,') == [
        SamplingParams(extra={"bias": 2}),
        SamplingParams(),
    ]


def test_text_stays_text_and_a_long_seed_keeps_every_digit(tmp_path):
    table = f'prompt,stop,regex,seed\na,5,[1],{2**64 - 1}\nb,"\n",true,\nc,"[""\\n""]",,'
    assert params_of(tmp_path / "a.csv", table) == [
        SamplingParams(stop="5", regex="[1]", seed=2**64 - 1),
        SamplingParams(stop="\n", regex="true"),
        SamplingParams(stop="\n"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("n,prompt\n1,a\n2,b\n3,c", "n could number the rows.*--parameters none.*--parameters n\\."),
        ("N,prompt,top_p\n0,a,1\n1,b,1", "n could number the rows.*--parameters top_p.*--parameters n,top_p"),
        ("n,prompt\n7,a\n2,b\n4,c", "n could number the rows"),
        ("prompt;max_tokens\na;1.000", "line 2: max_tokens 1.000 could be 1 or 1000"),
        ("prompt,max_tokens,top_p\na,2.000,0.500", "could be 2 or 2000"),
        ("prompt,seed,seed\na,1,2", "line 1: two columns are named 'seed'"),
        ("prompt,top_p,Top P\na,1,1", "line 2: two columns give top_p"),
        pytest.param("prompt,seed\na," + "9" * 5000, "seed must be an integer, got '9{59}$", id="a long number"),
        ("prompt,Temprature\na,1", "line 2: .*did you mean 'temperature'"),
    ],
)
def test_what_is_unclear_or_no_value_is_refused(tmp_path, content, message):
    with pytest.raises(QsampleError, match=message):
        params_of(tmp_path / "a.csv", content)


@pytest.mark.parametrize(("flags", "outputs", "said"), [("none", 3, "ignored: n"), ("n", 6, "parameters: n")])
def test_the_user_can_say_what_a_column_named_n_is(bundle, tmp_path, flags, outputs, said):
    (tmp_path / "a.csv").write_text("n,prompt\n1,a\n2,b\n3,c")
    command = ["generate", "--model", bundle("llama"), "--input", tmp_path / "a.csv", "--max-tokens", 1, "--json"]
    result = CliRunner().invoke(main, list(map(str, [*command, "--parameters", flags])))
    assert (len(list(map(json.loads, result.stdout.splitlines()))), said in result.stderr) == (outputs, True)


def test_counts_of_samples_that_repeat_are_no_row_numbers(tmp_path):
    assert [params.n for params in params_of(tmp_path / "a.csv", "n,prompt\n2,a\n2,b\n3,c")] == [2, 2, 3]
