"""The native half of the thread pool. `runtime.pool` describes the tables that it walks.

Each step is cut into chunks, and each thread owns a contiguous range of them, so that it keeps the same rows
from step to step. A thread that finishes its own takes from the others. A step ends when its chunks are
done, not when every thread has arrived, so a thread that is slow to wake delays nobody.
"""

from llvmlite import ir

from tensorkiln.runtime.pool import COUNTER_WORDS, WORKSPACE_BYTES, JobField, PoolField, StepField
from tensorkiln.targets.cpu.emit import I1, I8, I32, I64, POINTER, VOID, Function, Int, Integer, V, Variable

#: A pause takes some 20 to 50 ns. A waiting thread yields its core after the first number of them, and an
#: idle one sleeps after the second.
_PAUSES_BEFORE_YIELD = 2_000
_PAUSES_BEFORE_SLEEP = 10_000
#: A thread takes about one in this many of the chunks that are left in a range, so the last claims are small.
_CLAIMED_SHARE = 5

#: The arguments, the thread's workspace, the first task and the end task.
KERNEL_PARAMETERS = (POINTER, POINTER, I64, I64)


class _Native(Function):
    def word(self, table: V, number: Integer) -> V:
        return self.address(table, I64, int(number) if isinstance(number, int) else number)

    def read(self, table: V, number: Integer = 0) -> Int:
        return self.integer(self.b.load_atomic(self.word(table, number), "seq_cst", 8, typ=I64))

    def follow(self, table: V, number: Integer) -> V:
        return self.b.inttoptr(self.read(table, number).value, POINTER)

    def update(self, operation: str, table: V, number: Integer, value: Integer) -> Int:
        """Atomically; returns what was there before."""
        return self.integer(
            self.b.atomic_rmw(operation, self.word(table, number), self.integer(value).value, "seq_cst")
        )

    def pause(self) -> None:
        if self.module.triple.startswith("x86"):
            self.call("llvm.x86.sse2.pause", VOID)
        else:
            self.call("llvm.aarch64.hint", VOID, I32(1))

    def wait_for(self, table: V, number: Integer, expected: Integer) -> None:
        pauses = Variable(self, I64(0))
        with self.forever() as leave_if:
            leave_if(self.read(table, number).compare("==", expected))
            self.pause()
            pauses.set(self.b.add(pauses.get(), I64(1)))
            with self.b.if_then(self.integer(pauses.get()).compare(">", _PAUSES_BEFORE_YIELD)):
                self.call("sched_yield", I32)


