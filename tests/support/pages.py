"""Reads the data back out of a page, and checks what must hold of every one."""

import itertools
import json
import re

import thunkwright as tw
from thunkwright.fusion import reasons
from thunkwright.tools.explain import page_of

HOSTILE = "</script></title><!--<img src=x onerror=alert(1)>$style &amp; \u2028 \xe9"


def hostile_module():
    """It has markup wherever an input can put text, and something for every view."""
    module = tw.parse(f"""HloModule m, replica_count=2
    ENTRY main {{
      x = f32[64,64] parameter(0)
      y = f32[64,64] tanh(x), metadata={{op_name="{HOSTILE}" source_file="{HOSTILE}" source_line=1}}
      z = f32[128,64] all-gather(y), dimensions={{0}}, replica_groups={{}}, frontend_attributes={{a="{HOSTILE}"}}
      ROOT w = f32[128,64] sine(z)
    }}""")
    module.name = module.entry.name = module.entry.root.name = module.entry.parameters[0].name = HOSTILE
    return module


def data_of(html):
    [text] = re.findall(r'<script type="application/json" id="data">(.*?)</script>', html, re.DOTALL)
    return json.loads(text)


def explained(program, call=None, **options):
    return data_of(page_of(program, call, 0, options))


def texts(data):
    """Each pass, with the lines that it left."""
    lines = []
    for each in data["passes"]:
        after, place = [], 0
        for keep, drop, add in each["edits"]:
            after += lines[place : place + keep] + add
            place += keep + drop
        lines = after + lines[place:]
        yield each, lines


def edges(data):
    """By the names of the writer and the reader, outside fusions."""
    nodes = data["nodes"]
    readers = [nodes[number] for scope in data["scopes"] if "role" in scope for number in scope["nodes"]]
    return {(nodes[edge["from"]]["name"], x["name"]): edge for x in readers for edge in x.get("inputs", [])}


def ancestors(nodes, number):
    found, pending = set(), [number]
    while pending:
        fresh = {edge["from"] for edge in nodes[pending.pop()].get("inputs", [])} - found
        found |= fresh
        pending += fresh
    return found


def check_reason(data, reader, edge):
    """What is said of an edge must be true of the graph round it."""
    nodes, (apart, *stored) = data["nodes"], edge["why"]
    ends = nodes[edge["from"]], nodes[reader]
    stages = [kind for node in ends for kind in node.get("stages", [])]
    between = {nodes[n]["name"] for n in ancestors(nodes, reader) if edge["from"] in ancestors(nodes, n)}
    assert reasons.PATH_BETWEEN not in apart and "input" not in (node["kind"] for node in ends)
    if named := re.fullmatch(r"(\S+) has to run between them\.", apart):
        assert named[1] in between
    elif named := re.match(r"(\S+) is run by the (\S+) kernel", apart):
        assert any(x["name"] == named[1] and f" {named[2]}(" in x["text"] and "plan" not in x for x in ends)
        assert named[2] not in ("constant", "parameter", "add-dependency", "copy")
    elif reasons.PATH_CLOSED in apart or reasons.ORDERED_BETWEEN in apart:
        assert not between
    elif reasons.UPDATE_IN_PLACE in apart:
        assert {"update", "scatter"} & set(stages)
    for kind, reason in reasons.OWN_LOOPS.items():
        assert reason not in "".join(stored) or kind in ends[0]["stages"]


def check(data):
    for each, lines in texts(data):
        assert sum(line.startswith("  ") for line in lines) == each["instructions"]
        defined = set()
        for line in lines:
            assert "\udc00" not in line
            if not line.startswith("  "):
                defined.clear()
            else:
                name = line.split(" = ")[0].split()[-1]
                assert name not in defined, f"{name} is defined twice after {each['name']}"
                defined.add(name)

    final, nodes = {line.strip().removeprefix("ROOT ") for line in lines}, data["nodes"]
    assert all(node["text"] in final for node in nodes if len(node["text"]) < 2000)
    unrolled = any(each["name"] == "alternate_loop_buffers" and each["edits"] for each in data["passes"])
    for scope in data["scopes"]:
        for number in scope["nodes"]:
            for edge in nodes[number].get("inputs", []):
                assert edge["from"] < number and edge["from"] in scope["nodes"]
                if "why" in edge:
                    check_reason(data, number, edge)
                if "plan" in nodes[number] and "plan" in nodes[edge["from"]]:
                    assert unrolled or reasons.JOINED_LATER not in edge["why"][0], nodes[number]["name"]

    memory = data["memory"]
    for now, step in enumerate(memory["steps"]):
        live = sorted((x["offset"], x["size"]) for x in memory["buffers"] if x["first"] <= now <= x["last"])
        assert step["live"] == sum(size for _, size in live) <= memory["steps"][memory["peak"]]["live"]
        for (offset, size), (following, _) in itertools.pairwise([*live, (memory["totals"]["temp"], 0)]):
            assert offset + size <= following
    assert all(kernel["assembly"] for kernel in data["kernels"])
    launched = {number for kernel in data["kernels"] for number in kernel["nodes"]}
    assert all(number in launched for number in data["scopes"][0]["nodes"] if "plan" in nodes[number])
