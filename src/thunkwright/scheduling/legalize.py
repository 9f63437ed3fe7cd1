"""The passes that check scheduling annotations, and bring them into a form that a scheduler can keep."""

import collections
import contextlib
import sys
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from thunkwright.errors import Error, OptionError
from thunkwright.ir import Computation, Instr, Module, ops
from thunkwright.passes import Context, Pass, register
from thunkwright.scheduling import gaps
from thunkwright.scheduling.annotations import (
    NOOP,
    Annotation,
    Groups,
    annotate,
    annotation_of,
    frontend_attribute,
    groups_of,
    parse,
)

Predicate = Callable[[Instr], bool] | str  # as text: always, never or opcodes:a,b
Index = dict[Computation, Groups]

_WITH_OWN_PAIR = ("all-gather", "all-reduce", "collective-permute")
_STARTS = frozenset(f"{name}-start" for name in (*_WITH_OWN_PAIR, "async"))
_DONES = frozenset(f"{name}-done" for name in (*_WITH_OWN_PAIR, "async"))
_ASYNC = _STARTS | _DONES | {"send", "recv", "send-done", "recv-done"}


@register
@dataclass(frozen=True)
class LegalizeSchedulingAnnotations(Pass):
    """Filters annotations, lifts them out of fusions, and finds or fills the gaps in groups."""

    keep_sync_annotation: Predicate = "always"
    keep_trivial_sync_annotation: Predicate = "always"
    propagate_annotation: bool = False
    check_start_done_annotation_consistency: bool = True
    remove_loop_iteration_annotation_only: bool = False
    run_verification: bool = False
    keep_start_annotation: bool = True
    deannotate_unsupported_groups: bool = False
    check_gap_only: bool = False
    check_non_mitigatable_gap_only: bool = False
    skip_opt_barriers: bool = False
    debug_str: str = ""  # if set, each run prints it with the other fields

    def __post_init__(self) -> None:
        for name in ("keep_sync_annotation", "keep_trivial_sync_annotation"):
            value = getattr(self, name)
            if not callable(value) and value not in ("always", "never") and not str(value).startswith("opcodes:"):
                raise OptionError(f"{name} cannot be {value!r}", remedy="give always, never or opcodes:a,b")

    def log_config(self) -> None:
        print(self, file=sys.stderr)

    def apply(self, module: Module, context: Context) -> bool:
        if self.debug_str:
            self.log_config()
        before = [(instr, instr.attributes) for instr in module.instructions()]
        self._run(module, context.threads)
        return any(instr.attributes != attributes for instr, attributes in before)

    def _run(self, module: Module, threads: Collection[str]) -> None:
        everywhere, selected = _outside_fusions(module), _outside_fusions(module, threads)
        if self.check_gap_only:
            self._check_gaps(_index(selected))
            return
        if self.run_verification:
            for computation in everywhere:
                self._verify(computation)
        annotated = [x for c in everywhere for x in c.instructions if frontend_attribute(x) is not None]
        if self.remove_loop_iteration_annotation_only:
            _remove_iterations(annotated)
            return
        for instr in annotated:
            if frontend_attribute(instr) == NOOP or not self._keeps(instr):
                annotate(instr, None)
        index = _index(selected)
        for fusion in (x for c in selected for x in c.callers if isinstance(x.op, ops.Fusion)):
            if annotation_of(fusion) is None and _accepts(self.keep_sync_annotation, fusion):
                _lift(fusion)
        for groups in index.values() if self.check_start_done_annotation_consistency else ():
            _check_starts(groups)
        for groups in index.values():
            self._remove_trivial(groups)
        if not self.propagate_annotation:
            self._check_gaps(index)
            return
        for computation, groups in index.items():
            propagate(computation, groups, dry_run=self.check_non_mitigatable_gap_only)

    def _keeps(self, instr: Instr) -> bool:
        opcode = _opcode(instr)
        is_async = opcode in _ASYNC and (self.keep_start_annotation or opcode != "async-start")
        return is_async or _accepts(self.keep_sync_annotation, instr)

    def _verify(self, computation: Computation) -> None:
        groups: Groups = {}
        for instr in (order := computation.instructions):
            text = frontend_attribute(instr)
            if text is not None and (_opcode(instr) in _WITH_OWN_PAIR or self._keeps(instr)):
                with contextlib.suppress(ValueError):  # a later step reports what is malformed, unless it is erased
                    if (annotation := parse(text)) is not None:
                        groups.setdefault(annotation, []).append(instr)
        if pair := gaps.interleaved_pair(order, groups):
            raise Error(
                f'scheduling groups "{pair[0]}" and "{pair[1]}" each depend on the other, so neither can go first',
                location=groups[pair[1]][0].location,
                remedy="give the two one id, or split one of them",
                cause="cycle",
            )

    def _remove_trivial(self, groups: Groups) -> None:
        sizes = collections.Counter(annotation.group for annotation, members in groups.items() for _ in members)
        for annotation, [member, *_] in groups.items():
            alone = annotation.group is not None and sizes[annotation.group] == 1
            if alone and not _accepts(self.keep_trivial_sync_annotation, member):
                annotate(member, None)

    def _check_gaps(self, index: Index) -> None:
        broken: dict[Annotation, None] = {}
        for computation, groups in index.items():
            for annotation, fill in gaps.fills(computation.instructions, groups).items():
                if path := gaps.gap_path(groups[annotation], fill, self.skip_opt_barriers):
                    if not self.deannotate_unsupported_groups:
                        raise gaps.gap_error(annotation, path, self._ways_out())
                    broken[annotation] = None
        for groups in index.values():
            for annotation in broken:
                for member in groups.get(annotation, ()):
                    annotate(member, None)

    def _ways_out(self) -> str:
        return "propagate_annotation=true to fill gaps, or deannotate_unsupported_groups=true to dissolve such groups"


