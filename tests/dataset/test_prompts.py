import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from qsample import QsampleError
from qsample.dataset.prompts import read_prompts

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
    "a.tsv": 'text\tid\nHéllo, you\t1\nsay "hi"; go\t2\n007\t3\n',
}


def values(path, column=None):
    return [prompt.value for prompt in read_prompts(str(path), column)]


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
        ("a.csv", "id,question\n1,Hi", "no column 'prompt'.*id,question.*--column"),
        ("a.csv", 'id,prompt\n1,"two\nlines"\n2,Hi, you', "line 4: 3 fields under a header of 2"),
        ("a.csv", 'id,prompt\n1,"open\n2,Hi', "line 2: unexpected end"),
        ("a.csv", "id,prompt\n1,", "line 2: a prompt must be"),
        ("a.csv", "prompt,Prompt\na,b", "two columns"),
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
