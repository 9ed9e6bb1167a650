"""The manual: its examples run, each page from the top in an empty folder, and its links lead somewhere."""

import re
from urllib.parse import urlsplit

import pytest
from command_line import COMMANDS
from project.manual import JARGON, PAGES, ROOT, USERS_PAGES, anchors_in, examples_in, links_in, run

import qem_dask

WITHOUT_EXAMPLES = {
    "architecture.md",
    "command-line.md",
    "compact-codec.md",
    "folders.md",
    "format.md",
    "gpus.md",
    "guarantees.md",
    "parity.md",
}
FLAG = re.compile(r"--[a-z][a-z0-9-]*")


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each([page for page in PAGES if page.name not in WITHOUT_EXAMPLES])
@pytest.mark.slow
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = [example for example in examples_in(page.read_text("utf-8")) if example.can_run_here]
    assert examples
    namespace = {"__name__": "__main__"}
    for example in examples:
        run(example, page, namespace)


@each(PAGES)
def test_the_examples_of_each_page_are_found(page):
    found = [example for example in examples_in(page.read_text("utf-8")) if example.marker != "not run"]
    assert bool(found) == (page.name not in WITHOUT_EXAMPLES)


def test_markers_skip_only_their_own_block():
    markers = ["<!-- not run: slow -->", "", "<!-- needs: no_such_module -->", "<!-- needs: json -->"]
    text = "".join(f"{marker}\n```python\n{number}\n```\n" for number, marker in enumerate(markers))
    assert [example.code for example in examples_in(text) if example.can_run_here] == ["1\n", "3\n"]


@pytest.mark.parametrize("text", ["    qem-dask info", "```\nqem-dask info\n```", "```py\n1\n```"])
def test_code_that_would_not_be_run_is_noticed(text):
    with pytest.raises(ValueError, match="line 1"):
        list(examples_in(text))


def test_examples_are_found_whatever_the_line_endings():
    assert [example.code for example in examples_in("- a\r\n\r\n  ```sh\r\n  b\r\n  ```\r\n")] == ["b\n"]


@each([*PAGES, ROOT / "CHANGELOG.md", ROOT / "graphs/README.md"])
def test_links_lead_somewhere(page):
    def leads_on(link):
        target = page.parent / link.path if link.path else page
        return link.fragment in anchors_in(target.read_text("utf-8")) if link.fragment else target.exists()

    links = map(urlsplit, links_in(page.read_text("utf-8")))
    assert [link.geturl() for link in links if not link.scheme and not leads_on(link)] == []


def test_the_readme_leads_to_every_page():
    linked = {ROOT / urlsplit(link).path for link in links_in(PAGES[0].read_text("utf-8"))}
    assert set(PAGES[1:]) - linked == set()


@each(USERS_PAGES)
def test_users_pages_have_no_jargon(page):
    assert JARGON.findall(page.read_text("utf-8")) == []


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_is_described_with_all_its_flags(name):
    page = (ROOT / "docs/reference/command-line.md").read_text("utf-8")
    section = page.partition(f"\n## {name}\n")[2].partition("\n## ")[0]
    options = COMMANDS[name].params
    assert set(FLAG.findall(section)) == {flag for one in options for flag in one.opts if FLAG.match(flag)}


def test_each_public_function_and_error_is_described():
    page = (ROOT / "docs/python.md").read_text("utf-8")
    names = (name for name in qem_dask.__all__ if name.endswith("Error") or re.match("[a-z]", name))
    assert [name for name in names if not re.search(rf"[`.]{name}\b", page)] == []
