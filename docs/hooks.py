"""Bring the README, the changelog and the executed notebooks from outside `docs/` into the site."""

import re
from pathlib import Path

from mkdocs.structure.files import File
from nbconvert import MarkdownExporter

ROOT = Path(__file__).parents[1]
# A row of the reference: a name, the link to its source, what it is, and any members.
ENTRY = re.compile(r"^\| \[`(\w+)`\]\((\S+)\) \| .*? \|(?: (.*)\|)?$", re.MULTILINE)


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


def with_docstrings(section):
    """A section of the reference, whose table links to the docstrings that follow it."""
    for name, source, members in ENTRY.findall(section):
        link = f"[`{name}`]"
        section = section.replace(f"{link}({source})", f"{link}(#numpyro_ino.{name})")
        section += f"\n::: numpyro_ino.{name}\n"
        if not source.endswith("__init__.py"):
            listed = re.findall(r"`(\w+)`", members) or "false"
            section += f"    options: {{members: {listed}, inherited_members: {bool(members)}}}\n"
    return section


def on_page_markdown(markdown, page, **_):
    """Links are written for the repository's layout. In the site, `docs/` is the root."""
    if page.file.src_uri == "reference.md":
        markdown = "\n## ".join(map(with_docstrings, markdown.split("\n## ")))
    markdown = re.sub(r"\]\((\.\./)?docs/", r"](\1", markdown).replace("](../tut", "](tut")
    # Without its attributes, a table from pandas takes the theme's style.
    return re.sub(r"<table [^>]*>", "<table>", markdown.replace(".ipynb)", ".md)"))
