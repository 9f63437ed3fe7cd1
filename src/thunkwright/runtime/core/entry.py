"""The CPython builtin through which a program is called: it checks arguments, makes results and starts the driver."""

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value, intrinsic, select
from thunkwright.ir.dtypes import S32
from thunkwright.runtime.core import blocks
from thunkwright.runtime.core.driver import DriverState, execute
from thunkwright.runtime.core.language import WORD, Field, Procedure, Struct, call, leave_if, memory, symbol

# The functions that we use from NumPy's table, by their position in it.
NUMPY_API = {"PyArray_Type": 2, "PyArray_NewFromDescr": 94, "PyArray_EquivTypes": 182, "PyArray_SetBaseObject": 282}
ALLOCATOR_SYMBOL = "thunkwright_allocator"  # holds the address of the capsule for `blocks.NUMPY_ALLOCATOR`

_C_CONTIGUOUS, _OWNS_DATA, _ALIGNED, _WRITEABLE = 0x1, 0x4, 0x100, 0x400
READABLE = _C_CONTIGUOUS | _ALIGNED
DONATABLE = READABLE | _WRITEABLE

# A slot is an offset from one of these bases. The parameters' leaves follow, and then the results'.
NO_BASE, SCRATCH_BASE, CONSTANT_BASE, FIRST_PARAMETER_BASE = range(4)
LEAVES_OFFSET = DriverState.size + FIRST_PARAMETER_BASE * WORD  # in the scratch block, of the bases of the leaves


class _Object(Struct):
    """The parts of a NumPy array that its ABI fixes."""

    type = Field(at=8)
    data = Field()  # in a NumPy scalar, the value itself is here
    rank = Field(dtype=S32)
    dims = Field()
    base = Field(at=48)
    descr = Field()
    flags = Field(dtype=S32)
    allocator = Field(at=88)


class _List(Struct):
    items = Field(at=24)


class Leaf(Struct):
    """An array among the parameters or the results."""

    descr = Field()
    rank = Field()
    dims = Field()
    bytes = Field()
    flags = Field()  # that an argument must have
    scalar_type = Field()  # that may stand for the argument, or null
    donor = Field()  # the parameter whose memory a result takes, or -1


class CallPlan(Struct):
    """What the entry knows about a program. A call's scratch block holds a `DriverState`, bases, slots and temps."""

    commands = Field()
    slots = Field()  # pairs of a base and an offset
    slot_count = Field()
    parameters = Field()
    parameter_count = Field()
    argument_count = Field()  # -1 if a parameter is a tuple
    by_address = Field()  # with donation, the parameters in the order in which their arguments last lay in memory
    results = Field()
    result_count = Field()
    returns_tuple = Field()
    constants = Field()
    scratch_bytes = Field()
    slots_offset = Field()
    local_end_offset = Field()
    local_stride = Field()
    threads = Field()
    float_mode = Field()
    check = Field()  # Python: from any arguments to a list of usable leaves
    nest = Field()  # Python, or null: from the tuple of leaves to nested tuples
    refuse = Field()  # Python: raises the error for a lack of memory


@Procedure
def bind_arguments(fn: Function, plan_address: Value, arguments: Value, addresses: Value) -> int:
    """Note the address of each argument. Zero if one is not exactly what its parameter takes."""
    plan = CallPlan(plan_address)
    parameters = plan.parameters
    with fn.loop(0, plan.parameter_count) as number:
        leaf, argument = Leaf.item(parameters, number), _Object(memory(arguments)[number])
        is_array = argument.type.eq(symbol(fn, "PyArray_Type"))
        with fn.when(~is_array, rare=True):
            leave_if(argument.type.ne(leaf.scalar_type))
            memory(addresses)[number] = argument.address + _Object.words["data"] * WORD
        with fn.when(is_array):
            rank, flags, dims, wanted = leaf.rank, leaf.flags, argument.dims, leaf.dims
            leave_if(argument.rank.ne(rank) | (argument.flags & flags).ne(flags))
            with fn.when(argument.descr.ne(leaf.descr), rare=True):
                leave_if((call(fn, "PyArray_EquivTypes", argument.descr, leaf.descr) & 0xFF).eq(0))
            with fn.loop(0, rank) as d:
                leave_if(memory(dims)[d].ne(memory(wanted)[d]))
            memory(addresses)[number] = argument.data
    return 1