def _work(module: V) -> V:
    """work(job, thread)"""
    f = _Native(module, "work", [POINTER, I64])
    f.function.linkage = "private"
    job, me = f.args[0], f.integer(f.args[1])
    threads = f.read(job, JobField.THREADS)
    workspace = f.address(f.follow(job, JobField.WORKSPACES), I8, me * WORKSPACE_BYTES)
    with f.loop(0, f.read(job, JobField.STEP_COUNT)) as number:
        f.store(I64(-1), workspace)
        step = f.word(f.follow(job, JobField.STEPS), number * len(StepField))
        done = f.word(f.follow(job, JobField.COUNTERS), number * (threads + 1) * COUNTER_WORDS)
        tasks, chunks = f.read(step, StepField.TASKS), f.read(step, StepField.CHUNKS)
        kernel = f.b.inttoptr(
            f.read(step, StepField.FUNCTION).value, ir.FunctionType(VOID, KERNEL_PARAMETERS).as_pointer()
        )
        # Each miss in another core's cache costs as much as a small chunk, so the next step's is taken early.
        f.prefetch(f.word(done, (threads + me + 2) * COUNTER_WORDS), to_write=True)
        turn = Variable(f, me.value)
        with f.forever() as stop_looking_if:
            owner = f.integer(turn.get()) % threads
            first, stop = ((chunks * n + threads - 1) // threads for n in (owner, owner + 1))
            cursor, finished = f.word(done, (owner + 1) * COUNTER_WORDS), Variable(f, I64(0))
            with f.forever() as leave_if:
                left = stop - first - f.read(cursor)
                leave_if(left.compare("<=", 0))
                wanted = left // _CLAIMED_SHARE + 1
                chunk = first + f.update("add", cursor, 0, wanted)
                leave_if(chunk.compare(">=", stop))
                end = (chunk + wanted).min(stop)
                span = ((tasks * n // chunks).value for n in (chunk, end))
                f.b.call(kernel, [f.follow(step, StepField.ARGUMENTS), workspace, *span])
                finished.set((end - chunk + f.integer(finished.get())).value)
            count = f.integer(finished.get())
            with f.b.if_then(count.compare(">", 0)):
                stop_looking_if((f.update("add", done, 0, count) + count).compare("==", chunks))
            turn.set(f.b.add(turn.get(), I64(1)))
            stop_looking_if(f.integer(turn.get()).compare("==", me + threads))
        f.wait_for(done, 0, chunks)
    f.b.ret_void()
    return f.function


def _worker(module: V, work: V) -> None:
    """tensorkiln_worker(pool), the body of each thread."""
    f = _Native(module, "tensorkiln_worker", [POINTER], POINTER)
    (pool,) = f.args
    me, seen = f.update("add", pool, PoolField.STARTED, 1) + 1, Variable(f, I64(0))
    mutex, condition = f.word(pool, PoolField.MUTEX), f.word(pool, PoolField.CONDITION)

    def has_news() -> V:
        return f.read(pool, PoolField.GENERATION).compare("!=", f.integer(seen.get()))

    with f.forever():
        pauses = Variable(f, I64(0))
        with f.forever() as leave_if:
            leave_if(has_news())
            f.pause()
            pauses.set(f.b.add(pauses.get(), I64(1)))
            with f.b.if_then(f.integer(pauses.get()).compare(">", _PAUSES_BEFORE_SLEEP)):
                f.call("pthread_mutex_lock", I32, mutex)
                f.update("add", pool, PoolField.SLEEPING, 1)
                with f.b.if_then(f.b.not_(has_news())):
                    f.call("pthread_cond_wait", I32, condition, mutex)
                f.update("sub", pool, PoolField.SLEEPING, 1)
                f.call("pthread_mutex_unlock", I32, mutex)
        seen.set(f.read(pool, PoolField.GENERATION).value)
        # Announcing first and looking second means that the caller cannot free a job which is in use.
        f.update("add", pool, PoolField.ACTIVE, 1)
        job = f.read(pool, PoolField.JOB)
        with f.b.if_then(job.compare("!=", 0)):
            f.b.call(work, [f.b.inttoptr(job.value, POINTER), me.value])
        f.update("sub", pool, PoolField.ACTIVE, 1)
    f.b.unreachable()


def _run(module: V, work: V) -> None:
    """tensorkiln_run(pool, job). A caller who finds the pool busy does the whole job alone."""
    f = _Native(module, "tensorkiln_run", [POINTER, POINTER])
    pool, job = f.args
    threads = f.read(job, JobField.THREADS)
    nbytes = f.read(job, JobField.STEP_COUNT) * (threads + 1) * (8 * COUNTER_WORDS)
    f.call("llvm.memset.p0.i64", VOID, f.follow(job, JobField.COUNTERS), I8(0), nbytes.value, I1(0))
    shared = Variable(f, I1(0))
    with f.b.if_then(threads.compare(">", 1)):
        shared.set(f.update("xchg", pool, PoolField.BUSY, 1).compare("==", 0))
    with f.b.if_then(shared.get()):
        f.update("xchg", pool, PoolField.JOB, f.integer(f.b.ptrtoint(job, I64)))
        f.update("add", pool, PoolField.GENERATION, 1)
        with f.b.if_then(f.read(pool, PoolField.SLEEPING).compare(">", 0)):
            f.call("pthread_mutex_lock", I32, f.word(pool, PoolField.MUTEX))
            f.call("pthread_mutex_unlock", I32, f.word(pool, PoolField.MUTEX))
            f.call("pthread_cond_broadcast", I32, f.word(pool, PoolField.CONDITION))
    f.b.call(work, [job, I64(0)])
    with f.b.if_then(shared.get()):
        f.update("xchg", pool, PoolField.JOB, 0)
        f.wait_for(pool, PoolField.ACTIVE, 0)
        f.update("xchg", pool, PoolField.BUSY, 0)
    f.b.ret_void()


def emit_driver(module: V) -> None:
    work = _work(module)
    _worker(module, work)
    _run(module, work)
