"""Programs with collectives and scheduling annotations, as text."""

import random

import numpy as np

from thunkwright.ir import ops

SUM = "sum {\n  a = f32[] parameter(0)\n  b = f32[] parameter(1)\n  ROOT c = f32[] add(a, b)\n}\n"
DOT = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
REDUCE = "replica_groups={}, to_apply=sum"


def group(value):
    return f'frontend_attributes={{_scheduling_group_id="{value}"}}'


def program(body, devices=2, others=""):
    return f"HloModule m, replica_count={devices}\n{SUM}{others}\nENTRY main {{\n{body}\n}}"


def steps(computation):
    """The names of what takes time, in order."""
    free = ops.Parameter | ops.Constant | ops.Tuple | ops.GetTupleElement | ops.Bitcast
    return [instr.name for instr in computation.instructions if not isinstance(instr.op, free)]


def most_in_flight(computation, opcode=""):
    flying = most = 0
    for instr in computation.instructions:
        if instr.op.opcode.startswith(opcode):
            flying += isinstance(instr.op, ops.Start) - isinstance(instr.op, ops.Done)
            most = max(most, flying)
    return most


def whole_numbers(seed, devices, count, size):
    """Arguments for each device."""
    numbers = np.random.default_rng(seed)
    return [tuple(numbers.integers(-3, 4, (count, size, size)).astype(np.float32)) for _ in range(devices)]


class RandomProgram:
    """Square arrays of small whole numbers, so that sums are exact in any order.

    Groups are stretches of one valid order, so they have no gaps. The text is in another order.
    """

    PARAMETERS = 3

    def __init__(self, seed, length=25, devices=2, annotated=True, loops=True):
        self._chance = chance = random.Random(seed)
        self.devices, self.size = devices, devices * chance.choice([1, 4, 12, 24])
        self._shape, self._annotated = f"f32[{self.size},{self.size}]", annotated
        self._count, self._others = 0, ""
        names = [f"p{n}" for n in range(self.PARAMETERS)]
        lines = [f"{name} = {self._shape} parameter({n})" for n, name in enumerate(names)]
        lines += self._grow(names, length, loops)
        results = dict.fromkeys([names[-1], *chance.sample(names, min(len(names), 3 + length // 8))])
        lines.append(f"ROOT out = ({', '.join([self._shape] * len(results))}) tuple({', '.join(results)})")
        self.text = program("\n".join(lines), devices, self._others)

    def _grow(self, names, length, loops):
        chance, depth, blocks, mark = self._chance, dict.fromkeys(names, 0), [], ""
        for _ in range(length):
            self._count += 1
            if chance.random() < 0.3:
                value = f"{self._count}{chance.choice(['', ':1'])}"
                mark = f", {group(value)}" if self._annotated and chance.random() < 0.6 else ""
            name, x, y = f"v{self._count}", chance.choice(names[-8:]), chance.choice(names[-30:])
            lines = self._loop(name, x, y) if loops and chance.random() < 0.06 else self._step(name, x, y)
            depth[name] = max(depth[x], depth[y]) + chance.random()
            blocks.append((depth[name], [line + ("" if "constant(" in line else mark) for line in lines]))
            names.append(name)
        return [line for _, lines in sorted(blocks) for line in lines]

    def _step(self, name, x, y):
        chance, shape, n, devices = self._chance, self._shape, self.size, self.devices
        d, groups = chance.randrange(2), "replica_groups={}"
        part = f"f32[{n // devices},{n}]" if d == 0 else f"f32[{n},{n // devices}]"
        ring = ",".join(f"{{{i},{(i + 1) % devices}}}" for i in range(devices))
        t, u = f"{name}t", f"{name}u"
        lines = chance.choice(
            [
                [f"{t} = {shape} dot({x}, {y}), {DOT}"],
                [f"{t} = {shape} dot({x}, {y}), {DOT}"],
                [f"{t} = {shape} subtract({x}, {y})"],
                [f"{t} = {shape} transpose({x}), dimensions={{1,0}}"],
                [
                    f"{u} = f32[1,{n}] slice({y}), slice={{[0:1],[0:{n}]}}",
                    f"{name}i = s32[] constant({chance.randrange(n)})",
                    f"{t} = {shape} dynamic-update-slice({x}, {u}, {name}i, {name}i)",
                ],
                [f"{t} = {shape} all-reduce({x}), {REDUCE}"],
                [f"{u} = {shape} all-reduce-start({x}), {REDUCE}", f"{t} = {shape} all-reduce-done({u})"],
                [f"{t} = {shape} collective-permute({x}), source_target_pairs={{{ring}}}"],
                [f"{t} = {shape} all-to-all({x}), {groups}, dimensions={{{d}}}"],
                [
                    f"{u} = {part} reduce-scatter({x}), {REDUCE}, dimensions={{{d}}}",
                    f"{t} = {shape} all-gather({u}), {groups}, dimensions={{{d}}}",
                ],
            ]
        )
        if not any(word in lines[0] for word in ("dot", "subtract", "reduce")):
            return [*lines[:-1], lines[-1].replace(t, name, 1)]
        seven = [f"{name}k = f32[] constant(7)", f"{name}b = {shape} broadcast({name}k), dimensions={{}}"]
        return [*lines, *seven, f"{name} = {shape} remainder({t}, {name}b)"]

    def _loop(self, name, x, y):
        shape = self._shape
        state, names = f"(s32[], {shape}, {shape})", [f"{name}x", f"{name}y"]
        head = f"s = {state} parameter(0)\ni = s32[] get-tuple-element(s), index=0\n"
        lines = [f"{each} = {shape} get-tuple-element(s), index={n}" for n, each in enumerate(names, 1)]
        lines += [*self._grow(names, 6, False), "one = s32[] constant(1)", "j = s32[] add(i, one)"]
        lines.append(f"ROOT r = {state} tuple(j, {names[-1]}, {self._chance.choice(names)})")
        self._others += f"{name}_body {{\n{head}" + "\n".join(lines) + "\n}\n"
        turns = f"n = s32[] constant({self._chance.choice([1, 2, 5])})"
        self._others += f"{name}_test {{\n{head}{turns}\nROOT c = pred[] compare(i, n), direction=LT\n}}\n"
        return [
            f"{name}z = s32[] constant(0)",
            f"{name}s = {state} tuple({name}z, {x}, {y})",
            f"{name}w = {state} while({name}s), condition={name}_test, body={name}_body",
            f"{name} = {shape} get-tuple-element({name}w), index=1",
        ]