@Procedure
def donations_overlap(fn: Function, plan_address: Value, addresses: Value) -> int:
    """Whether a donated argument shares memory with another. The order of the last call is nearly always sorted."""
    plan = CallPlan(plan_address)
    order, starts = memory(plan.by_address), memory(addresses)
    with fn.loop(1, plan.parameter_count) as unsorted:
        moving, place = order[unsorted], fn.variable(unsorted)
        with fn.repeat() as stop_if:
            stop_if(place.get().eq(0))
            before = order[place.get() - 1]
            stop_if(starts[before] <= starts[moving])
            order[place.get()] = before
            place.set(place.get() - 1)
        order[place.get()] = moving
    reach, donated_reach = fn.variable(fn.index(0)), fn.variable(fn.index(0))
    with fn.loop(0, plan.parameter_count) as position:
        leaf, start = Leaf.item(plan.parameters, order[position]), starts[order[position]]
        donated, end = leaf.flags.eq(DONATABLE), start + leaf.bytes
        leave_if(start < select(donated, reach.get(), donated_reach.get()), 1)
        reach.set(intrinsic("smax", reach.get(), end))
        donated_reach.set(select(donated, end, donated_reach.get()))
    return 0


def _array_over(leaf: Leaf, data: Value) -> _Object:
    fn = data.fn
    call(fn, "Py_IncRef", leaf.descr)
    ndarray = symbol(fn, "PyArray_Type")
    return _Object(call(fn, "PyArray_NewFromDescr", ndarray, leaf.descr, leaf.rank, leaf.dims, 0, data, DONATABLE, 0))


@Procedure
def array_owning(fn: Function, leaf: Value, block: Value) -> Value:
    """It takes over the caller's share of the block."""
    array = _array_over(Leaf(leaf), block)
    with fn.when(array.address.eq(0), rare=True):
        blocks.release(fn, block)
        fn.leave(array.address)
    allocator = memory(symbol(fn, ALLOCATOR_SYMBOL))[0]
    call(fn, "Py_IncRef", allocator)
    array.allocator = allocator
    array.flags |= _OWNS_DATA
    return array.address


@Procedure
def new_array(fn: Function, leaf: Value) -> Value:
    """An array that owns a block of the pool. Null, with MemoryError set, if there is no memory."""
    block = blocks.acquire(fn, Leaf(leaf).bytes)
    with fn.when(block.eq(0), rare=True):
        fn.leave(call(fn, "PyErr_NoMemory"))
    return array_owning(fn, leaf, block)


@Procedure
def share_block(fn: Function, leaf: Value, block: Value) -> Value:
    """An array that is one more owner of a block."""
    blocks.retain(fn, block)
    return array_owning(fn, leaf, block)


@Procedure
def take_block(fn: Function, address: Value) -> Value:
    """Become an owner of the block that a row-major array starts at. Null if it lies anywhere else."""
    array, owner = _Object(address), fn.variable(address)
    leave_if((array.flags & _C_CONTIGUOUS).eq(0))
    with fn.repeat() as stop_if:
        base = _Object(_Object(owner.get()).base)
        stop_if(base.address.eq(0))
        leave_if(base.type.ne(symbol(fn, "PyArray_Type")))
        owner.set(base.address)
    whole = _Object(owner.get())
    leave_if(whole.allocator.ne(memory(symbol(fn, ALLOCATOR_SYMBOL))[0]) | whole.data.ne(array.data))
    blocks.retain(fn, array.data)
    return array.data


@Procedure
def new_result(fn: Function, leaf_address: Value, arguments: Value) -> Value:
    leaf = Leaf(leaf_address)
    with fn.when(leaf.donor < 0):
        fn.leave(new_array(fn, leaf_address))
    donor = _Object(memory(arguments)[leaf.donor])
    view = _array_over(leaf, donor.data)
    with fn.when(view.address.ne(0)):
        call(fn, "Py_IncRef", donor.address)
        call(fn, "PyArray_SetBaseObject", view.address, donor.address)
    return view.address


