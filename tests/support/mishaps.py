"""Jobs that a fuzzer's worker does not come back from."""

import signal


def crash(announce):
    announce("native")
    signal.raise_signal(signal.SIGKILL)


def hang(announce):
    signal.pause()
