"""The parts of the manual that can be checked against the code. Run as a module, this prints the support matrix."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from qsample.options import OPTIONS
from qsample.params import BUILT_IN
from qsample.processing import Processing
from qsample.signature import Cache, Role, model_signature, sampler_signature, with_hidden_states, with_images
from qsample.support import SUPPORT

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
MARKDOWN = MarkdownIt().enable("table")
KINDS_OF_MODEL = {Role.CACHE: "Attention models", Role.RECURRENT: "Hybrids", Role.FIXED: "Speech models"}


def table_row(*cells):
    return f"| {' | '.join(cells)} |"


def signature_rows():
    sampler = sampler_signature("V", speculative=False, probs=True)
    sampler = Processing(tuple(BUILT_IN), remembered="W").added_to(sampler, "V")
    model = model_signature(sampler, [Cache("heads", "C", "head size")], "the model's")
    for port in (sampler.inputs[0], *model.inputs, *model.state, *model.outputs):
        name, shape = port.name.replace("_0", "_N"), ", ".join(map(str, port.shape))
        extra = [f"`{name}_out`"] if port.output else [] if port.neutral is None else [f"{port.neutral:g}"]
        yield table_row(f"`{name}`", port.dtype, shape, *extra, port.doc)


def support_matrix():
    targets, answer = SUPPORT.values(), {True: "yes", False: "no"}
    rows = {
        "Back end": [f"`{target.backend}`" for target in targets],
        "`--dtype`": [", ".join(target.dtypes) for target in targets],
        "`--quantize`": [", ".join(target.quantizations) for target in targets],
        "`--opset`": [", ".join(map(str, target.opsets)) for target in targets],
        "Tokens a step": [str(target.max_chunk) for target in targets],
    }
    for keyword in OPTIONS:
        if any(keyword in target.lacks for target in targets):
            rows[f"`--{keyword.replace('_', '-')}`"] = [answer[keyword not in target.lacks] for target in targets]
    for role, kind in KINDS_OF_MODEL.items():
        rows[kind] = [answer[role in target.state] for target in targets]
    rows["Images"] = [answer[target.takes_images] for target in targets]
    header = [table_row("Target", *(f"`{name}`" for name in SUPPORT)), "|---" * (1 + len(SUPPORT)) + "|"]
    return "\n".join([*header, *(table_row(label, *cells) for label, cells in rows.items())])


def relative_links(page):
    """The file and the anchor of each link or image on `page` that stays inside the repository."""
    for block in MARKDOWN.parse(page.read_text(encoding="utf-8")):
        for token in block.children or ():
            address = token.attrs.get("href") or token.attrs.get("src")
            if address and not address.startswith(("http://", "https://")):
                path, _, anchor = address.partition("#")
                yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """The anchors that GitHub makes from the headings of `page`."""
    tokens = MARKDOWN.parse(page.read_text(encoding="utf-8"))
    headings = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_support_matrix_is_the_table_in_the_code():
    assert f"\n\n{support_matrix()}\n\n" in (DOCS / "targets/support.md").read_text(encoding="utf-8")


def test_the_speculation_page_names_what_it_adds_to_the_graph():
    added = with_hidden_states(sampler_signature("V", speculative=True), "H", as_input=True)
    plain = {port.name for port in sampler_signature("V").graph_inputs}
    page = (DOCS / "guide/speculation.md").read_text(encoding="utf-8")
    for port in (*added.inputs, *added.outputs[5:]):
        assert port.name in plain or table_row(f"`{port.name}`", port.dtype, ", ".join(map(str, port.shape))) in page


def test_the_page_on_images_gives_the_inputs_that_they_add():
    lines = (DOCS / "guide/images.md").read_text(encoding="utf-8").splitlines()
    for port in with_images(sampler_signature("V"), "H").inputs[-2:]:
        assert table_row(f"`{port.name}`", port.dtype, ", ".join(map(str, port.shape)), port.doc) in lines


def test_the_graph_page_gives_every_input_and_output_as_the_signature_does():
    lines = (DOCS / "reference/graph.md").read_text(encoding="utf-8").splitlines()
    assert [row for row in signature_rows() if row not in lines] == []


def test_the_walk_through_a_request_names_code_that_is_in_the_files_it_links():
    page = DOCS / "internals/request.md"
    named = re.findall(r"`([\w.]+)`\s+in\s+\[`[^`]+`\]\(([^)]+\.py)\)", page.read_text(encoding="utf-8"))
    assert named
    for name, path in named:
        source = (page.parent / path).read_text(encoding="utf-8")
        assert all(re.search(rf"\b(def|class) {part}\b", source) for part in name.split(".")), f"{path} lacks {name}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    links = set(relative_links(page))
    assert [path for path, _ in links if not path.exists()] == []
    assert [f"{path.name}#{anchor}" for path, anchor in links if anchor and anchor not in anchors(path)] == []


def test_the_index_lists_every_page():
    listed = {path for path, _ in relative_links(DOCS / "README.md")}
    assert [page for page in DOCS.glob("*/*.md") if page.resolve() not in listed] == []


if __name__ == "__main__":
    print(support_matrix())
