"""Runs the parallel jobs of OpenBLAS on our pool.

Its own threads hand each job to one worker and spin until that is done, so a worker that has lost its core stalls every
one of the hundreds of steps of a factorisation. In our pool, the caller takes a job that nobody has begun.

The jobs of one call may wait for each other, so there has to be a thread for each.
"""

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value
from thunkwright.ir.dtypes import S64
from thunkwright.runtime.core import pool, processor, threads
from thunkwright.runtime.core.language import Field, Procedure, Struct, as_int, call
from thunkwright.runtime.core.mutexes import holding

# Each job needs a slot in OpenBLAS's tables. Its own workers, which it still uses for LU, take theirs from the bottom.
SLOTS = 64
_NO_LAUNCHES = -(1 << 32)  # as the pool's count of launches, it keeps other callers from taking a worker away


class _Batch(Struct):
    do_job = Field()
    jobs = Field()
    job_bytes = Field()
    context = Field()


class _Start(Struct):
    """The argument of a thread that runs one job."""

    batch = Field()
    number = Field()
    thread = Field()


@Procedure
def run_blas_job(fn: Function, address: Value, number: Value) -> None:
    batch = _Batch(address)
    call(fn, batch.do_job, SLOTS - 1 - number, batch.jobs + number * batch.job_bytes, batch.context)


@Procedure
def start_blas_job(fn: Function, start: Value) -> None:
    run_blas_job(fn, _Start(start).batch, _Start(start).number)


def _run_on_new_threads(batch: _Batch, count: Value) -> None:
    fn = count.fn
    starts = fn.stack(S64, SLOTS * len(_Start.words)).address.to(S64)
    with fn.loop(1, count) as number:
        start = _Start.item(starts, number)
        start.batch, start.number = batch.address, number
        with fn.repeat() as stop_if:  # the system only refuses a thread for as long as it has too many
            made = call(fn, "pthread_create", start.address_of("thread"), 0, start_blas_job.address(fn), start.address)
            stop_if(as_int(made).eq(0))
    run_blas_job(fn, batch.address, 0)
    with fn.loop(1, count) as number:
        call(fn, "pthread_join", _Start.item(starts, number).thread, 0)


@Procedure
def run_blas_jobs(
    fn: Function, waits: Value, do_job: Value, count: Value, job_bytes: Value, jobs: Value, context: Value
) -> None:
    """An `openblas_threads_callback`."""
    shared, count = pool.pool_of(fn), as_int(count).to(S64)
    batch, job = _Batch.on_stack(fn), pool.Job.on_stack(fn)
    batch.do_job, batch.jobs, batch.job_bytes, batch.context = do_job, jobs, job_bytes, context
    job.kernel, job.arguments, job.float_mode = (
        run_blas_job.address(fn),
        batch.address,
        processor.float_mode(fn.target, False),
    )
    job.local, job.local_stride, job.run = 0, 0, 0
    with holding(shared.address_of("blas_slots")):
        team = pool.take_team(fn)
        has_workers = shared.launches.swap_if(0, _NO_LAUNCHES)
        with fn.when(has_workers & team.ne(0)):
            threads.share_out(fn, team, job.address, 0, threads.pack_deal(count, count, 0), 0)
        with fn.when(has_workers):
            shared.launches.add(-_NO_LAUNCHES)
        with fn.when(team.ne(0)):
            pool.release_team(fn, team)
        with fn.when(~has_workers | team.eq(0)):
            _run_on_new_threads(batch, count)
