"""Folders that sit at the top of a checkout and inside the package in a wheel."""

from pathlib import Path
from typing import Literal


def shipped(folder: Literal["migrations", "skills"]) -> Path:
    package = Path(__file__).resolve().parents[1]
    in_wheel = package / "_shipped" / folder
    return in_wheel if in_wheel.is_dir() else package.parents[1] / folder
