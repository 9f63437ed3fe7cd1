"""`jit`: JAX traces and lowers a function once for each signature, and we compile and run it."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from thunkwright import compiler, text
from thunkwright.compiler.profiling import names_lines
from thunkwright.errors import ArgumentError, UnsupportedError
from thunkwright.jax import arrays, boundaries, internals, precision
from thunkwright.jax.activity import is_active, is_on_gpus
from thunkwright.options import Options
from thunkwright.runtime.executable import Executable
from thunkwright.support import forking

Numbers = int | Iterable[int] | None
Names = str | Iterable[str] | None


def jit(
    fun: Callable[..., Any] | None = None,
    /,
    *,
    static_argnums: Numbers = None,
    static_argnames: Names = None,
    donate_argnums: Numbers = None,
    donate_argnames: Names = None,
    **options: Any,
) -> Callable[..., Any]:
    """Like `jax.jit`, but thunkwright compiles and runs the function. `options` are those of `thunkwright.compile`.

    Under another transformation, such as `jax.grad` or `jax.vmap`, the function is traced as part of that one.
    """
    roles = {
        "static_argnums": _as_tuple(static_argnums),
        "static_argnames": _as_tuple(static_argnames),
        "donate_argnums": _as_tuple(donate_argnums),
        "donate_argnames": _as_tuple(donate_argnames),
    }
    if fun is None:
        return functools.partial(jit, **roles, **options)
    if (resolved := Options.resolve(**options)).donate:
        raise ArgumentError("jit does not take the option donate", remedy="use donate_argnums")
    if resolved.backend in compiler.GPU_BACKENDS:
        from thunkwright.jax import gpu_arrays  # noqa: F401 (it lets JAX trace with our arrays)
    traceable = jax.jit(fun, keep_unused=True, **roles)
    numbers, names = _static_parameters(fun, roles["static_argnums"], roles["static_argnames"])
    programs: dict[Any, _Program] = {}
    compiling = forking.Lock()
    flatten = jax.tree_util.default_registry.flatten
    leaves_it_to_the_backend = functools.cache(functools.partial(_is_as_the_backend, options))  # which needs no copies

    @functools.wraps(fun)
    def jitted(*args: Any, **kwargs: Any) -> Any:
        if not internals.is_eager() or jax.config.jax_disable_jit or leaves_it_to_the_backend():
            return traceable(*args, **kwargs)
        static, dynamic = _split(args, kwargs, numbers, names) if numbers or names else ((), (args, kwargs))
        leaves, tree = flatten(dynamic)
        types = [leaf.aval if type(leaf) is internals.ArrayImpl else _type_of(leaf) for leaf in leaves]
        signature = (tree, static, internals.trace_context(), *types)
        if (program := programs.get(signature)) is None:
            # The same types may come as JAX arrays, NumPy arrays or wider NumPy arrays, which share one program.
            traced = traceable.trace(*args, **kwargs)
            canonical = (*signature[:3], *map(jax.typeof, leaves))
            with compiling.held():
                if canonical not in programs:
                    programs[canonical] = _Program(traced, leaves, options)
            program = programs[signature] = programs[canonical]
        return program.run(leaves)

    return jitted


def _is_as_the_backend(options: dict[str, Any]) -> bool:
    """Whether thunkwright is JAX's backend, and `jax.jit` would compile with these options."""
    if not options:
        return is_active()
    return options == {"backend": Options.resolve().backend} and is_on_gpus()


def _as_tuple(value: Numbers | Names) -> Any:
    return value if value is None else (value,) if isinstance(value, int | str) else tuple(value)


def _static_parameters(
    fun: Callable[..., Any], numbers: Sequence[int] | None, names: Sequence[str] | None
) -> tuple[Sequence[int], Sequence[str]]:
    """Where only numbers or only names are given, the signature supplies the others, as in `jax.jit`."""
    if (numbers is None) == (names is None):
        return numbers or (), names or ()
    try:
        parameters = inspect.signature(fun).parameters.values()
    except (TypeError, ValueError):
        return numbers or (), names or ()
    either_way = {i: p.name for i, p in enumerate(parameters) if p.kind is p.POSITIONAL_OR_KEYWORD}
    if numbers is not None:
        return numbers, [name for i, name in either_way.items() if i in numbers]
    return [i for i, name in either_way.items() if name in (names or ())], names or ()