def _refuse(plan: CallPlan) -> Value:
    fn = plan.address.fn
    call(fn, "PyErr_Clear")
    return call(fn, "PyObject_CallNoArgs", plan.refuse)


@Procedure
def prepare_run(fn: Function, plan_address: Value, scratch: Value) -> None:
    """Fill in the `DriverState` and the slots, once the leaves have their addresses."""
    plan, run, bases = CallPlan(plan_address), DriverState(scratch), memory(scratch + DriverState.size)
    bases[NO_BASE], bases[SCRATCH_BASE], bases[CONSTANT_BASE] = 0, scratch, plan.constants
    run.slots, run.local_end = scratch + plan.slots_offset, scratch + plan.local_end_offset
    run.local_stride, run.threads, run.float_mode = plan.local_stride, plan.threads, plan.float_mode
    run.number.store(0)
    run.stopped = 0
    run.failure.store(0)
    pairs, slots = memory(plan.slots), memory(run.slots)
    with fn.loop(0, plan.slot_count) as slot:
        slots[slot] = bases[pairs[2 * slot]] + pairs[2 * slot + 1]


@Procedure
def run_program(fn: Function, plan_address: Value, arguments: Value, scratch: Value) -> Value:
    """With the arguments bound: the tuple of the results' leaves, or null."""
    plan, addresses = CallPlan(plan_address), memory(scratch + LEAVES_OFFSET)
    results = call(fn, "PyTuple_New", plan.result_count)
    leave_if(results.eq(0))
    with fn.loop(0, plan.result_count) as number:
        array = new_result(fn, Leaf.item(plan.results, number).address, arguments)
        with fn.when(array.eq(0), rare=True):
            call(fn, "Py_DecRef", results)
            fn.leave(_refuse(plan))
        addresses[plan.parameter_count + number] = _Object(array).data
        call(fn, "PyTuple_SetItem", results, number, array)
    prepare_run(fn, plan_address, scratch)
    with fn.when(execute(fn, scratch, plan.commands).ne(0), rare=True):
        call(fn, "Py_DecRef", results)
        fn.leave(fn.index(0))
    return results


@Procedure
def bind_and_run(fn: Function, plan_address: Value, arguments: Value, count: Value, scratch: Value) -> Value:
    plan, addresses = CallPlan(plan_address), scratch + LEAVES_OFFSET
    with fn.when(count.eq(plan.argument_count)), fn.when(bind_arguments(fn, plan_address, arguments, addresses).ne(0)):
        overlap = fn.variable(fn.index(0))
        with fn.when(plan.by_address.ne(0)):
            overlap.set(donations_overlap(fn, plan_address, addresses))
        with fn.when(overlap.get().eq(0)):
            fn.leave(run_program(fn, plan_address, arguments, scratch))
    leaves = call(fn, "PyObject_Vectorcall", plan.check, arguments, count, 0)
    leave_if(leaves.eq(0))
    arrays = _List(leaves).items
    with fn.loop(0, plan.parameter_count) as number:
        memory(addresses)[number] = _Object(memory(arrays)[number]).data
    results = run_program(fn, plan_address, arrays, scratch)
    call(fn, "Py_DecRef", leaves)
    return results


@Procedure
def call_program(fn: Function, owner: Value, arguments: Value, count: Value) -> Value:
    """A METH_FASTCALL function. `owner` is a tuple that starts with the array which holds the plan."""
    plan = CallPlan(_Object(call(fn, "PyTuple_GetItem", owner, 0)).data)
    scratch = blocks.acquire(fn, plan.scratch_bytes)
    with fn.when(scratch.eq(0), rare=True):
        fn.leave(_refuse(plan))
    leaves = bind_and_run(fn, plan.address, arguments, count, scratch)
    blocks.release(fn, scratch)
    leave_if(leaves.eq(0))
    with fn.when(plan.nest.ne(0), rare=True):
        nested = call(fn, "PyObject_CallOneArg", plan.nest, leaves)
        call(fn, "Py_DecRef", leaves)
        fn.leave(nested)
    leave_if(plan.returns_tuple.ne(0), leaves)
    only = call(fn, "PyTuple_GetItem", leaves, 0)
    call(fn, "Py_IncRef", only)
    call(fn, "Py_DecRef", leaves)
    return only
