"""Which adapters a model opens with, and how the others are refused. tests/native has what they compute."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from qsample import LLM, LogitsSampler, QsampleError, SamplingParams
from qsample.bundle import Bundle
from qsample.bundle.matrices import Matrix
from qsample.bundle.program import Input, Program
from qsample.errors import ParameterError
from qsample.runtime.adapters import find_adapters, fit_adapters
from qsample.store.base_names import Likeness, likeness
from qsample.store.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tests.hub import stand_in_hub
from tests.native import cases
from tests.native.test_program import STORED

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
TABLE = "base_model.model.model.embed_tokens.base_layer.weight"
PARAMS = SamplingParams(seed=0, max_tokens=3, logprobs=1, adapter="own")


@pytest.fixture
def edited(adapters, tmp_path):
    """A copy of an adapter with other settings, or with its tensors as `change` gives them."""

    def make(name="all", change=None, **settings):
        folder = shutil.copytree(adapters[name], tmp_path / "copy")
        (folder / ADAPTER_CONFIG).write_text(json.dumps(json.loads((folder / ADAPTER_CONFIG).read_text()) | settings))
        if change:
            save_file(change(load_file(folder / ADAPTER_WEIGHTS)), folder / ADAPTER_WEIGHTS)
        return folder

    return make


def fit(bundle_folder, adapter):
    return fit_adapters(find_adapters({"own": adapter}, "auto"), Bundle(bundle_folder))["own"]


def renamed(old, new):
    return lambda tensors: {key.replace(old, new): array for key, array in tensors.items()}


def with_tensor(key, make):
    return lambda tensors: tensors | {key: make(tensors.get(key)).copy()}


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("peft_type", "IA3", "its peft_type is 'IA3'"),
        ("use_dora", True, "use_dora (DoRA)"),
        ("modules_to_save", ["lm_head"], "modules_to_save"),
        ("alora_invocation_tokens", [5], "aLoRA"),
        ("lora_bias", True, "lora_bias"),
        ("bias", "all", "bias (biases"),
        ("target_parameters", ["mlp.experts.down_proj"], "experts"),
        ("trainable_token_indices", [7], "trainable_token_indices"),
        ("layer_replication", [[0, 4], [2, 4]], "layer_replication"),
        ("use_qalora", True, "use_qalora"),
        ("arrow_config", {"top_k": 2}, "arrow_config"),
        ("init_lora_weights", "pissa_niter_4", "changes the base's own weights"),
        ("init_lora_weights", "loftq", "changes the base's own weights"),
        ("r", 513, "the rank may be at most 512"),
        ("rank_pattern", {"q_proj": 600}, "the rank may be at most 512"),
        ("r", 0, "`$.r`"),
        ("lora_alpha", "16", "`$.lora_alpha`"),
        ("alpha_pattern", {"q_proj(": 2}, "cannot read"),
    ],
)
def test_a_setting_is_refused_by_name_before_the_model_is_looked_for(edited, name, value, reason):
    with pytest.raises(QsampleError, match=f"^the adapter own: .*{re.escape(reason)}"):
        LLM("./no/such/model", adapters={"own": edited(**{name: value})})


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("all", lambda tensors: {}, "has no LoRA factors"),
        ("all", renamed(f"{QUERY}.lora_B", f"{QUERY}_2.lora_B"), "has only one of lora_A and lora_B"),
        ("all", with_tensor(f"{QUERY}.lora_A.weight", lambda x: x[1:]), "the ranks 15 and 16"),
        ("all", with_tensor(f"{QUERY}.lora_A.weight", lambda x: x[:, 1:]), "is 64 by 63, and this model's is 64 by 64"),
        ("all", with_tensor(f"{QUERY}.lora_B.weight", lambda x: x[1:]), "it is for another base"),
        ("all", with_tensor(f"{QUERY}.lora_B.weight", lambda x: x * np.inf), "not finite"),
        ("all", with_tensor(f"{QUERY}.lora_B.weight", lambda x: x.astype(np.int8)), "is I8"),
        ("all", with_tensor(f"{QUERY}.lora_magnitude_vector", lambda _: np.ones(64, "f")), "no LoRA factor"),
        ("all", renamed("layers.3.", "layers.4."), "layers.4.mlp.down_proj is not among this model's matrices"),
        ("all", renamed("model.layers.3.", "vision_tower.layers.3."), "is in a tower"),
        ("all", renamed("3.mlp.", "3.mlp.experts.0."), "a mixture's experts"),
        ("all", lambda own: own | renamed("model.layers", "language_model.layers")(own), "twice"),
        ("tables", with_tensor(TABLE, lambda x: np.vstack([x, x[:1]])), "is 321 by 64"),
        ("tables", with_tensor(TABLE, lambda x: np.vstack([x[:-1], x[:1]])), "a whole model.embed_tokens that is not"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(bundle, edited, name, change, reason):
    with pytest.raises(QsampleError, match=f"^the adapter own: .*{re.escape(reason)}"):
        fit(bundle("llama"), edited(name, change))


@pytest.mark.parametrize(
    ("file", "content", "reason"),
    [
        (ADAPTER_CONFIG, None, "is not a PEFT adapter"),
        (ADAPTER_CONFIG, b"[1", "cannot read .*adapter_config.json"),
        (ADAPTER_WEIGHTS, None, "can run code when loaded"),
        (ADAPTER_WEIGHTS, b"version https://git-lfs", "cannot read .*adapter_model.safetensors"),
    ],
)
def test_a_bad_file_is_named(bundle, edited, file, content, reason):
    folder = edited()
    (folder / file).unlink() if content is None else (folder / file).write_bytes(content)
    with pytest.raises(QsampleError, match=reason):
        fit(bundle("llama"), folder)


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        (["sql"], "must map names"),
        ({"sql": 5}, "must map names"),
        ({"": "."}, "adapters must be a name"),
        ({"sql": "./no/such/folder"}, "neither a folder nor a hub id"),
        ({"sql": __file__}, "is a file"),
        (dict.fromkeys(map(str, range(257)), "."), "at most 256"),
    ],
)
def test_a_bad_argument_is_refused_at_once(given, reason):
    with pytest.raises(QsampleError, match=reason):
        LLM("./no/such/model", adapters=given)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model.", "model.text_model.", ""])
def test_a_multimodal_checkpoints_prefix_makes_no_difference(bundle, adapters, edited, prefix):
    found = fit(bundle("llama"), edited(change=renamed(".model.layers.", f".{prefix}layers.")))
    np.testing.assert_equal(found, fit(bundle("llama"), adapters["all"]))


def test_an_adapter_is_kept_in_16_bits_only_where_that_is_exact(bundle, adapters):
    kinds = {
        name: {lora.a.dtype.name for lora in fit(bundle("llama"), path).values()} for name, path in adapters.items()
    }
    assert kinds == {"all": {"float32"}, "qv": {"bfloat16"}, "patterns": {"float16"}, "tables": {"float32"}}


SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    ("named", "own", "expected"),
    [
        ("unsloth/SmolLM2-135M-Instruct-bnb-4bit", SMOL, "SAME"),
        ("/data/models/smollm2_135m_instruct/", SMOL, "SAME"),
        ("C:\\models\\SmolLM2-135M-Instruct", SMOL, "SAME"),
        ("/home/a/.cache/hub/models--HuggingFaceTB--SmolLM2-135M-Instruct/snapshots/12fd25", SMOL, "SAME"),
        (SMOL, "bartowski/SmolLM2-135M-Instruct-GGUF", "SAME"),
        (SMOL, "bartowski/SmolLM2-135M-Instruct-GGUF/SmolLM2-135M-Instruct-Q4_0.gguf", "SAME"),
        (SMOL, "./SmolLM2-135M-Instruct.Q4_K_M.gguf", "SAME"),
        ("Qwen/Qwen2.5-0.5B-Instruct", "Qwen/Qwen2.5-0.5B-Instruct-GPTQ-Int4", "SAME"),
        ("meta-llama/Llama-3.1-8B", "RedHatAI/Meta-Llama-3.1-8B-quantized.w4a16", "SAME"),
        ("HuggingFaceTB/SmolLM2-135M", SMOL, "OTHER"),
        ("/data/SmolLM2-135M", SMOL, "OTHER"),
        ("HuggingFaceTB/SmolLM2-135M", "./SmolLM2-135M-Instruct-Q8_0.gguf", "OTHER"),
        ("someone/a-fine-tune", SMOL, "OTHER"),
        ("meta-llama/Llama-3.1-8B", "meta-llama/Meta-Llama-3-8B", "OTHER"),
        ("google/gemma-3-1b-pt", "google/gemma-3-1b-it", "OTHER"),
        ("/workspace/model", SMOL, "UNKNOWN"),
        (SMOL, "./checkpoint-500", "UNKNOWN"),
        (None, SMOL, "UNKNOWN"),
        ("Qwen/Qwen3-4B", "someone/Qwen_Qwen3-4B-GGUF:Q4_0", "SAME"),
        ("Qwen/Qwen3-4B", "./Qwen3-4B-UD-Q4_K_XL.gguf", "SAME"),
        ("Qwen/Qwen3-4B", "./Qwen3-4B.i1-Q4_0.gguf", "SAME"),
        ("Qwen/Qwen3-4B", "someone/Qwen_Qwen3-4B-Base-GGUF", "OTHER"),
    ],
)
def test_what_two_names_show(named, own, expected):
    assert likeness(named, own) is Likeness[expected]


def test_another_base_of_the_same_shape_is_refused(bundle, edited):
    with pytest.raises(QsampleError, match=r"trained on a/checkpoint-llama-Instruct, and this bundle is of \./checkp"):
        fit(bundle("llama"), edited(base_model_name_or_path="a/checkpoint-llama-Instruct"))


def test_a_base_that_cannot_be_told_by_its_name_is_reported(bundle, edited):
    with pytest.warns(UserWarning, match="names /workspace/model as its base, so only its shapes"):
        assert fit(bundle("llama"), edited(base_model_name_or_path="/workspace/model"))


def test_a_chat_template_of_its_own_is_reported(bundle, edited):
    folder = edited()
    shutil.copy(bundle("llama") / "chat_template.jinja", folder)
    assert fit(bundle("llama"), folder)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.warns(UserWarning, match="a chat template of its own"):
        fit(bundle("llama"), folder)


def test_a_hub_id_is_downloaded_without_any_pickle(bundle, adapters):
    files = {name: (adapters["qv"] / name).read_bytes() for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)}
    with stand_in_hub() as hub:
        hub.repos["model", "someone/sql"] = files | {"training_args.bin": b"pickle"}
        np.testing.assert_equal(fit(bundle("llama"), "someone/sql"), fit(bundle("llama"), adapters["qv"]))
    assert [path for _, path in hub.requests if path.endswith(".bin")] == []


def test_only_a_program_takes_adapters(bundle, adapters):
    with pytest.raises(ParameterError, match=r"this is onnxruntime.*export"):
        LLM(bundle("llama"), backend="onnxruntime", adapters=adapters)
    with pytest.raises(ParameterError, match=r"has no program.*export"):
        LLM(bundle("scripted", target="portable"), adapters=adapters)
    with pytest.raises(QsampleError, match=r"does not say which modules.*Export it again"):
        LLM(STORED / "format-3-program", adapters=adapters)


def test_a_request_for_an_adapter_that_is_not_there_is_refused(bundle, adapters, llm, sampler_bundle):
    with pytest.raises(ParameterError, match=r"no adapter 'own'\. It has all, qv, patterns, tables") as raised:
        LLM(bundle("llama"), adapters=adapters).generate("Hi", PARAMS)
    assert raised.value.field == "adapter"
    with pytest.raises(ParameterError, match="It was opened with none"):
        llm.generate("Hi", PARAMS)
    with pytest.raises(ParameterError, match="adapter needs LLM"):
        LogitsSampler(sampler_bundle(4)).admit(0, PARAMS)


def test_running_one_imports_no_torch(bundle, adapters):
    script = f"""
import sys, qsample
llm = qsample.LLM({str(bundle("llama"))!r}, adapters={{"own": {str(adapters["qv"])!r}}})
llm.generate("Hi", qsample.SamplingParams(adapter="own", max_tokens=1))
print(sorted({{"torch", "transformers", "peft"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.parametrize("storage", ["bfloat16", "int4", "int8", *cases.WITH_ZEROS])
def test_a_matrix_is_read_as_the_kernels_read_it(storage):
    settings, constants, values = cases.matrix(np.random.default_rng(0), storage, 7, 96)
    operation = {"kind": "lookup", **settings, **{name: at for at, name in enumerate(constants)}}
    matrix = Matrix.of(operation, Program(1, list(map(Input, constants)), [], [], [], {}), constants)
    assert (matrix.rows, matrix.columns) == (7, 96)
    np.testing.assert_allclose(matrix.read(2, 4), values[2:6], rtol=1e-6)
