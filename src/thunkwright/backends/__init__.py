"""What each kind of machine decides. `protocol.Backend` is all that the compiler knows of one."""
