"""Fail if a page of the built site links to a file or an anchor that the site lacks."""

import sys
from functools import cache
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.anchors, self.links = {""}, set()
        self.feed(file.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        for name, value in attributes:
            if name == "id":
                self.anchors.add(value)
            elif name in ("href", "src") and value:
                self.links.add(value)


def broken_links(site):
    page = cache(Page)
    for file in sorted(site.resolve().rglob("*.html")):
        for link in sorted(page(file).links):
            address = urlsplit(link)
            if address.scheme or address.netloc:
                continue
            target = (file.parent / unquote(address.path)).resolve() if address.path else file
            # A link that Quarto could not resolve still ends in .ipynb.
            is_there = target.exists() and target.suffix != ".ipynb"
            if not is_there or (target.suffix == ".html" and unquote(address.fragment) not in page(target).anchors):
                yield f"{file.relative_to(site.resolve())}: {link}"


if __name__ == "__main__":
    site = Path(sys.argv[1])
    assert (site / "index.html").is_file(), f"{site} holds no site."
    sys.exit("\n".join(broken_links(site)) or None)
