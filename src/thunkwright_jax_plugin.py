"""JAX calls `initialize` in every process, so this imports nothing of thunkwright until it is asked for."""

import contextlib
import importlib
import os
import sys
from typing import Any, NoReturn

_NAME = "thunkwright"


def initialize() -> None:
    config = sys.modules["jax"].config
    if trial := os.environ.get("THUNKWRIGHT_TRIAL"):  # `thunkwright try` chooses the backend, whatever the script does
        from thunkwright.jax.trial import watch

        platform, _, folder = trial.partition(":")
        config.update("jax_platforms", platform)
        watch(platform, folder)
    if not is_among(config.jax_platforms):
        return
    try:
        from thunkwright.jax import plugin

        plugin.register()
    except Exception as error:
        _refuse(error)


def is_among(platforms: str | None) -> bool:
    return _NAME in (platforms or "").split(",")


def _refuse(error: Exception) -> None:
    """JAX would only log the error, and then say that it knows no such backend."""
    from jax.extend.backend import register_backend_factory

    def fail() -> NoReturn:
        raise error

    register_backend_factory(_NAME, fail, fail_quietly=False)


# JAX does not recognise MPICH's launcher, and loads its plugins only after `jax.distributed.initialize()`. So under
# an MPI launcher, `thunkwright_mpi.pth` calls this as Python starts.


def watch_for_jax() -> None:
    sys.meta_path.insert(0, _ImportWatcher())


class _ImportWatcher:
    """It finds no module. It only acts as JAX is about to import its own ways of detecting a cluster."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "jax._src.distributed":
            with contextlib.suppress(ImportError, AttributeError):  # a JAX that has moved them must still import
                ask_mpi_first(importlib.import_module("jax._src.clusters"))


def ask_mpi_first(clusters: Any) -> None:
    """While thunkwright is the backend, have JAX use its detection through mpi4py, which it otherwise does on request.

    It comes first since Slurm's variables are wrong for ranks that `mpiexec` starts within a Slurm job.
    """

    class ThroughMpi(clusters.Mpi4pyCluster):  # type: ignore[misc]
        name = _NAME
        opt_in_only_method = False

        @classmethod
        def is_env_present(cls) -> bool:
            return is_among(sys.modules["jax"].config.jax_platforms) and bool(super().is_env_present())

    kinds = clusters.ClusterEnv._cluster_types  # which a subclass joins
    kinds.sort(key=lambda kind: kind is not ThroughMpi)