def _split(
    args: Sequence[Any], kwargs: dict[str, Any], numbers: Sequence[int], names: Sequence[str]
) -> tuple[tuple[Any, ...], tuple[Sequence[Any], dict[str, Any]]]:
    """The static arguments as a key, and all arguments with None, which has no leaves, in their place."""
    positional, named, static = list(args), dict(kwargs), list[Any]()
    for number in numbers:
        if -len(args) <= number < len(args):
            static.append((number, type(args[number]), args[number]))
            positional[number] = None
    for name in names:
        if name in kwargs:
            static.append((name, type(kwargs[name]), kwargs[name]))
            named[name] = None
    for where, kind, value in static:
        try:
            hash(value)
        except TypeError:
            raise ValueError(f"static argument {where} must be hashable, and this {kind.__name__} is not") from None
    return tuple(static), (positional, named)


def _type_of(leaf: Any) -> Any:
    """What a signature holds of an argument. `jax.typeof` is right for all, but slow."""
    kind = type(leaf)
    if kind is np.ndarray:
        return leaf.shape, leaf.dtype
    return kind if kind in (float, int, bool, complex) else jax.typeof(leaf)


class _Program:
    """A function, compiled for one signature."""

    def __init__(self, traced: Any, leaves: Sequence[Any], options: dict[str, Any]) -> None:
        lowered = traced.lower(lowering_platforms=("cpu",))
        hlo = internals.module_text(lowered.compiler_ir("hlo").as_hlo_module(), names_lines(Options.resolve(**options)))
        module = text.parse(hlo, f"<{traced.fun_name}>")
        constants, results = internals.hoisted_constants(lowered), traced.jaxpr.out_avals
        avals, parameters = [jax.typeof(value) for value in (*constants, *leaves)], module.entry.parameters
        plain = all(isinstance(aval, jax.core.ShapedArray) for aval in (*avals, *results))
        if not plain or len(avals) != len(parameters):
            raise UnsupportedError(
                f"{traced.fun_name} uses a mutable reference or an ordered effect",
                remedy="take and return plain arrays, or use jax.jit for this function",
            )
        readers = [arrays.reader(aval, p.shape.dtype.numpy) for aval, p in zip(avals, parameters, strict=True)]
        # Copied, since `jax.jit` does not see later writes to a closed-over NumPy array either.
        self._constants = [np.array(read(value), order="C") for read, value in zip(readers, constants, strict=False)]
        self._readers = readers[len(constants) :]
        donated = boundaries.of_module(lowered.compiler_ir()).donated
        self._donated = [number - len(constants) for number in donated]
        self._writers = [arrays.writer(aval, may_be_donated=bool(self._donated)) for aval in results]
        self._unflatten = lowered.out_tree.unflatten
        options = precision.asked_for(Options.resolve(**options)) | options | {"donate": donated}
        executable = compiler.compile(module, **options)
        self._executable = executable if executable.devices == 1 else _on_every_device(executable)
        self._on_gpu: Callable[[Sequence[Any]], list[Any]] | None = None
        if (backend := Options.resolve(**options).backend) in compiler.GPU_BACKENDS:
            from thunkwright.jax.gpu_arrays import GpuCall

            self._on_gpu = GpuCall(self._executable, backend, self._constants, self._readers, results, self._donated)

    def run(self, leaves: Sequence[Any]) -> Any:
        if self._on_gpu:
            return self._unflatten(self._on_gpu(leaves))
        arguments = [read(leaf) for read, leaf in zip(self._readers, leaves, strict=True)]
        for position in self._donated:
            arrays.take(leaves[position], arguments, position)
        results = self._executable(*self._constants, *arguments)
        if type(results) is not tuple:
            results = (results,)
        return self._unflatten([write(result) for write, result in zip(self._writers, results, strict=True)])


def _on_every_device(executable: Executable) -> Callable[..., Any]:
    """Each device takes and gives whole arrays, and works on its shards within a `shard_map`."""
    from thunkwright.runtime.devices import mpi  # which few programs need

    if mpi.world():
        return executable
    return lambda *arguments: executable.run_replicated([arguments] * executable.devices)[0]
