"""The native half of the thread pool. `runtime.pool` describes the tables that it walks.

Each step is cut into chunks, and each thread owns a contiguous range of them, so that it keeps the same rows
from step to step. A thread that finishes its own takes from the others. A step ends when its chunks are
done, not when every thread has arrived, so a thread that is slow to wake delays nobody.

On a shared core, the system would stop a thread in the middle of a chunk, and all would wait for it. So each
offers its core between chunks, just before its time is up. On a core of its own that costs one system call.
"""

from llvmlite import ir

from tensorkiln.runtime.pool import COUNTER_WORDS, WORKSPACE_BYTES, JobField, PoolField, StepField, TurnField
from tensorkiln.targets.cpu.emit import I1, I8, I32, I64, POINTER, VOID, Function, Int, Integer, V, Variable

#: A pause takes some 20 to 50 ns. A waiting thread yields its core after the first number of them, and an
#: idle one sleeps after the second.
_PAUSES_BEFORE_YIELD = 2_000
_PAUSES_BEFORE_SLEEP = 10_000
#: A thread takes about one in this many of the chunks that are left in a range, so the last claims are small.
_CLAIMED_SHARE = 5
#: In nanoseconds. Linux gives a thread at least 1.4 ms where there are several cores.
_TURN = 10**6
#: The clock is read after this much work, which takes 20 to 100 us.
_WORK_UNTIMED = 2 * 10**7
_MONOTONIC, _MASK_WORDS = 1, 16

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

    def now(self) -> Int:
        clock = self.stack(I64, 2)
        self.call("clock_gettime", I32, I32(_MONOTONIC), clock)
        return self.read(clock) * 10**9 + self.read(clock, 1)

    def core(self) -> Int:
        return self.integer(self.b.zext(self.call("sched_getcpu", I32), I64))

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


def _leave_core(f: _Native, core: Int) -> None:
    """Moves this thread to another that it may use. Two threads on one core look balanced beside a busy one."""
    mask, size = f.stack(I64, _MASK_WORDS), I64(8 * _MASK_WORDS)
    with f.b.if_then(f.b.icmp_signed("==", f.call("sched_getaffinity", I32, I32(0), size, mask), I32(0))):
        word, bit = core // 64 % _MASK_WORDS, f.b.shl(I64(1), (core % 64).value)
        allowed = f.update("and", mask, word, f.integer(f.b.not_(bit)))
        f.call("sched_setaffinity", I32, I32(0), size, mask)
        f.update("xchg", mask, word, allowed)
        f.call("sched_setaffinity", I32, I32(0), size, mask)


def _offer_core(module: V) -> V:
    """offer_core(pool, turn, thread), if its turn is over. True if the job has ended meanwhile, and may be gone."""
    f = _Native(module, "offer_core", [POINTER, POINTER, I64], I1)
    f.function.linkage = "private"
    pool, turn, me = f.args[0], f.args[1], f.integer(f.args[2])
    now = f.now()
    # After a sleep, or after waiting for the core, a turn has just begun.
    with f.b.if_then((now - f.update("xchg", turn, TurnField.LOOKED, now)).compare(">", _TURN)):
        f.update("xchg", turn, TurnField.BEGAN, now)
    core, is_worker = f.core(), me.compare(">", 0)
    with f.b.if_then(f.b.and_(is_worker, core.compare("==", f.read(pool, PoolField.CALLERS_CORE)))):
        _leave_core(f, core)
    with f.b.if_then((now - f.read(turn, TurnField.BEGAN)).compare("<", _TURN)):
        f.b.ret(I1(0))
    # A worker steps out of the job, so that the caller need not wait for it at the end.
    f.update("sub", pool, PoolField.ACTIVE, me.min(1))
    f.call("sched_yield", I32)
    f.update("add", pool, PoolField.ACTIVE, me.min(1))
    f.update("xchg", turn, TurnField.BEGAN, f.now())
    with f.b.if_then(f.b.not_(is_worker)):
        f.update("xchg", pool, PoolField.CALLERS_CORE, f.core())
    f.b.ret(f.read(pool, PoolField.ENDED).compare("!=", f.read(turn, TurnField.ENDED)))
    return f.function


