"""A differential fuzzer: `python -m fuzz --help`. docs/testing.md says how it avoids false alarms."""
