"""The changelog's steps open what was saved when the platform had the name `thunkwright`."""

import dataclasses
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from support.plugin import on_plugin


def step(name):
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text(encoding="utf-8")
    exec(re.search(r"(?s)```python\n(.*?)```", changelog)[1], names := {})
    return names[name]


def with_the_old_name(exported):
    return dataclasses.replace(
        exported, platforms=("thunkwright",), _get_vjp=lambda _: with_the_old_name(exported.vjp())
    )


@on_plugin
def test_an_export_runs_and_has_its_gradient():
    saved = with_the_old_name(jax.export.export(jax.jit(jnp.square))(3.0)).serialize(vjp_order=1)
    with pytest.raises(ValueError, match="thunkwright"):
        jax.export.deserialize(saved).call(3.0)
    upgraded = step("upgrade_export")(jax.export.deserialize(saved))
    assert jax.value_and_grad(upgraded.call)(3.0) == (9, 6)


def test_a_checkpoint_names_the_cpus_devices(tmp_path):
    def metadata(device):
        return json.dumps({"dw==": json.dumps({"sharding_type": "SingleDeviceSharding", "device_str": device})})

    (path := tmp_path / "7" / "_sharding").parent.mkdir()
    path.write_text(metadata("thunkwright:1"))
    step("upgrade_checkpoint")(tmp_path)
    assert path.read_text() == metadata("cpu:1") and list(path.parent.iterdir()) == [path]
