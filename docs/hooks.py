"""Bring the README, the changelog and the executed notebooks from outside `docs/` into the site."""

import re
from pathlib import Path

from mkdocs.structure.files import File
from nbconvert import MarkdownExporter

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    def add(name, content):
        files.append(File.generated(config, name, content=content))

    add("index.md", (ROOT / "README.md").read_text())
    add("CHANGELOG.md", (ROOT / "CHANGELOG.md").read_text())
    add("tutorials/README.md", (ROOT / "tutorials/README.md").read_text())
    for notebook in sorted(ROOT.glob("tutorials/*.ipynb")):
        naming = {"unique_key": notebook.stem}
        page, resources = MarkdownExporter().from_filename(str(notebook), naming)
        add(f"tutorials/{notebook.stem}.md", page)
        for name, picture in resources["outputs"].items():
            add(f"tutorials/{name}", picture)
    return files


def on_page_markdown(markdown, page, **_):
    """Links are written for the repository's layout. In the site, `docs/` is the root."""
    markdown = re.sub(r"\]\((\.\./)?docs/", r"](\1", markdown).replace("](../tut", "](tut")
    # Without its attributes, a table from pandas takes the theme's style.
    return re.sub(r"<table [^>]*>", "<table>", markdown.replace(".ipynb)", ".md)"))