@register
class CheckNoDataDependencyInSchedulingAnnotations(Pass):
    """Fails if an instruction reads another with the same group id. It suits modules with no start/done pairs yet."""

    def apply(self, module: Module, context: Context) -> bool:
        for groups in _index(_outside_fusions(module, context.threads)).values():
            ids = {x: key.group for key, members in groups.items() for x in members if key.group is not None}
            for instr, group in ids.items():
                if operand := next((x for x in instr.operands if ids.get(x) == group), None):
                    raise Error(
                        f"{instr.name} reads {operand.name}, so the two cannot overlap in scheduling group {group}"
                        f"\n    {operand}\n    {instr}",
                        location=instr.location,
                        remedy="take one of them out of the group",
                        cause="direct-dependency",
                    )
        return False


def propagate(computation: Computation, groups: Groups, dry_run: bool = False) -> None:
    """Annotate whatever lies between two members of a group."""
    found = gaps.fills(computation.instructions, groups)
    for annotation in sorted(found, key=lambda key: [(part is not None, part or 0) for part in key]):
        for instr in found[annotation]:
            if (present := annotation_of(instr)) is not None:
                raise Error(
                    f'{instr.name} lies in a gap of scheduling group "{annotation}", but is annotated "{present}"',
                    location=instr.location,
                    remedy=f"give the two groups one id, or take the members on one side of {instr.name} out",
                    cause="propagation-conflict",
                )
        for instr in () if dry_run else found[annotation]:
            annotate(instr, annotation)


def _written_opcode(instr: Instr) -> str:
    return instr.op.name if isinstance(instr.op, ops.Uninterpreted) else instr.op.opcode


def _opcode(instr: Instr) -> str:
    """Sees through the short spellings of `async-start` and its kin, such as `all-to-all-start`."""
    opcode = _written_opcode(instr)
    stem, _, phase = opcode.rpartition("-")
    has_own = stem in (*_WITH_OWN_PAIR, "copy", "send", "recv")
    return f"async-{phase}" if phase in ("start", "update", "done") and not has_own else opcode


def _accepts(predicate: Predicate, instr: Instr) -> bool:
    if callable(predicate):
        return predicate(instr)
    listed = predicate.partition(":")[2].replace(",", " ").split()
    return predicate == "always" or _opcode(instr) in listed or _written_opcode(instr) in listed


def _outside_fusions(module: Module, threads: Collection[str] = ()) -> list[Computation]:
    bodies = {x.op.calls for c in module.computations() for x in c.callers if isinstance(x.op, ops.Fusion)}
    return [computation for computation in module.computations(threads) if computation not in bodies]


def _index(computations: Iterable[Computation]) -> Index:
    return {c: groups for c in computations if (groups := groups_of(c.instructions))}


def _remove_iterations(instrs: Iterable[Instr]) -> None:
    for instr in instrs:
        if (annotation := annotation_of(instr)) is not None and annotation.iteration is not None:
            annotate(instr, None if annotation.group is None else Annotation(annotation.group))


def _lift(fusion: Instr) -> None:
    inner = list(groups_of(fusion.op.called[0].instructions))
    if len(inner) > 1:
        raise Error(
            f'the fusion {fusion.name} holds members of two scheduling groups, "{inner[0]}" and "{inner[1]}"',
            location=fusion.location,
            remedy="annotate the fusion itself, which then decides, or split it",
            cause="fusion-conflict",
        )
    if inner:
        annotate(fusion, inner[0])


def _check_starts(groups: Groups) -> None:
    for annotation, members in groups.items():
        for done in members:
            if _opcode(done) in _DONES and annotation_of(start := done.operands[0]) != annotation:
                raise Error(
                    f'{done.name} is in scheduling group "{annotation}", but its start, {start.name}, is not',
                    location=start.location,
                    remedy="give both the same annotation",
                    cause="start-done-mismatch",
                )
