"""One module for each command: a few lines over the Python API. All are imported at every start."""
