"""Tools built on the compiler, each of which is also a command."""
