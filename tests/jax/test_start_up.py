"""What is settled when JAX starts its backends, so each case takes a process."""

import os
import subprocess
import sys

import pytest

from thunkwright import Error
from thunkwright.jax import plugin, versions


def _python(script, **environment):
    environment = os.environ | {"JAX_PLATFORMS": "thunkwright"} | environment
    return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=120)


def test_nothing_is_imported_unless_it_is_asked_for():
    script = "import jax, sys; print(jax.default_backend(), [m for m in sys.modules if m.startswith('thunkwright')])"
    assert _python(script, JAX_PLATFORMS="").stdout.split(maxsplit=1)[1] == "['thunkwright_jax_plugin']\n"


def test_naming_the_cpu_too_gives_one_backend():
    script = "import jax; print(jax.devices() == jax.devices('cpu'), jax.devices()[0].client.platform_version)"
    output = _python(script, JAX_PLATFORMS="thunkwright,cpu").stdout
    assert output.startswith("True") and "thunkwright" in output


def test_the_reason_for_a_failure_to_start_is_in_jaxs_error():
    error = _python("import jax; jax.__version__ = '0.4.38'; jax.devices()").stderr
    assert "Unable to initialize backend 'thunkwright'" in error
    assert "cannot work with JAX 0.4.38" in error and "use JAX 0.10.2 to" in error


def test_a_second_run_neither_translates_nor_compiles(tmp_path):
    script = """
import sys, jax
from jax.experimental import io_callback
from thunkwright.jax import internals
convert, converted = internals.module_from_artifact, []
internals.module_from_artifact = lambda code: converted.append(code) or convert(code)
print(jax.jit(lambda x: io_callback(abs, jax.typeof(x), x, ordered=True) + 1)(-2.0), jax.jit(lambda x: x * 2)(2.0))
print(bool(converted), "thunkwright.compiler.lowering" in sys.modules)
"""
    runs = [_python(script, THUNKWRIGHT_CACHE=str(tmp_path)) for _ in range(2)]
    assert [(run.stdout, run.stderr) for run in runs] == [("3.0 4.0\nTrue True\n", ""), ("3.0 4.0\nFalse False\n", "")]


def test_an_untested_version_warns():
    with pytest.warns(UserWarning, match="tested with JAX 0.10.2 to .*this is 7.1.0"), versions.relying_on("7.1.0"):
        pass


def test_a_version_that_lacks_what_we_use_is_refused():
    with pytest.raises(Error, match="JAX 7.1.0: gone\n  help: use JAX 0.10.2 to"), versions.relying_on("7.1.0"):
        raise ImportError("gone")


@pytest.mark.parametrize("count", ["0", "-1", "two", "2.5", "100000"])
def test_a_bad_number_of_devices_is_refused(count, monkeypatch):
    monkeypatch.setenv("THUNKWRIGHT_DEVICES", count)
    with pytest.raises(Error, match="THUNKWRIGHT_DEVICES cannot be"):
        plugin._start()
