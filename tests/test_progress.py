import io
import sys

import pytest

from qsample.progress import stages


class Terminal(io.StringIO):
    def isatty(self):
        return True


def written(stream, monkeypatch, visible=True):
    monkeypatch.setattr(sys, "stderr", stream)
    with stages("export", 2, visible) as stage:
        stage("tracing")
        stage("writing")
    return stream.getvalue()


def test_a_log_gets_one_plain_line_for_each_stage(monkeypatch):
    assert written(io.StringIO(), monkeypatch) == "export 0/2: tracing\nexport 1/2: writing\nexport 2/2: done\n"


def test_a_terminal_gets_a_bar_on_one_line(monkeypatch):
    text = written(Terminal(), monkeypatch)
    assert "\rexport 1/2 |" in text and text.count("\n") == 1


@pytest.mark.parametrize("stream", [io.StringIO, Terminal])
def test_progress_that_was_not_asked_for_writes_nothing(stream, monkeypatch):
    assert written(stream(), monkeypatch, visible=False) == ""
