from dataclasses import replace

import pytest

from qsample import LogitsSampler, QsampleError, SamplingParams


def without(manifest, name):
    inputs = tuple(port for port in manifest.signature.inputs if port.name != name)
    return replace(manifest, signature=replace(manifest.signature, inputs=inputs))


def refusal(call, *arguments):
    with pytest.raises(QsampleError) as caught:
        call(*arguments)
    return caught.value.field, caught.value.code


@pytest.mark.parametrize(
    ("port", "name", "value", "neutral"),
    [
        ("min_p", "min_p", 0.1, 0),
        ("top_k", "top_k", 5, -1),
        ("logprobs", "logprobs", 0, None),
        ("logprobs", "num_beams", 2, 1),
        ("stop_token_ids", "min_tokens", 1, 0),
        ("logit_bias_values", "logit_bias", {5: 1}, {}),
        ("token_masks", "regex", "a", None),
        ("token_masks", "suppress_tokens", [5], []),
    ],
)
def test_a_parameter_whose_port_is_missing_is_refused_unless_neutral(llm, monkeypatch, port, name, value, neutral):
    monkeypatch.setattr(llm._runner.preparation, "manifest", without(llm._runner.manifest, port))
    assert refusal(llm.generate, "a", SamplingParams(**{name: value})) == (name, "unsupported_parameter")
    assert len(llm.generate("a", SamplingParams(max_tokens=1, **{name: neutral}))[0].token_ids) == 1


def test_a_logits_sampler_refuses_a_parameter_whose_port_is_missing(sampler_bundle):
    sampler = LogitsSampler(sampler_bundle(256))
    sampler._manifest = without(sampler._manifest, "min_p")
    assert refusal(sampler.admit, 0, SamplingParams(min_p=0.1)) == ("min_p", "unsupported_parameter")
    assert sampler.admit(0, SamplingParams(min_p=0, seed=3)) == 3
    assert refusal(sampler.admit, 0, SamplingParams(stop="a")) == ("stop", None)


def test_a_refusal_names_its_field_wherever_the_prompt_stands(llm):
    too_long = [5] * llm._runner.manifest.max_context
    assert refusal(llm.generate, [[5], too_long]) == ("prompt", "context_length_exceeded")
    assert refusal(llm.generate, [[5], [10**9]]) == ("prompt", None)
    assert refusal(llm.generate, "\ud800") == ("prompt", None)
    assert refusal(llm.generate, "a", SamplingParams(bad_words=["\ud800"])) == ("bad_words", None)
    assert refusal(llm.generate, "a", SamplingParams(logit_bias={10**6: 1})) == ("logit_bias", None)
    assert refusal(llm.chat, [{"role": "user"}]) == ("messages", None)


def test_a_failed_request_keeps_its_error(llm):
    (job,) = llm._runner.jobs("a", SamplingParams(regex="("))
    assert (job.request.failure.field, job.request.error) == ("regex", str(job.request.failure))
    everything = range(llm._runner.manifest.vocab_size)
    with llm._runner.running(llm._runner.jobs("a", SamplingParams(suppress_tokens=everything))) as (job,):
        assert job.result.result().finish_reason == "error"
    assert job.request.failure.code == "all_masked"
