"""Every import path that the manual or an example of a release shows. Programs rely on them, so none may move."""

import importlib

import pytest

PUBLIC = {
    "thunkwright": "Error Executable compile load parse register_custom_call to_device",
    "thunkwright.codegen.kernel": "Implementation Kernel",
    "thunkwright.interpreter.machine": "rule",
    "thunkwright.ir": "Builder Computation Instr Module Shape dtypes ops",
    "thunkwright.ir.dtypes": "F32",
    "thunkwright.ir.ops.base": "Op op",
    "thunkwright.jax": "is_active jit profile register_xla_pass",
    "thunkwright.libraries": "Library register",
    "thunkwright.options": "Options",
    "thunkwright.passes": "ComputationPass Fixpoint GroupPass ModuleGroup Pipeline Rules register set_metric simplify",
    "thunkwright.scheduling": "predicted_waits",
    "thunkwright.thunks.tree": "CommandBuffer HostCall Launch Sequential",
    "thunkwright.tools.explain": "explain",
    "thunkwright.tools.export": "export",
    "thunkwright.tools.profile": "profile",
    "thunkwright.tools.reduce": "reduce",
}


@pytest.mark.parametrize("path", PUBLIC)
def test_public_names_stay_where_they_are(path):
    module = importlib.import_module(path)
    assert [name for name in PUBLIC[path].split() if not hasattr(module, name)] == []
