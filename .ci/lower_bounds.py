"""Print a requirement for exactly the lower bound of each dependency, those of the tests too."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["test"]:
    name, bound = requirement.split(">=")
    print(f"{name}=={bound}")
