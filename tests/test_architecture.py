"""The order of the package's parts, and how few programs a fit compiles."""

import ast
import graphlib
import inspect
import re
from pathlib import Path

import jax
import numpy as np
from problems import smooth_pairs

import numpyro_ino as ino

PACKAGE = Path(ino.__file__).parent
PAGE = Path(__file__).parents[1] / "docs" / "architecture.md"
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"
}


def imports(module):
    """The package's modules that one imports, at its top or inside a function."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("numpyro_ino") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("numpyro_ino"):
            source = node.module.removeprefix("numpyro_ino").lstrip(".")
            for alias in node.names:
                inner = f"{source}.{alias.name}".lstrip(".")
                found.add(inner if inner in MODULES else source)
    return found


def test_no_imports_form_a_cycle():
    graph = {module: imports(module) for module in MODULES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)


def test_each_part_imports_only_from_those_above_it_on_the_architecture_page():
    table = PAGE.read_text(encoding="utf-8").split("## The parts")[1].split("\n## ")[0]
    first_column = " ".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE))
    order = re.findall(r"`(\w+)(?:/|\.py)`", first_column)
    assert set(order) == {module.split(".")[0] for module in MODULES}
    for module in MODULES:
        own = order.index(module.split(".")[0])
        later = [x for x in imports(module) if order.index(x.split(".")[0]) > own]
        assert not later, module


def test_a_fit_compiles_few_programs_and_none_for_more_data_of_its_shapes():
    (f, u, grid), compiled = smooth_pairs(22, 10), []

    def note(event, _, **details):
        if "backend_compile" in event:
            compiled.append(details)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        counts = []
        for rows in (slice(11), slice(11, None)):
            posterior = ino.fit(f[rows], u[rows], grid, prior="stationary", progress=False)
            assert np.asarray(posterior.predict(f[rows][:2]).std).min() > 0
            counts.append(len(compiled))
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert 0 < counts[0] == counts[1] <= 18, compiled


def test_the_reference_links_every_public_name_to_its_source():
    page = PAGE.with_name("reference.md").read_text(encoding="utf-8")
    links = dict(re.findall(r"^\| \[`(\w+)`\]\(\.\./numpyro_ino/(\S+)\)", page, re.MULTILINE))
    sources = {x: inspect.getsourcefile(inspect.unwrap(getattr(ino, x))) for x in ino.__all__}
    assert {name: str(PACKAGE / link) for name, link in links.items()} == sources
