"""The notebooks' links, as far as they can be checked without building the site."""

import json
import re

import pytest
from check_links import broken_links
from conftest import REPOSITORY

NOTEBOOKS = sorted(path for path in (REPOSITORY / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)


def prose(notebook):
    cells = json.loads(notebook.read_text("utf-8"))["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")


def anchors(notebook):
    headings = re.findall(r"^#+ (.*)", prose(notebook), re.MULTILINE)
    return {"", *(re.sub(r"[^\w .-]", "", heading.lower()).replace(" ", "-") for heading in headings)}


def test_every_link_leads_to_a_page_and_a_heading():
    links = [
        (notebook, notebook.parent / path, anchor)
        for notebook in NOTEBOOKS
        for path, anchor in re.findall(r"\]\(([\w./]+\.ipynb)#?([^)]*)\)", prose(notebook))
    ]
    assert links and not [link for link in links if not (link[1].is_file() and link[2] in anchors(link[1]))]


def test_every_page_is_in_the_sidebar():
    patterns = re.findall(r"[\w/*]+\.ipynb", (REPOSITORY / "_quarto.yml").read_text())
    assert {path for pattern in patterns for path in (REPOSITORY / "nbs").glob(pattern)} == set(NOTEBOOKS)


@pytest.mark.parametrize(("link", "is_broken"), [("b.html#here", False), ("b.html#gone", True), ("c.html", True)])
def test_the_check_of_the_built_site_finds_a_broken_link(link, is_broken, tmp_path):
    (tmp_path / "a.html").write_text(f'<a href="{link}">')
    (tmp_path / "b.html").write_text('<h2 id="here">')
    assert list(broken_links(tmp_path)) == [f"a.html: {link}"] * is_broken
