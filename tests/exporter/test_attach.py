import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from qsample import LLM, QsampleError, SamplingParams
from qsample.bench.models import genai_model
from qsample.cli import main
from tests import reference
from tests.graph import Graph, operators, seed_bytes

CACHE = ["past_key_values.0.key", "present.0.key"]
TABLE = np.random.default_rng(0).normal(size=(300, 300)).astype(np.float32)


def attach(*arguments):
    return CliRunner().invoke(main, ["attach", *map(str, arguments)], catch_exceptions=False)


def bigram_model(folder, outputs, opset=14, table=TABLE):
    body = " ".join(f"{name} = Gather(table, input_ids)" for name in outputs)
    declared = ", ".join(f"float[B, S, {width}] {name}" for name, width in outputs.items())
    text = f'<ir_version: 8, opset_import: ["": {opset}]> g (int64[B, S] input_ids) => ({declared}) {{ {body} }}'
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    onnx.save(model, folder / "theirs.onnx", save_as_external_data=True, location="theirs.data")
    return folder / "theirs.onnx"


def test_an_older_model_keeps_its_inputs_and_other_outputs(tmp_path):
    path = bigram_model(tmp_path, {"hidden": 300, "logits": 300})
    assert attach(path, "-o", tmp_path / "out").exit_code == 0
    (tmp_path / "theirs.data").unlink()
    out = Graph(tmp_path / "out")(2, input_ids=[[5, 6, 7], [8, 0, 0]], num_tokens=[3, 1], temperature=0)
    assert out["tokens"].ravel().tolist() == TABLE[[7, 8]].argmax(-1).tolist()
    assert "hidden" in out
    assert "logits" not in out
    assert (
        "one already" in attach(tmp_path / "out" / "model.onnx", "-o", tmp_path / "again", "--logits", "hidden").stderr
    )
    (done,) = LLM(tmp_path / "out").generate([[5, 7]], SamplingParams(temperature=0, max_tokens=2))
    assert list(done.token_ids) == [TABLE[7].argmax(), TABLE[TABLE[7].argmax()].argmax()]


def test_what_cannot_be_told_names_its_flag(tmp_path):
    path, out = bigram_model(tmp_path, {"a": "V", "b": 300}, opset=18), tmp_path / "out"
    assert "name it with --logits. Outputs that could be: a, b" in attach(path, "-o", out).stderr
    assert "give --vocab-size" in attach(path, "-o", out, "--logits", "a").stderr
    assert "--logits c is not" in attach(path, "-o", out, "--logits", "c").stderr
    assert "is not an ONNX model" in attach(tmp_path / "theirs.data", "-o", out).stderr
    assert not out.exists()
    assert attach(path, "-o", out, "--logits", "a", "--vocab-size", 300).exit_code == 0
    (tmp_path / "theirs.data").unlink()
    assert "cannot read the weights" in attach(path, "-o", out, "--logits", "b").stderr


@pytest.mark.large
def test_a_model_over_two_gibibytes(tmp_path):
    model = onnx.load(bigram_model(tmp_path, {"logits": 300}, opset=21), load_external_data=False)
    table, rows = model.graph.initializer[0], 2**31 // 1200 + 1000
    table.dims[0] = rows
    next(entry for entry in table.external_data if entry.key == "length").value = str(rows * 1200)
    onnx.save(model, tmp_path / "theirs.onnx")
    with (tmp_path / "theirs.data").open("r+b") as file:  # sparse, but for the last row
        file.seek((rows - 1) * 1200)
        file.write(TABLE[9].tobytes())
    assert attach(tmp_path / "theirs.onnx", "-o", tmp_path / "out").exit_code == 0
    assert Graph(tmp_path / "out")(input_ids=[[rows - 1]], num_tokens=1, temperature=0)["tokens"] == TABLE[9].argmax()
    (tmp_path / "out" / "model.weights").unlink()


