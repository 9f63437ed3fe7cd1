"""Timelines of compute and communication, played through the scheduler's own model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from thunkwright.debugging.report.graph import Graph
from thunkwright.ir import Computation, Instr, Module, ops
from thunkwright.options import Options
from thunkwright.scheduling.costs import Clock, CostModel, is_done, is_start
from thunkwright.scheduling.scheduler import cost_model

Orders = Mapping[Computation, Sequence[Instr]]


def describe(module: Module, before: Orders, options: Options, graph: Graph) -> list[dict[str, Any]]:
    """One entry for each computation that communicates. `before` is empty if the scheduler has not run."""
    orders = {each: each.instructions for each in module.computations() if each in graph.roles}  # callees first
    shown = [each for each in graph.roles if any(is_start(x) or isinstance(x.op, ops.Collective) for x in orders[each])]
    if not shown:
        return []
    costs = cost_model(orders, options, fusions_are_planned=True)
    earlier = _played({each: before[each] for each in orders}, costs, graph) if before else {}
    final = _played(orders, costs, graph)
    return [
        {
            "name": graph.names[each],
            "role": graph.roles[each],
            "collectives": sorted(final[each].pop("collectives"), key=lambda row: -row["waited"]),
            "before": earlier.get(each),
            "after": final[each],
        }
        for each in shown
    ]


def _played(orders: Orders, costs: CostModel, graph: Graph) -> dict[Computation, dict[str, Any]]:
    timelines = {}
    for computation, order in orders.items():
        timelines[computation] = _timeline(order, costs, graph)
        costs.predictions[computation] = costs.predict(order)
    return timelines


def _timeline(order: Sequence[Instr], costs: CostModel, graph: Graph) -> dict[str, Any]:
    clock, compute, collectives = Clock(costs), [], []
    began: dict[Instr, float] = {}
    flights: list[tuple[float, float, int | None, str]] = []
    times, computed = [0.0], [0.0]  # how long the device has computed by each time
    for instr in order:
        now = began[instr] = clock.now
        arrival = clock.arrival(instr) if is_done(instr) else None
        clock.run(instr)
        start = instr.operands[0] if is_done(instr) else instr
        waits = start in began and (is_done(instr) or isinstance(instr.op, ops.Collective))
        if clock.now > now:
            times.append(clock.now)
            computed.append(clock.now - clock.exposed)
            label = f"waiting for {graph.names[start]}" if waits else graph.names[instr]
            compute.append((now, clock.now, graph.number(instr), label, "idle" if waits else None))
        if waits:
            end, node = clock.now if arrival is None else arrival, graph.number(start)
            flights.append((began[start], end, node, graph.names[start]))
            flight = end - began[start]
            collectives.append({"node": node, "bytes": instr.shape.bytes, "flight": flight, "waited": clock.now - now})
    at_ends = np.interp([span[:2] for span in flights], times, computed).tolist()
    for transfer, (by_start, by_end) in zip(collectives, at_ends, strict=True):
        transfer["hidden"] = max(
            by_end - by_start, 0
        )  # not the time that the device spent waiting for another transfer
    rows: list[list[Any]] = []
    for span in sorted(flights, key=lambda span: span[0]):
        if (row := next((row for row in rows if row[-1][1] <= span[0]), None)) is None:
            rows.append(row := [])
        row.append(span)
    lanes = [{"name": "compute", "spans": compute}]
    lanes += [{"name": "" if number else "in flight", "spans": row} for number, row in enumerate(rows)]
    return {"seconds": clock.now, "exposed": clock.exposed, "lanes": lanes, "collectives": collectives}
