"""The native part of the plugin. None of it takes the GIL, except through `python`."""
