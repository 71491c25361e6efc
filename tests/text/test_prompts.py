import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qsample import QsampleError
from qsample.text.prompts import read_prompts

PROMPTS = ["Héllo, you", 'say "hi"; go', "007"]
OBJECTS = [{"id": 1, "Text": prompt} for prompt in PROMPTS]
FILES = {
    "a.txt": '\r\nHéllo, you\r\n\r\nsay "hi"; go\r\n007',
    "a.jsonl": "\n".join(map(json.dumps, OBJECTS)) + "\n\n",
    "b.jsonl": "\n".join(map(json.dumps, PROMPTS)),
    "b.txt": "\n".join(map(json.dumps, OBJECTS)),
    "a.json": json.dumps(OBJECTS, indent=2),
    "b.json": json.dumps(PROMPTS),
    "a.csv": 'id,prompt\n1,"Héllo, you"\n2,"say ""hi""; go"\n,\n3,007\n',
    "b.csv": 'sep=;\nMy prompts;;\n\n PROMPT ;id;\nHéllo, you;1;\n"say ""hi""; go";2;\n007;3;\n',
    "c.csv": 'prompt\nHéllo, you\n"say ""hi""; go"\nprompt\n007\n',
    "d.csv": 'id, prompt\n1, "Héllo, you"\n2, say "hi"; go\n3, 007',
    "e.csv": 'Made by,me,\n\nid,kind,prompt\n1,text,"Héllo, you"\n2,text,"say ""hi""; go"\n3,prompt,007',
    "f.csv": ',prompt\n0,"Héllo, you"\n1,"say ""hi""; go"\n2,007',
    "b.tsv": '"id"\t"prompt"\n1\t"Héllo, you"\n2\t"say ""hi""; go"\n3\t"007"\n',
    "array": json.dumps(PROMPTS, indent=1),
    "lines": "\n".join(map(json.dumps, OBJECTS)),
    "a.tsv": 'text\tid\nHéllo, you\t1\nsay "hi"; go\t2\n007\t3\n',
}


