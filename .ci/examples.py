"""Run the docstrings' examples, each page's Python blocks, and the tutorials at a reduced size."""

import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = os.environ | {
    "INO_QUICK": "1",
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # small examples spend their time compiling
    "MPLBACKEND": "Agg",
}
DOCTESTS = """
import doctest, importlib, pkgutil, sys, numpyro, numpyro_ino
numpyro.enable_x64()
names = [module.name for module in pkgutil.walk_packages(numpyro_ino.__path__, "numpyro_ino.")]
sys.exit(sum(doctest.testmod(importlib.import_module(name)).failed for name in names))
"""


def scripts() -> dict[str, str]:
    found = {"docstrings": DOCTESTS}
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        if blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S):
            found[page.name] = "\n".join(blocks)
    return found | {path.name: path.read_text() for path in sorted(ROOT.glob("tutorials/*.py"))}


def passes(name: str, source: str) -> bool:
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "example.py").write_text(source)
        command = [sys.executable, "example.py"]
        result = subprocess.run(
            command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True
        )
    verdict = "ok" if result.returncode == 0 else f"FAILED\n{result.stdout}{result.stderr[-4000:]}"
    print(f"{name} ({time.perf_counter() - start:.0f} s): {verdict}", flush=True)
    return result.returncode == 0


if __name__ == "__main__":
    chosen = {name: text for name, text in scripts().items() if name in (sys.argv[1:] or [name])}
    with ThreadPoolExecutor(2) as pool:
        sys.exit(not all(list(pool.map(passes, chosen, chosen.values()))))
