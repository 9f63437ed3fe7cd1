"""Watches a compile, and puts its page together."""

import base64
import hashlib
import html
import json
import string
from collections import defaultdict
from importlib import resources
from typing import Any

from thunkwright.debugging.profile import Profile
from thunkwright.debugging.report import kernels, memory, overlap, times
from thunkwright.debugging.report.graph import Graph
from thunkwright.debugging.report.history import History
from thunkwright.ir import Module
from thunkwright.options import Options
from thunkwright.passes.records import PassRecord
from thunkwright.thunks.passes import Context
from thunkwright.thunks.tree import Program

_SCRIPTS = "core chart listing layout inspector profile graph passes memory overlap kernels search places main"
_NOTHING: dict[str, Any] = {"nodes": [], "scopes": [], "sources": [], "overlap": [], "kernels": [], "facts": []}


class Page:
    """Compile with the options that `watching` gives, and then ask for the `html`."""

    def __init__(self, version: str) -> None:
        self._version = version
        self._histories: dict[Module, History] = defaultdict(History)  # a compile may try its passes on a copy first
        self._emitted: tuple[Program, Context] | None = None
        self.module: Module | None = None  # the one that is being compiled, once a pass has seen it

    def watching(self, options: Options) -> dict[str, Any]:
        return {
            "after_pass": (*options.after_pass, self._note_pass),
            "thunk_passes": (*options.thunk_passes, self._note_thunks),
        }

    def _note_pass(self, module: Module, record: PassRecord) -> None:
        self.module = module
        self._histories[module].add(module, record)

    def _note_thunks(self, program: Program, context: Context) -> bool:
        self.module, self._emitted = context.module, (program, context)
        return False

    @property
    def is_complete(self) -> bool:
        return self._emitted is not None

    def html(self, profile: Profile | str) -> str:
        """`profile` is of the compile that was watched, or else says why there is none."""
        assert self.module and self._emitted
        module, (program, context) = self.module, self._emitted
        history, target = self._histories[module], context.target
        history.look(module)
        names = history.lineages.names(module)
        graph = Graph(module, program, history, names)
        seconds = {} if isinstance(profile, str) else {time.thunk: time.work.seconds for time in profile.thunks}
        data: dict[str, Any] = {
            "passes": history.describe(names),
            "memory": memory.describe(program, graph),
            "overlap": overlap.describe(module, history.orders_before_scheduling, context.options, graph),
            **kernels.describe(program, target, graph, seconds),
            **({"unmeasured": profile} if isinstance(profile, str) else {"profile": times.describe(profile, graph)}),
        }
        launched = sum(bool(kernel["nodes"]) for kernel in data["kernels"])
        facts = [
            f"{_counted(history.versions[0].instructions, 'instruction')} to {_counted(launched, 'kernel')}",
            target.cpu if target.is_gpu else f"{target.cpu}, {_counted(target.threads, 'thread')}",
            f"thunkwright {self._version}",
        ]
        return _filled({"name": module.name, "facts": facts, **data, **graph.describe()})

    def html_of_failure(self, problem: str) -> str:
        """The passes that ran before the compile failed."""
        assert self.module
        history = self._histories[self.module]
        passes = history.describe(history.lineages.names(None))
        return _filled(_NOTHING | {"name": self.module.name, "failure": problem, "passes": passes})


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _filled(data: dict[str, Any]) -> str:
    """The page's policy lets only its own script and style apply, and lets nothing be fetched."""
    script = '"use strict";\n' + "\n".join(_asset(f"{name}.js") for name in _SCRIPTS.split())
    style = _asset("page.css")
    data = data | {"digest": _digest(json.dumps(data["nodes"]))}  # tells a reload whether the program has changed
    return string.Template(_asset("page.html")).substitute(
        title=html.escape(data["name"]).encode("ascii", "xmlcharrefreplace").decode(),
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        script=script,
        style=style,
        script_hash=_digest(script),
        style_hash=_digest(style),
    )


def _asset(name: str) -> str:
    return (resources.files(__package__) / "web" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
