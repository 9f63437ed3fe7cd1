"""Running tests with thunkwright as JAX's backend. They share one other process, so a crash fails only its own test."""

import faulthandler
import functools
import importlib
import multiprocessing
import os
import signal
import traceback

import pytest

DEVICES = 4
_SECONDS = 120


class Skipped(str):
    """The reason."""


def on_plugin(test):
    """Decorates a test. Its only fixture may be `gpu_backend`, which JAX then uses. Put `parametrize` outside it."""

    @functools.wraps(test)
    def remotely(**parameters):
        process, pipe = _server(parameters.get("gpu_backend"))
        pipe.send((test.__module__, test.__name__, parameters))
        try:
            failure = pipe.recv()
        except EOFError:
            _server.cache_clear()
            process.join()
            failure = f"the process hung or died, with status {process.exitcode}"
        if isinstance(failure, Skipped):
            pytest.skip(failure)
        if failure:
            pytest.fail(failure, pytrace=False)

    return remotely


@functools.cache
def xla_device():
    """Of a client of its own, since JAX's `cpu` platform is ours."""
    return importlib.import_module("jaxlib.xla_client").make_cpu_client().devices()[0]


@functools.cache
def _server(gpu_backend=None):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, gpu_backend), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _serve(pipe, gpu_backend):
    os.environ.update(JAX_PLATFORMS="thunkwright", THUNKWRIGHT_DEVICES=str(DEVICES))
    if gpu_backend:
        os.environ["THUNKWRIGHT_OPTIONS"] += f" backend={gpu_backend}"
    if gpu_backend == "cuda":
        del os.environ["THUNKWRIGHT_DEVICES"]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    importlib.import_module("thunkwright.codegen.native.llvm").always_verify = True
    while True:
        module, name, parameters = pipe.recv()
        faulthandler.dump_traceback_later(_SECONDS, exit=True)
        try:
            getattr(importlib.import_module(module), name).__wrapped__(**parameters)
            pipe.send("")
        except pytest.skip.Exception as skipped:
            pipe.send(Skipped(skipped.msg))
        except BaseException:
            pipe.send(traceback.format_exc())
        faulthandler.cancel_dump_traceback_later()
