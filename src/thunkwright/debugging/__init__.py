"""Looking inside a run: the profiler, and the thunk passes that check, sum and save buffers."""