def _work(module: V) -> V:
    """work(pool, job, thread, turn). One that works alone has no turn."""
    offer_core, f = _offer_core(module), _Native(module, "work", [POINTER, POINTER, I64, POINTER])
    f.function.linkage = "private"
    pool, job, me, turn = f.args[0], f.args[1], f.integer(f.args[2]), f.args[3]
    has_company, untimed = f.integer(f.b.ptrtoint(turn, I64)).compare("!=", 0), Variable(f, I64(0))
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
        visited = Variable(f, me.value)
        with f.forever() as stop_looking_if:
            owner = f.integer(visited.get()) % threads
            first, stop = ((chunks * n + threads - 1) // threads for n in (owner, owner + 1))
            cursor, finished = f.word(done, (owner + 1) * COUNTER_WORDS), Variable(f, I64(0))
            with f.forever() as leave_if:
                with f.b.if_then(f.b.and_(has_company, f.integer(untimed.get()).compare(">", _WORK_UNTIMED))):
                    untimed.set(I64(0))
                    with f.b.if_then(f.integer(finished.get()).compare(">", 0)):
                        f.update("add", done, 0, f.integer(finished.get()))
                    finished.set(I64(0))
                    with f.b.if_then(f.b.call(offer_core, [pool, turn, me.value])):
                        f.b.ret_void()
                left = stop - first - f.read(cursor)
                leave_if(left.compare("<=", 0))
                wanted = left // _CLAIMED_SHARE + 1
                chunk = first + f.update("add", cursor, 0, wanted)
                leave_if(chunk.compare(">=", stop))
                end = (chunk + wanted).min(stop)
                span = ((tasks * n // chunks).value for n in (chunk, end))
                f.b.call(kernel, [f.follow(step, StepField.ARGUMENTS), workspace, *span])
                finished.set((end - chunk + f.integer(finished.get())).value)
                untimed.set(
                    ((end - chunk) * f.read(step, StepField.CHUNK_WORK) + f.integer(untimed.get())).value
                )
            count = f.integer(finished.get())
            with f.b.if_then(count.compare(">", 0)):
                f.update("add", done, 0, count)
            # A look at each other cursor is a miss in the cache, and the next step may have begun meanwhile.
            stop_looking_if(f.read(done).compare("==", chunks))
            visited.set(f.b.add(visited.get(), I64(1)))
            stop_looking_if(f.integer(visited.get()).compare("==", me + threads))
        f.wait_for(done, 0, chunks)
    f.b.ret_void()
    return f.function


def _worker(module: V, work: V) -> None:
    """tensorkiln_worker(pool), the body of each thread."""
    f = _Native(module, "tensorkiln_worker", [POINTER], POINTER)
    (pool,) = f.args
    me, seen = f.update("add", pool, PoolField.STARTED, 1) + 1, Variable(f, I64(0))
    mutex, condition = f.word(pool, PoolField.MUTEX), f.word(pool, PoolField.CONDITION)
    turn = f.stack(I64, len(TurnField))
    f.store(ir.Constant(ir.VectorType(I64, len(TurnField)), None), turn)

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
        f.update("xchg", turn, TurnField.ENDED, f.read(pool, PoolField.ENDED))
        job = f.read(pool, PoolField.JOB)
        with f.b.if_then(job.compare("!=", 0)):
            f.b.call(work, [pool, f.b.inttoptr(job.value, POINTER), me.value, turn])
        f.update("sub", pool, PoolField.ACTIVE, 1)
    f.b.unreachable()


def _run(module: V, work: V) -> None:
    """tensorkiln_run(pool, job). A caller who finds the pool busy does the whole job alone."""
    f = _Native(module, "tensorkiln_run", [POINTER, POINTER])
    pool, job = f.args
    threads = f.read(job, JobField.THREADS)
    nbytes = f.read(job, JobField.STEP_COUNT) * (threads + 1) * (8 * COUNTER_WORDS)
    f.call("llvm.memset.p0.i64", VOID, f.follow(job, JobField.COUNTERS), I8(0), nbytes.value, I1(0))
    shared, turn = Variable(f, I1(0)), f.word(pool, PoolField.CALLERS_TURN)
    with f.b.if_then(threads.compare(">", 1)):
        shared.set(f.update("xchg", pool, PoolField.BUSY, 1).compare("==", 0))
    with f.b.if_then(shared.get()):
        f.update("xchg", turn, TurnField.ENDED, f.read(pool, PoolField.ENDED))
        f.update("xchg", pool, PoolField.CALLERS_CORE, f.core())
        f.update("xchg", pool, PoolField.JOB, f.integer(f.b.ptrtoint(job, I64)))
        f.update("add", pool, PoolField.GENERATION, 1)
        with f.b.if_then(f.read(pool, PoolField.SLEEPING).compare(">", 0)):
            f.call("pthread_mutex_lock", I32, f.word(pool, PoolField.MUTEX))
            f.call("pthread_mutex_unlock", I32, f.word(pool, PoolField.MUTEX))
            f.call("pthread_cond_broadcast", I32, f.word(pool, PoolField.CONDITION))
    f.b.call(work, [pool, job, I64(0), f.b.select(shared.get(), turn, POINTER(None))])
    with f.b.if_then(shared.get()):
        f.update("xchg", pool, PoolField.JOB, 0)
        f.update("add", pool, PoolField.ENDED, 1)
        f.wait_for(pool, PoolField.ACTIVE, 0)
        f.update("xchg", pool, PoolField.BUSY, 0)
    f.b.ret_void()


def emit_driver(module: V) -> None:
    work = _work(module)
    _worker(module, work)
    _run(module, work)
