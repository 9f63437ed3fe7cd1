"""Lets a block's local buffers share memory, so that the block needs less of the cache."""

from collections.abc import Sequence

from thunkwright.fusion.loops.nodes import BlockStage, Expr, KernelBuffer, Load, Matmul, Nest, Repeat, in_order


def _accesses(stage: BlockStage) -> tuple[list[Load], list[KernelBuffer]]:
    """What a stage loads, and the buffers that it writes."""
    if isinstance(stage, Repeat):
        inner = [_accesses(part) for part in stage.stages]
        return [x for loads, _ in inner for x in loads], [x for _, written in inner for x in written]
    roots: Sequence[Expr]
    if isinstance(stage, Matmul):
        roots, written = [stage.left, stage.right], [stage.result.buffer]
    elif isinstance(stage, Nest):
        roots, written = stage.roots, [store.buffer for store in stage.stores]
    else:
        roots, written = [stage.store.value, stage.initial], [stage.store.buffer]
    return [node for node in in_order(roots) if isinstance(node, Load)], written


def share_locals(stages: Sequence[BlockStage], least_bytes: int) -> None:
    """Give a buffer the name, and so the memory, of one that is dead or that it replaces element by element."""
    accesses = [_accesses(stage) for stage in stages]
    last_use = {
        buffer: number
        for number, (loads, written) in enumerate(accesses)
        for buffer in (*(load.buffer for load in loads), *written)
    }
    holders: dict[str, KernelBuffer] = {}
    seen: set[KernelBuffer] = set()
    for number, (stage, (loads, written)) in enumerate(zip(stages, accesses, strict=True)):
        for buffer in written:
            if buffer.space != "local" or buffer in seen or buffer.bytes < least_bytes:
                continue
            seen.add(buffer)
            for old in reversed(holders.values()):
                ends_here = last_use[old] == number and _replaces(stage, buffer, old, loads)
                if old.bytes == buffer.bytes and (last_use[old] < number or ends_here):
                    buffer.name = old.name
                    break
            holders[buffer.name] = buffer


def _replaces(stage: BlockStage, new: KernelBuffer, old: KernelBuffer, loads: list[Load]) -> bool:
    if not isinstance(stage, Nest) or stage.ordered or old.dtype.size != new.dtype.size:
        return False
    offsets = {store.offset for store in stage.stores if store.buffer is new}
    is_written = any(store.buffer is old for store in stage.stores)
    return not is_written and all(load.offset in offsets for load in loads if load.buffer is old)
