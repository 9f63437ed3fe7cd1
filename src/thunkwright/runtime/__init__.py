"""Running compiled programs: arguments, memory, threads and the native driver."""
