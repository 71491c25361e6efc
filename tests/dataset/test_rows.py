"""Which seed and which parameters each row is drawn with."""

import json
import shutil

import pytest
from click.testing import CliRunner

from qsample import LLM, SamplingParams
from qsample.cli import main
from tests.dataset.test_command import STORED, rows


@pytest.fixture
def run(bundle, tmp_path):
    def run(name, *flags, model=None, status=0):
        command = ["dataset", "--model", model or bundle("llama"), "-o", tmp_path / name, "--max-tokens", 8, *flags]
        result = CliRunner().invoke(main, list(map(str, command)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output if status else rows(tmp_path / name)

    return run


def test_runs_with_neighbouring_seeds_or_none_share_no_row(run):
    seeds = [["--seed", 0], ["--seed", 1], ["--seed", 2], [], []]
    runs = [run(str(index), "--total-tokens", 160, "--ignore-eos", *flags) for index, flags in enumerate(seeds)]
    assert [row["seed"] for row in runs[0]] == list(range(20))
    everything = [row for found in runs for row in found]
    assert len({row["seed"] for row in everything}) == len({str(row["token_ids"]) for row in everything}) == 100


def test_a_job_with_no_seed_goes_on_with_the_one_that_it_drew(run, tmp_path):
    run("a", "--total-tokens", 40)
    seed = json.loads((tmp_path / "a/qsample-dataset.json").read_text())["settings"]["seed"]
    assert run("a", "--total-tokens", 160) == run("b", "--total-tokens", 160, "--seed", seed)


def test_a_records_own_parameters_are_honoured_as_generate_does(run, llm, tmp_path):
    records = [
        {"prompt": "a", "temperature": 0, "max_tokens": 20, "ignore_eos": True},
        {"prompt": "b", "seed": 3, "n": 2, "top_p": 0.5},
        {"prompt": "c"},
    ]
    (path := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert [row["prompt_index"] for row in run("out", "--input", path)] == [0, 1, 1, 2]
    found = run("out", "--input", path, "--total-tokens", 120)
    for row in found:
        own = {"max_tokens": 8} | records[row["prompt_index"]] | {"seed": row["seed"], "n": 1}
        (done,) = llm.generate(own.pop("prompt"), SamplingParams(**own))
        assert row["token_ids"] == done.token_ids
        assert (row["temp"], row["top_p"]) == (own.get("temperature", 1), own.get("top_p", 1))
    seeded = [row["seed"] for row in found if row["prompt_index"] == 1]
    assert seeded[:4] == [done.seed for done in llm.generate("b", SamplingParams(seed=3, n=4, max_tokens=1))]
    path.write_text(path.read_text().replace("0.5", "0.6"))
    assert "prompts was" in run("out", "--input", path, status=1)


@pytest.mark.parametrize(
    ("own", "message"),
    [({"num_beams": 2}, "a dataset does not take num_beams"), ({"seed": 2**63}, "seed must"), ({"regex": "("}, "")],
)
def test_a_record_that_cannot_be_a_row_is_refused_before_the_folder_is_made(run, tmp_path, own, message):
    (tmp_path / "in.jsonl").write_text('{"prompt": "a"}\n' + json.dumps({"prompt": "b"} | own))
    assert f"line 2: {message}" in run("out", "--input", tmp_path / "in.jsonl", status=1)
    assert not (tmp_path / "out").exists()


def test_a_shard_and_a_record_with_both_a_prompt_and_messages_are_prompts(run, tmp_path):
    first = run("first", "--total-tokens", 24, "--ignore-eos", "--seed", 0)
    assert len(run("second", "--input", next((tmp_path / "first/data").iterdir()))) == len(first)
    (tmp_path / "both.jsonl").write_text('{"prompt": "a", "messages": [{"role": "user", "content": "b"}]}')
    (tmp_path / "one.txt").write_text("a")
    both, one = (run(f"of-{name}", "--input", tmp_path / name, "--seed", 0) for name in ("both.jsonl", "one.txt"))
    assert both == one


def as_format_2(folder, **settings):
    """Empty a folder, and mark it as one that format 2 had begun."""
    content = json.loads((folder / "qsample-dataset.json").read_text())
    (folder / "qsample-dataset.json").write_text(
        json.dumps({"format_version": 2, "settings": content["settings"] | settings})
    )
    shutil.rmtree(folder / "data")


def test_a_job_of_format_2_keeps_its_seeds_and_goes_on_ignoring_other_columns(run, llm, tmp_path):
    (path := tmp_path / "in.csv").write_text("n,prompt,temperature\n1,a,0\n2,b,0\n")
    run("out", "--input", path, "--seed", 5, "--parameters", "none")
    as_format_2(tmp_path / "out")
    expected = llm.generate(["a", "b"], [SamplingParams(seed=seed, max_tokens=8) for seed in (5, 6)])
    found = run("out", "--input", path, "--seed", 5)
    assert [(row["seed"], row["token_ids"]) for row in found] == [(done.seed, done.token_ids) for done in expected]


def test_a_job_of_format_2_goes_on_with_the_top_k_that_it_was_clipped_to(run, bundle, tmp_path):
    model, flags = bundle("llama", max_top_k=4), ["--seed", 0, "--total-tokens", 40]
    assert "top_k must be at most 4" in run("out", *flags, "--top-k", 9, model=model, status=1)
    clipped = run("out", *flags, "--top-k", 4, model=model)
    as_format_2(tmp_path / "out", top_k=9)
    assert run("out", *flags, "--top-k", 9, model=model) == clipped


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_job_draws_its_own_rows_again(run, tmp_path, version):
    folder = shutil.copytree(STORED / f"dataset-{version}", tmp_path / "out")
    expected = rows(folder)
    shutil.rmtree(folder / "data")
    (folder / ".journal").unlink()
    assert run("out", "--total-tokens", sum(row["tokens"] for row in expected), model=STORED / "format-1") == expected


def test_a_checkpoints_own_bans_do_not_apply(run, bundle, tmp_path):
    plain = run("plain", "--seed", 0, "--total-tokens", 8)
    model, first = shutil.copytree(bundle("llama"), tmp_path / "model"), plain[0]["token_ids"][0]
    manifest = json.loads((model / "qsample.json").read_text())
    manifest["generation"]["defaults"] = {"suppress_tokens": [first]}
    (model / "qsample.json").write_text(json.dumps(manifest))
    assert LLM(model).generate([[]], SamplingParams(seed=0, max_tokens=1))[0].token_ids != [first]
    assert run("out", "--seed", 0, "--total-tokens", 8, model=model) == plain
