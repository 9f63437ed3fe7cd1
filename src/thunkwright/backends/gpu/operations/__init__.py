"""What a `StreamCall` thunk can put on a GPU's stream."""
