"""Every relative link in the repository's Markdown leads to a file, and to a heading in it."""

import os
import re
from collections import Counter
from functools import cache
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]


def pages(root):
    for directory, subdirectories, files in os.walk(root):
        subdirectories[:] = [d for d in subdirectories if d[0] != "." and d != "node_modules"]
        yield from (Path(directory, name) for name in sorted(files) if name.endswith(".md"))


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links(page):
    """Yields each relative link or image as it is written, with its file and its anchor."""
    for inline in (child for token in tokens(page) for child in token.children or ()):
        if link := inline.attrs.get("href") or inline.attrs.get("src"):
            url = urlsplit(link)
            if not url.scheme:
                target = (page.parent / unquote(url.path)).resolve() if url.path else page
                yield link, target, unquote(url.fragment)


def anchors(page):
    """Yields the anchor that GitHub gives each heading."""
    seen = Counter()
    for opening, heading in pairwise(tokens(page)):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            anchor = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def broken_links(root):
    return [
        f"{page.relative_to(root)}: {link}"
        for page in pages(root)
        for link, target, anchor in links(page)
        if not target.exists()
        or (anchor and target.suffix == ".md" and anchor not in anchors(target))
    ]


def test_every_link_and_anchor_resolves():
    broken = broken_links(ROOT)

    assert not broken, "\n".join(broken)


def test_a_missing_file_image_or_heading_is_noticed(tmp_path):
    (tmp_path / "a.md").write_text(
        "# `spec.api` rules\n\n[ok](#specapi-rules) [ok](a.md) [no](b.md)\n\n"
        "| ![no](c.png) |\n|---|\n| [no](a.md#rules) |\n"
    )

    assert broken_links(tmp_path) == ["a.md: b.md", "a.md: c.png", "a.md: a.md#rules"]


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"

    assert set(pages(index.parent)) - {target for _, target, _ in links(index)} == {index}
