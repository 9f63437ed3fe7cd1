"""The command for a machine with a card. It starts with the standard library alone, and needs no network."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
