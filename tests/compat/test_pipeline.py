import pytest
import torch
import transformers

import qsample

CHAT = [{"role": "user", "content": "Why?"}]
GREEDY = {"do_sample": False, "max_new_tokens": 6}


@pytest.fixture(scope="module")
def both(source):
    return [library.pipeline("text-generation", model=source, **GREEDY) for library in (qsample, transformers)]


@pytest.mark.parametrize(
    ("inputs", "keywords"),
    [
        ("Hello", {}),
        (["Hello"], {"prefix": "Well, "}),
        (["Hello", "Once upon"], {"return_full_text": False, "batch_size": 2}),
        (["Hello", "Once upon"], {"num_beams": 3, "num_return_sequences": 2}),
        ("Hello", {"return_tensors": True}),
        (CHAT, {}),
        (CHAT, {"return_full_text": False}),
        ([CHAT, [*CHAT, {"role": "assistant", "content": "Because"}]], {}),
    ],
)
def test_it_returns_what_transformers_does(both, inputs, keywords):
    ours, theirs = (generator(inputs, **keywords) for generator in both)
    assert ours == theirs


def test_by_default_it_samples_256_tokens_at_the_pipelines_temperature(bundle):
    generator = qsample.pipeline("text-generation", model=bundle("llama"), eos_token_id=319)

    def ids(**keywords):
        torch.manual_seed(0)
        return generator("Hi", return_tensors=True, **keywords)[0]["generated_token_ids"]

    assert len(whole := ids()) == 2 + 256
    assert whole[:20] == ids(max_length=20, do_sample=True, temperature=0.7) != ids(max_length=20, temperature=1.0)


def test_what_it_cannot_do_is_named(both, ours):
    with pytest.raises(qsample.QsampleError, match="task must be 'text-generation'"):
        qsample.pipeline("summarization", model=ours)
    with pytest.raises(qsample.QsampleError, match="dtype cannot apply"):
        qsample.pipeline("text-generation", model=ours, dtype="float16")
    with pytest.raises(qsample.QsampleError, match="handle_long_generation"):
        both[0]("Hi", handle_long_generation="hole")
