"""The command `qsample chat`, a conversation in the terminal."""

import importlib
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from qsample.cli import adapters, options, pace
from qsample.cli.export_flags import on_demand
from qsample.cli.generate import print_stream
from qsample.cli.sampling import of_one_text
from qsample.errors import QsampleError
from qsample.params import NAMES, SamplingParams

if TYPE_CHECKING:
    from qsample.runtime.runner import Runner
    from qsample.text.turn import ChatPrompt

HELP = "Ctrl-C stops a reply, /clear starts anew, and Ctrl-D or /exit leaves. A line that ends in \\ goes on."
IMAGE_HELP = "\n/image FILE adds an image to your next message."


@click.command()
@options.model
@click.option("--system", help="A system message.")
@options.images
@options.chat_template
@options.template_kwargs
@options.engine
@adapters.option("A LoRA adapter's folder or hub id.")
@of_one_text
@on_demand
def chat(
    model: str, system: str | None, images: list[dict[str, Any]], chat_template_kwargs: Any, **settings: Any
) -> None:
    """Chat with a model in the terminal."""
    params = SamplingParams(**{name: settings.pop(name) for name in NAMES if name in settings})
    (params,) = adapters.choose([params], settings["adapters"])

    from qsample.runtime.runner import Runner

    conversation = Conversation(Runner(model, slots=1, **settings), params, system, chat_template_kwargs)
    conversation.show(images)
    if sys.stdin.isatty():
        with suppress(ImportError):  # Windows' console edits lines itself
            importlib.import_module("readline")
        click.secho(HELP + IMAGE_HELP * conversation.takes_images, err=True, dim=True)
    while (text := _read_message()) not in (None, "/exit"):
        if text == "/clear":
            conversation.turns.clear()
            conversation.images.clear()
        elif text.startswith("/image ") and conversation.takes_images:
            try:
                conversation.show(options.read_images([text.removeprefix("/image ").strip(" '\"")]))
            except QsampleError as error:
                click.echo(f"Error: {error}", err=True)
        elif text:
            conversation.answer(text)


def _read_message() -> str | None:
    """Read the user's next message, or None at the end of the input. Ctrl-C discards what has been typed."""
    first, later = ("> ", ". ") if sys.stdin.isatty() else ("", "")
    lines: list[str] = []
    try:
        while (line := input(later if lines else first)).endswith("\\"):
            lines.append(line[:-1])
    except EOFError:
        click.echo(err=True, nl=bool(first))
        return "\n".join(lines) or None
    except KeyboardInterrupt:
        if not first:
            raise
        click.echo(err=True)
        return ""
    except UnicodeDecodeError as error:
        raise QsampleError(f"standard input is not valid {error.encoding}") from None
    return "\n".join([*lines, line]).strip()


class Conversation:
    def __init__(self, runner: "Runner", params: SamplingParams, system: str | None, template_kwargs: Any) -> None:
        self._runner, self._params, self._template_kwargs = runner, params, template_kwargs
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self.turns: list[dict[str, Any]] = []  # the user's messages and the model's replies, alternating
        self.images: list[dict[str, Any]] = []  # for the user's next message
        self.takes_images = runner.manifest.vision is not None
        self._context = runner.manifest.max_context
        trial = self._encode([*self._system, {"role": "user", "content": "Hi"}])
        (job,) = runner.jobs(trial, params)  # fail before any typing
        if job.request.failure is not None:
            raise job.request.failure

    def show(self, images: list[dict[str, Any]]) -> None:
        """Add images to the user's next message, or raise now if the model could not take them."""
        if images:
            self._runner.jobs(self._encode([options.user_message("Hi", [*self.images, *images])]), self._params)
            self.images += images

    def answer(self, text: str) -> None:
        from qsample.runtime.llm import Stream

        asked = options.user_message(text, self.images)
        try:
            prompt, dropped = self._fitting([*self.turns, asked])
            (job,) = self._runner.jobs(prompt, self._params)
        except QsampleError as error:
            click.echo(f"Error: {error}", err=True)
            return
        if dropped:
            turns = "the oldest turn" if dropped == 1 else f"the {dropped} oldest turns"
            click.echo(f"The context is full: dropping {turns}.", err=True)
        began = time.monotonic()
        with Stream(self._runner.worker, job) as stream, suppress(KeyboardInterrupt):
            print_stream(stream)
        done = stream.completion
        click.echo()
        pace.report([job], began, self._context)
        if done.error is not None:
            click.echo(f"Error: {done.error}", err=True)
        else:
            self.images = []
            self.turns = [*self.turns[2 * dropped :], asked, {"role": "assistant", "content": done.text}]

    def _fitting(self, messages: list[dict[str, Any]]) -> tuple[list[int], int]:
        """Return a prompt that leaves room for a reply, and how many of the oldest turns were dropped from it."""
        from qsample.text.truncation import fitting, longest_prompt

        prompt = fitting(self._system + messages, self._encode, longest_prompt(self._context, self._params))
        return prompt, (len(self._system + messages) - len(prompt.conversation)) // 2

    def _encode(self, messages: list[dict[str, Any]]) -> "ChatPrompt":
        from qsample.text.chat import ChatOptions

        return self._runner.preparation.chat.encode(messages, ChatOptions(chat_template_kwargs=self._template_kwargs))
