"""The docs that can be checked, are."""

import re
from pathlib import Path

import pytest

from qsample.signature import Cache, model_signature, sampler_signature, with_hidden_states

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def signature_rows():
    sampler = sampler_signature("V", speculative=False, probs=True)
    model = model_signature(sampler, [Cache("heads", "C", "head size")], "the model's")
    for port in (sampler.inputs[0], *model.inputs, *model.state, *model.outputs):
        name, shape = port.name.replace("_0", "_N"), ", ".join(map(str, port.shape))
        extra = [f"`{name}_out`"] if port.output else [] if port.neutral is None else [f"{port.neutral:g}"]
        yield f"| {' | '.join([f'`{name}`', port.dtype, shape, *extra, port.doc])} |"


def test_the_speculation_page_names_what_it_adds_to_the_graph():
    added = with_hidden_states(sampler_signature("V", speculative=True), "H", as_input=True)
    plain, page = (
        {port.name for port in sampler_signature("V").graph_inputs},
        (ROOT / "docs/speculation.md").read_text(),
    )
    for port in (*added.inputs, *added.outputs[5:]):
        assert port.name in plain or f"| `{port.name}` | {port.dtype} | {', '.join(map(str, port.shape))} |" in page


def test_the_graph_page_gives_every_input_and_output_as_the_signature_does():
    lines = (ROOT / "docs" / "graph.md").read_text().splitlines()
    assert [row for row in signature_rows() if row not in lines] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