@pytest.mark.large
def test_a_real_onnxruntime_genai_build(tmp_path):
    import onnxruntime_genai as og

    og.disable_telemetry_events()
    theirs, prompt = genai_model("smollm2"), [6403, 1980, 253]
    assert attach(theirs / "model.onnx", "-o", tmp_path / "out").exit_code == 0
    model = og.Model(str(theirs))
    params = og.GeneratorParams(model)
    params.set_search_options(do_sample=False, max_length=64)
    generator = og.Generator(model, params)
    generator.append_tokens(prompt)
    logits = generator.get_logits()[0, -1].copy()
    for _ in range(24):
        generator.generate_next_token()

    graph = Graph(tmp_path / "out")
    caches = [value.name for value in graph.session.get_inputs() if value.name.startswith("past")]

    def step(ids, start, past, rows=1, **settings):
        graph.own = {name: np.repeat(past[name], rows, 0) for name in caches}
        graph.own["attention_mask"] = np.ones((rows, start + len(ids)), np.int64)
        out = graph(rows, input_ids=[ids] * rows, start_position=start, num_tokens=len(ids), **settings)
        graph.state = {}
        return out["tokens"].ravel(), {name: out[name.replace("past_key_values", "present")] for name in caches}

    tokens, past, fed = list(prompt), dict.fromkeys(caches, np.zeros((1, 3, 0, 64), np.float32)), 0
    _, before_last = step(prompt[:-1], 0, past)
    for _ in range(24):
        (token,), past = step(tokens[fed:], fed, past, temperature=0)
        fed, tokens = len(tokens), [*tokens, int(token)]
    assert tokens == generator.get_sequence(0).tolist()

    settings = {"temperature": 2.0, "top_k": 200, "top_p": 0.95}
    drawn, _ = step(prompt[-1:], 2, before_last, 1000, seed=seed_bytes(range(1000)), **settings)
    assert len(set(drawn)) > 50
    assert reference.chi_square(drawn, reference.distribution(logits, SamplingParams(**settings))) > 1e-4


def test_llm_runs_an_attached_onnxruntime_genai_folder_as_it_runs_our_own_export(tmp_path, smollm2):
    assert attach(genai_model("smollm2"), "-o", tmp_path / "out").exit_code == 0
    attached, ours = LLM(tmp_path / "out", slots=2), LLM(smollm2)
    chats = [[{"role": "user", "content": text}] for text in ("What is 2 + 2?", "Hi", "What is the capital of Italy?")]
    params = [SamplingParams(seed=i, max_tokens=12 + 8 * i, repetition_penalty=1.2, top_k=5) for i in range(3)]
    expected = ours.chat(chats, params)
    assert attached.chat(chats, params) == expected and "stop" in {done.finish_reason for done in expected}
    beams = SamplingParams(num_beams=2, max_tokens=4, seed=0)
    assert attached.generate("Once upon", beams) == ours.generate("Once upon", beams)
    with pytest.raises(QsampleError, match="attached model cannot score"):
        attached.generate("Hi there", SamplingParams(prompt_logprobs=0))
    with pytest.raises(QsampleError, match="onnxruntime back end"):
        LLM(tmp_path / "out", backend="torch")


def test_without_control_flow_an_attached_model_gets_a_dense_graph_and_the_same_tokens(tmp_path):
    path, params = bigram_model(tmp_path, {"logits": 300}), [SamplingParams(seed=s, max_tokens=9) for s in range(3)]
    model = onnx.load(path)
    past, present = (onnx.helper.make_tensor_value_info(name, 1, ["B", 1, "P", 1]) for name in CACHE)
    model.graph.input.append(past)
    model.graph.output.append(present)
    model.graph.node.append(onnx.helper.make_node("Identity", CACHE[:1], CACHE[1:]))
    onnx.save(model, path)
    assert attach(path, "-o", tmp_path / "whole").exit_code == 0
    assert attach(path, "-o", tmp_path / "split", "--no-control-flow").exit_code == 0
    assert not {"If", "Loop"} & operators(tmp_path / "split" / "model.onnx").keys()
    whole, split = (LLM(tmp_path / name).generate([[5], [6, 7], [8]], params) for name in ("whole", "split"))
    assert split == whole and len({token for done in split for token in done.token_ids}) > 9


def test_llm_refuses_a_decoder_with_an_input_that_it_cannot_feed(tmp_path):
    model = onnx.load(path := bigram_model(tmp_path, {"logits": 300}))
    model.graph.input.append(onnx.helper.make_tensor_value_info("style", 1, ["B"]))
    onnx.save(model, path)
    assert attach(path, "-o", tmp_path / "out").exit_code == 0
    with pytest.raises(QsampleError, match=r"input style\. Run it from your own loop"):
        LLM(tmp_path / "out")


def test_a_folder_must_hold_one_graph(tmp_path):
    assert "holds no .onnx file" in attach(tmp_path, "-o", tmp_path / "out").stderr
    (tmp_path / "other.onnx").write_bytes(bigram_model(tmp_path, {"logits": 300}).read_bytes())
    assert "name one: other.onnx, theirs.onnx" in attach(tmp_path, "-o", tmp_path / "out").stderr
