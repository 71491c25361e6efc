"""Images through the server and the command line give what `LLM.chat` does."""

import json

import openai
import pytest
from click.testing import CliRunner
from PIL import Image

from qsample import LLM, SamplingParams
from qsample.cli import main
from tests.images.models import data_url, drawn, file_of, user
from tests.server.process import NAME, official_client, serving

CIRCLE, SQUARE = drawn(), drawn("square", "blue")
LETTERS = {"regex": "[a-z]{12}", "seed": 0}
FLAGS = ["--regex", LETTERS["regex"], "--seed", "0"]


@pytest.fixture(scope="module")
def reply(vision_bundle):
    llm = LLM(vision_bundle("gemma3"))
    found = lambda *messages: llm.chat(messages, SamplingParams(**LETTERS))[0].text  # noqa: E731
    assert found(user(CIRCLE, "What?")) != found(user(SQUARE, "What?"))
    return found


def test_the_server_takes_data_urls_and_fetches_nothing(vision_bundle, reply, tmp_path):
    def chat(url, **extra):
        content = [{"type": "image_url", "image_url": {"url": url, "detail": "low"}}, {"type": "text", "text": "What?"}]
        messages = [{"role": "user", "content": content}]
        return client.chat.completions.create(model=NAME, messages=messages, extra_body=LETTERS | extra)

    with serving(vision_bundle("gemma3"), "--threads", 1) as server, official_client(server) as client:
        assert chat(data_url(CIRCLE)).choices[0].message.content == reply(user(CIRCLE, "What?"))
        content = [{"type": "input_text", "text": "What?"}, {"type": "input_image", "image_url": data_url(SQUARE)}]
        response = client.responses.create(model=NAME, input=[{"role": "user", "content": content}], extra_body=LETTERS)
        assert response.output_text == reply(user("What?", SQUARE))
        assert chat(data_url(Image.effect_noise((1200, 1200), 64))).choices  # larger than a body of text may be

        (path := tmp_path / "local.png").write_bytes(file_of(CIRCLE))
        for url in (f"http://127.0.0.1:{server.port}/health", path.as_uri(), str(path)):
            with pytest.raises(openai.BadRequestError, match="fetches no address"):
                chat(url)
        with pytest.raises(openai.BadRequestError, match="is not a PNG, JPEG or WebP"):
            chat("data:image/png;base64,aGk=")
        with pytest.raises(openai.BadRequestError, match="do not cut a prompt within one"):
            chat(data_url(CIRCLE), truncate_prompt_tokens=25)


def test_generate_and_chat_take_files(vision_bundle, bundle, reply, tmp_path):
    circle, square, model = str(tmp_path / "a circle.png"), str(tmp_path / "b.png"), str(vision_bundle("gemma3"))
    CIRCLE.save(circle), SQUARE.save(square)
    given = ["generate", "--model", model, "--prompt", "What?", "--json", *FLAGS]
    result = CliRunner().invoke(main, [*given, "--image", circle, "--image", square])
    assert json.loads(result.stdout)["text"] == reply(user(CIRCLE, SQUARE, "What?"))

    typed = f"What?\n/image absent.png\n/image '{square}'\nAnd?\n"
    result = CliRunner().invoke(main, ["chat", "--model", model, "--image", circle, *FLAGS], input=typed)
    first = reply(user(CIRCLE, "What?"))
    second = reply(user(CIRCLE, "What?"), {"role": "assistant", "content": first}, user(SQUARE, "And?"))
    assert result.stdout.split() == [first, second] and "cannot read absent.png: No such file" in result.stderr

    for arguments, words in (
        ([*given, "--image", __file__], "test_commands.py is not a PNG"),
        (["chat", "--model", str(bundle("llama")), "--image", circle], "reads only text"),
    ):
        result = CliRunner().invoke(main, arguments)
        assert result.exit_code == 1 and words in result.stderr
