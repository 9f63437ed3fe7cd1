"""A differential fuzzer: `python -m fuzz --help`. docs/contributing.md says how it avoids false alarms."""
