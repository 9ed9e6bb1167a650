"""Print pip constraints that hold each dependency at its lower bound."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    name, version = requirement.split(">=")
    print(f"{name}=={version}")
