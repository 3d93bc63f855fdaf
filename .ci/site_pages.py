"""Gather the site's pages in build/pages: the manual, the README as its first page, the changelog,
and a page for each source file that the manual links to.
"""

import re
import shutil
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = ROOT / "build/pages"
OUTSIDE_LINK = re.compile(r"\]\(\.\./([^)#]+)")

shutil.rmtree(PAGES, ignore_errors=True)
shutil.copytree(ROOT / "docs", PAGES)
for page in sorted(PAGES.glob("*.md")):
    text = page.read_text().replace("](../README.md", "](index.md")
    text = text.replace("](../CHANGELOG.md", "](CHANGELOG.md")
    page.write_text(OUTSIDE_LINK.sub(r"](source/\1.md", text))
    for name in OUTSIDE_LINK.findall(text):
        source, shown = ROOT / name, PAGES / f"source/{name}.md"
        shown.parent.mkdir(parents=True, exist_ok=True)
        shown.write_text(f"# `{name}`\n\n````{source.suffix[1:]}\n{source.read_text()}````\n")
for name, target in (("README.md", "index.md"), ("CHANGELOG.md", "CHANGELOG.md")):
    (PAGES / target).write_text((ROOT / name).read_text().replace("](docs/", "]("))
