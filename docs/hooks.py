"""The site gets the README as its first page, and a page for each linked source file."""

import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parent.parent
OUTSIDE_LINK = re.compile(r"\]\(\.\./([^)#]+)")


def on_files(files, config):
    pages = [file.content_string for file in files.documentation_pages()]
    for name in sorted(
        {name for page in pages for name in OUTSIDE_LINK.findall(page)} - {"README.md"}
    ):
        path = ROOT / name
        text = f"# {name}\n\n````{path.suffix[1:]}\n{path.read_text()}````\n"
        unlisted = InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, f"{name}.md", content=text, inclusion=unlisted))
    readme = (ROOT / "README.md").read_text().replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=readme))


def on_page_markdown(markdown, **_):
    return OUTSIDE_LINK.sub(r"](\1.md", markdown.replace("](../README.md", "](index.md"))