def values(path, column=None):
    return [prompt.value for prompt in read_prompts(str(path), column).prompts]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_prompts(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(FILES[name].encode(encoding))
    assert values(tmp_path / name) == PROMPTS


def test_parquet_gives_text_ids_or_messages(tmp_path):
    chat = [{"role": "user", "content": "two\nlines"}]
    pq.write_table(pa.table({"prompt": PROMPTS, "ids": [[1, 2]] * 3, "chat": [chat] * 3}), tmp_path / "a.parquet")
    assert [values(tmp_path / "a.parquet", column)[0] for column in (None, "ids", "chat")] == [PROMPTS[0], [1, 2], chat]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,question,kind\n1,Why?,text\n2,How?,audio", "no column named prompt.*'id', 'question', 'kind'"),
        ("a.csv", "id,question\n1,a;text\n2,b;c", "no column named prompt.*'id', 'question'"),
        ("a.csv", "question\ntext\naudio", "line 1: .*'question' could be a header or a prompt"),
        ("a.csv", "Text\nid,prompt\n1,Hi", "either line 1 or line 2"),
        ("a.tsv", 'id\tprompt\n1\t"open\n2\ta 5"', "line 2: the quotes here and on line 3 may be"),
        ("lines", '{"question": "Why?"}', "no column named prompt.*'question'"),
        ("array", '[\n"a",\n"b"', "line 3: not valid JSON"),
        ("a.txt", "Hello there\0How are you\0", "line 1: a NUL character"),
        ("a.txt", "\ufeffHello\n\ufeffHow are you", "line 2: a second byte-order mark"),
        ("a.txt", "Hello\r\nHow are you\r\n\x1a", "line 3: a Ctrl-Z"),
        ("a.csv", 'id,prompt\n1,"two\nlines"\n2,Hi, you', "line 4: 3 fields under a header of 2"),
        ("a.csv", 'id,prompt\n1,"open\n2,Hi', "line 2: unexpected end"),
        ("a.csv", "id,prompt\n1,", "line 2: a prompt must be"),
        ("a.csv", "prompt,Prompt\na,b", "two columns"),
        ("a.csv", "```csv\nprompt,seed\nHi,1\n```\n", "line 1: a code fence"),
        ("a.tsv", "Here it is:\n\n```\nprompt\tseed\nHi\t1\n```", "line 3: a code fence"),
        ("a.csv", "prompt,max_tokens\nHi,3\nBye,4\nTotal,7\n,\n", "line 4: 'Total' could be a prompt or"),
        ("a.csv", "id;prompt;seed\n1;Hi;3\n;Grand total:;3", "line 3: 'Grand total:' could be a prompt or"),
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": 5}', "line 3: a prompt must be"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": }', "line 2: not valid JSON"),
        ("a.parquet", "nonsense", "cannot read"),
        ("a.txt", "\n \n", "holds no prompts"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(QsampleError, match=message):
        values(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.tsv", 'id\tprompt\n1\t"To be" is by\n2\t"open\n3\ta "b"\n', ['"To be" is by', '"open', 'a "b"']),
        ("a.tsv", 'prompt\n"To be" is by\n"open\nlast', ['"To be" is by', '"open', "last"]),
        ("a.tsv", 'id\tprompt\n1\t"two\nlines"', ["two\nlines"]),
        ("a.csv", 'prompt,seed\n"```\ncode\n```",1\n```,2', ["```\ncode\n```", "```"]),
        ("a.csv", "prompt,seed\nHi,1\nTotal,2\nTotal recall,3", ["Hi", "Total", "Total recall"]),
        ("a.csv", "id,prompt,seed\n1,Hi,1\n2,Total,2", ["Hi", "Total"]),
        ("a.csv", "prompt\nHi\nTotal", ["Hi", "Total"]),
        ("a.csv", "Why is it so?\nHow is it done?", ["Why is it so?", "How is it done?"]),
        ("a.txt", '{"a": 1}\n[INST] Hi', ['{"a": 1}', "[INST] Hi"]),
        ("a.txt", "zero\ufeffwidth", ["zero\ufeffwidth"]),
        ("a.csv", 'id,prompt\r\r\n1,"two\r\nlines"\r\r\n2,Hi\r\r\n', ["two\nlines", "Hi"]),
        ("prompts", "[INST] Hi\n[1]", ["[INST] Hi", "[1]"]),
    ],
)
def test_text_comes_as_it_was_typed(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    assert values(tmp_path / name) == expected


CELLS = st.lists(st.sampled_from(["a", "text", "prompt", " b", ",", ";", "\t", '"', "\n", "|"]), max_size=4).map(
    "".join
)


@settings(max_examples=500)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t"), st.booleans())
def test_a_table_is_read_right_and_no_data_row_is_its_header(tmp_path_factory, rows, delimiter, has_column):
    path, text = tmp_path_factory.getbasetemp() / "table.csv", io.StringIO()
    body = [[index, f"x{first}", second] for index, (first, second) in enumerate(rows)]
    csv.writer(text, delimiter=delimiter).writerows([["id", "prompt" if has_column else "question", "kind"], *body])
    path.write_text(text.getvalue(), newline="")
    try:
        found = values(path)
    except QsampleError as error:
        is_ambiguous = delimiter == "\t" and "may be around one cell" in str(error)
        assert is_ambiguous if has_column else "no column named prompt" in str(error)
    else:
        assert has_column and found == [row[1] for row in body]


@settings(max_examples=500)
@given(
    st.lists(st.sampled_from([*'{}[]",:;\t\n\r 1a\ufeff', "prompt", '"prompt":', "sep=", "\\"]), max_size=14).map(
        "".join
    ),
    st.sampled_from(["", ".txt", ".csv", ".tsv", ".json", ".parquet"]),
    st.sampled_from([None, "a"]),
)
def test_any_file_gives_prompts_or_our_error(tmp_path_factory, content, suffix, column):
    path = tmp_path_factory.getbasetemp() / f"any{suffix}"
    path.write_text(content)
    try:
        assert all(isinstance(value, str | list) for value in values(path, column))
    except QsampleError as error:
        assert str(path) in str(error)
