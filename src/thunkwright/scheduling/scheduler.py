"""The latency-hiding scheduler, as a pass."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence

from thunkwright.analysis.control_flow import control_flow_computations
from thunkwright.errors import OptionError
from thunkwright.ir import Computation, Instr, Module, ops
from thunkwright.options import Options, unknown
from thunkwright.passes import Context, Pass, register, set_metric
from thunkwright.scheduling.buffers.values import Values
from thunkwright.scheduling.costs import ANY, CostModel, is_done
from thunkwright.scheduling.memory import Budget, Uses
from thunkwright.scheduling.ordering import ListScheduler
from thunkwright.scheduling.profile import Profile, profile_key
from thunkwright.scheduling.units import contiguous, group_ids, with_chain

_KINDS = [name for name, op in ops.OPS.items() if issubclass(op, ops.Collective | ops.Transfer)]


@register
class LatencyHidingScheduler(Pass):
    """Moves work between starts and their dones. Side effects, starts among them, keep their order.

    A backend that has planned the fusions gives `scratch_bytes`: the memory that a module needs in its present order.
    """

    def __init__(self, scratch_bytes: Callable[[Module], int] | None = None) -> None:
        self._planned = scratch_bytes is not None
        self._scratch_bytes = scratch_bytes or _modelled_scratch_bytes

    def apply(self, module: Module, context: Context) -> bool:
        options, runs = context.options, set(control_flow_computations(module))
        given = {c: c.instructions for c in module.computations() if c in runs}  # callees first
        costs, limits = cost_model(given, options, self._planned), _limits(options)
        _predict(given, costs)
        before = costs.predictions[module.entry]
        bodies = {x.op.body for c in given for x in c.callers if isinstance(x.op, ops.While)}
        known: dict[Computation, Values] = {}
        plans = {
            c: _Plan(Values.cached(c, known), costs, limits, self._planned, c in bodies)
            for c, order in given.items()
            if not context.threads or c.execution_thread in context.threads
            if any(map(is_done, order)) or group_ids(order)
        }

        def reorder(slack: int | None) -> None:
            for computation in given:
                if computation in plans:
                    computation.reorder(plans[computation].order(slack))
                costs.predictions[computation] = costs.predict(computation.instructions)

        if options.memory_limit is None:
            reorder(None)
        elif not self._within(options.memory_limit, module, reorder):
            for computation, order in given.items():
                computation.reorder(order)
            _predict(given, costs)
            warnings.warn(f"{module.name} keeps its order, since no other was found within memory_limit", stacklevel=2)
        for when, prediction in ("before", before), ("after", costs.predictions[module.entry]):
            if any(record.end is None for record in module.pass_records):
                set_metric(module, f"exposed_ns_{when}", round(prediction.exposed * 1e9))
                set_metric(module, f"total_ns_{when}", round(prediction.seconds * 1e9))
        was_scheduled, module.is_scheduled = module.is_scheduled, True
        return not was_scheduled or any(computation.instructions != order for computation, order in given.items())

    def _within(self, limit: int, module: Module, reorder: Callable[[int], None]) -> bool:
        """The model of memory knows nothing of packing or of nested loops, so each result is measured."""
        slack = limit - self._scratch_bytes(module)
        if slack < 0:
            reorder(0)
            return True
        for allowed in dict.fromkeys([slack, slack // 2, slack // 4, 0]):
            reorder(allowed)
            if self._scratch_bytes(module) <= limit:
                return True
        return False


def cost_model(given: Mapping[Computation, Sequence[Instr]], options: Options, fusions_are_planned: bool) -> CostModel:
    dones = [x for order in given.values() for x in order if is_done(x) and isinstance(x.operands[0].op, ops.Start)]
    profile = Profile.load(options.latency_profile) if options.latency_profile else Profile({})
    missing = [key for key in map(profile_key, dones) if key not in profile.microseconds]
    if options.latency_profile and missing:
        problem = f"{options.latency_profile} lacks {len(missing)} of {len(dones)} collectives, such as {missing[0]}"
        warnings.warn(f"{problem}; record it again for this program", stacklevel=2)
    return CostModel(profile, dones, options.link_latency * 1e-6, fusions_are_planned)


class _Plan:
    """The units of one computation, and what orders them."""

    def __init__(
        self, values: Values, costs: CostModel, limits: Mapping[str, int], in_place: bool, is_loop_body: bool
    ) -> None:
        order = values.computation.instructions
        effects = [
            x for x in order if x.has_side_effect and not (is_done(x) and isinstance(x.operands[0].op, ops.Start))
        ]
        self._needs = with_chain(order, effects)
        self._units = contiguous(self._needs, group_ids(order))
        self._uses = Uses(values, self._units)
        self._edges = list(self._uses.read_before_overwritten(is_loop_body)) if in_place else []
        self._costs, self._limits = costs, limits

    def order(self, slack: int | None) -> list[Instr]:
        """`slack` is how many more bytes may be live than in the given order."""
        context = self._needs, self._costs, self._limits
        units = [ListScheduler([[x] for x in unit], *context).order() if unit[1:] else unit for unit in self._units]
        return ListScheduler(units, *context, self._edges).order(None if slack is None else Budget(self._uses, slack))


def _predict(orders: Mapping[Computation, Sequence[Instr]], costs: CostModel) -> None:
    for computation, order in orders.items():
        costs.predictions[computation] = costs.predict(order)


def _modelled_scratch_bytes(module: Module) -> int:
    known: dict[Computation, Values] = {}
    each = (Uses(Values.cached(c, known), [[x] for x in c.instructions]) for c in control_flow_computations(module))
    return max(int(uses.live_bytes().max()) for uses in each)


def _limits(options: Options) -> dict[str, int]:
    limits = {ANY: options.overlap_limit}
    for entry in options.resource_limits:
        if not (found := re.fullmatch(r"(.+):([1-9][0-9]{0,8})", entry)):
            raise OptionError(f"resource_limits cannot list {entry!r}", remedy="write KIND:N, as in all-reduce:1")
        if found[1] not in _KINDS:
            raise unknown("resource", found[1], _KINDS)
        limits[found[1]] = int(found[2])
    return limits
