"""The Gluon kernels for products on Hopper. They take hooks as the Triton kernels do, and lay out their own memory.

Each operand has a ring of stages in shared memory. The weights start into theirs before the kernel waits for the
one before it. A tile's columns are one or two panels, each a power of two wide.
"""

from typing import TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from tensorkiln.targets.cuda.kernels import begin

Ring: TypeAlias = gl.shared_memory_descriptor

# Layouts


@gluon.constexpr_function
def _in_runs(length: int, run: int, warps: int) -> gl.BlockedLayout:
    """Each thread has `run` neighbouring elements of a row."""
    across = min(length // run, 32)
    return gl.BlockedLayout([1, run], [32 // across, across], [warps, 1], [1, 0])


@gluon.constexpr_function
def _summing(columns: int, bits: int, warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 256 // bits])


@gluon.constexpr_function
def _columns_first(layout: gl.DistributedLinearLayout) -> gl.DistributedLinearLayout:
    """The same, with a thread's registers in the order that lets it store several at once."""
    return gl.DistributedLinearLayout(
        sorted(layout.reg_bases), layout.lane_bases, layout.warp_bases, [], layout.shape
    )


@gluon.jit
def _opaque(count: gl.constexpr) -> gl.tensor:
    """A loop of unknown length is not unrolled, which keeps the code short and quick to compile."""
    return count + gl.program_id(2)


@gluon.jit
def _ring(STAGES: gl.constexpr, ROWS: gl.constexpr, G: gl.constexpr) -> Ring:
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, G.k], G.operands)
    return gl.allocate_shared_memory(G.operands, [STAGES, ROWS, G.k], layout)


@gluon.jit
def _rings(G: gl.constexpr) -> gl.tuple:
    b = ()
    for panel in gl.static_range(len(G.widths)):
        b += (_ring(G.b_stages, G.widths[panel], G),)
    return _ring(G.a_stages, G.m, G), b


@gluon.jit
def _zeros(WIDTH: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    """The instruction needs 64 rows. With fewer, the weights are its rows, and the sums are transposed."""
    shape: gl.constexpr = [WIDTH, G.m] if G.m < 64 else [G.m, WIDTH]
    return gl.zeros(shape, G.sums, _summing(shape[1], G.operands.primitive_bitwidth, G.warps))


@gluon.jit
def _shuffled(n: gl.tensor, PAIRS: gl.constexpr) -> gl.tensor:
    """A thread sums two of every eight columns. Loaded in this order, PAIRS of those pairs are neighbours."""
    return n // (8 * PAIRS) * (8 * PAIRS) + n // 2 % 4 * (2 * PAIRS) + n // 8 % PAIRS * 2 + n % 2


@gluon.jit
def _arranged(sums: gl.tensor, PAIRS: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    """As [m, n]. Undoing the shuffle moves nothing, so the sums are stored with no trip through shared memory."""
    if G.m < 64:
        return gl.convert_layout(gl.permute(sums, [1, 0]), _in_runs(sums.shape[0], 2 * PAIRS, G.warps))
    else:
        split = sums.reshape([G.m, sums.shape[1] // (8 * PAIRS), PAIRS, 4, 2])
        joined = split.permute([0, 1, 3, 2, 4]).reshape(sums.shape)
        layout: gl.constexpr = _columns_first(gl.to_linear_layout(joined.type.layout, joined.shape))
        return gl.convert_layout(joined, layout, assert_trivial=True)


# The parts of a tile's work


@gluon.jit
def _place(args: gl.tuple, task: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """The part of k, the batch, and the first row and column."""
    m_blocks, n_blocks, _ = G.SIZES(args)
    rest = task // (n_blocks * m_blocks)
    return rest % G.parts, rest // G.parts, task // n_blocks % m_blocks * G.m, task % n_blocks * G.n


@gluon.jit
def _along_k(place: gl.tuple, step: gl.tensor, LAYOUT: gl.constexpr, G: gl.constexpr) -> gl.tuple:
    position = place[0] * G.steps + step
    k = position % G.k_blocks * G.k + gl.arange(0, G.k, gl.SliceLayout(0, LAYOUT))
    return position // G.k_blocks, k[None, :]


@gluon.jit
def _copy_a(
    args: gl.tuple, a: Ring, slot: gl.tensor, place: gl.tuple, step: gl.tensor, G: gl.constexpr
) -> None:
    layout: gl.constexpr = _in_runs(G.k, G.a_run, gl.num_warps())
    tap, k = _along_k(place, step, layout, G)
    m = place[2] + gl.arange(0, G.m, gl.SliceLayout(1, layout))
    G.COPY_A(args, place[1], m[:, None], tap, k, a.index(slot))


@gluon.jit
def _copy_b(
    args: gl.tuple, b: gl.tuple, slot: gl.tensor, place: gl.tuple, step: gl.tensor, G: gl.constexpr
) -> None:
    layout: gl.constexpr = _in_runs(G.k, G.b_run, gl.num_warps())
    tap, k = _along_k(place, step, layout, G)
    for panel in gl.static_range(len(b)):
        n = gl.arange(0, G.widths[panel], gl.SliceLayout(1, layout))
        if G.m >= 64:
            n = _shuffled(n, G.pairs[panel])
        n += place[3] + panel * G.widths[0]
        G.COPY_B(args, place[1], tap, k, n[:, None], b[panel].index(slot))


@gluon.jit
def _no_sums(G: gl.constexpr) -> gl.tuple:
    sums = ()
    for panel in gl.static_range(len(G.widths)):
        sums += (hopper.warpgroup_mma_init(_zeros(G.widths[panel], G)),)
    return sums


@gluon.jit
def _multiply(a: Ring, b: gl.tuple, slot: gl.tensor, sums: gl.tuple, G: gl.constexpr) -> gl.tuple:
    """Starts one step."""
    started = ()
    for panel in gl.static_range(len(b)):
        if G.m < 64:
            started += (
                hopper.warpgroup_mma(b[panel].index(slot), a.permute([1, 0]), sums[panel], is_async=True),
            )
        else:
            started += (
                hopper.warpgroup_mma(a, b[panel].index(slot).permute([1, 0]), sums[panel], is_async=True),
            )
    return started


@gluon.jit
def _finished(sums: gl.tuple) -> gl.tuple:
    done = hopper.warpgroup_mma_wait(0, sums)
    return (done,) if len(sums) == 1 else done


@gluon.jit
def _indices(like: gl.tensor, place: gl.tuple, FIRST: gl.constexpr) -> gl.tuple:
    m = place[2] + gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))
    n = place[3] + FIRST + gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))
    return m[:, None], n[None, :]


@gluon.jit
def _loaded(args: gl.tuple, place: gl.tuple, LOAD: gl.constexpr, G: gl.constexpr) -> gl.tuple:
    """Operands of the epilogue, for each panel."""
    found = ()
    for panel in gl.static_range(len(G.widths)):
        m, n = _indices(_arranged(_zeros(G.widths[panel], G), G.pairs[panel], G), place, panel * G.widths[0])
        found += (LOAD(args, place[0], place[1], m, n),)
    return found


@gluon.jit
def _tensors(args: gl.tuple, place: gl.tuple, G: gl.constexpr) -> gl.tuple:
    """The epilogue's operands that are not weights. With no registers for them, they are only brought into L2."""
    if not G.loads_early:
        layout: gl.constexpr = _in_runs(8, 1, G.warps)
        m = place[2] + gl.arange(0, G.m, gl.SliceLayout(1, layout))
        n = place[3] + gl.minimum(gl.arange(0, 8, gl.SliceLayout(0, layout)) * 32, G.n - 1)
        G.PREFETCH(args, place[0], place[1], m[:, None], n[None, :])
    return _loaded(args, place, G.LOAD_TENSORS, G)


@gluon.jit
def _store_panel(
    args: gl.tuple, sums: gl.tensor, place: gl.tuple, loaded: gl.tuple, FIRST: gl.constexpr, G: gl.constexpr
) -> None:
    """A large one goes by halves, which leaves registers for the epilogue's operands."""
    if not G.loads_early and sums.numel > 1024 * G.warps and sums.shape[1] > 64:
        half: gl.constexpr = sums.shape[1] // 2
        left, right = sums.reshape([G.m, 2, half]).permute([0, 2, 1]).split()
        _store_panel(args, left, place, loaded, FIRST, G)
        _store_panel(args, right, place, loaded, FIRST + half, G)
    else:
        m, n = _indices(sums, place, FIRST)
        G.STORE(args, place[0], place[1], m, n, sums, loaded[0], loaded[1])


@gluon.jit
def _store(
    args: gl.tuple, sums: gl.tuple, place: gl.tuple, weights: gl.tuple, tensors: gl.tuple, G: gl.constexpr
) -> None:
    for panel in gl.static_range(len(sums)):
        result = _arranged(sums[panel], G.pairs[panel], G)
        _store_panel(args, result, place, (weights[panel], tensors[panel]), panel * G.widths[0], G)


# One tile to a block


@gluon.jit
def streamed(args: gl.tuple, pacing: gl.tuple, G: gl.constexpr) -> None:
    """The same warps copy and multiply. The weights have at least as many stages as the activations."""
    a, b = _rings(G)
    place = _place(args, gl.program_id(0), G)
    for step in range(_opaque(G.b_stages)):
        _copy_b(args, b, step, place, step, G)
    weights = _loaded(args, place, G.LOAD_WEIGHTS, G)
    begin(pacing, True)

    for step in range(_opaque(G.a_stages)):
        _copy_a(args, a, step, place, step, G)
        async_copy.commit_group()
    tensors, sums = _tensors(args, place, G), _no_sums(G)
    for step in range(_opaque(G.steps)):
        async_copy.wait_group(max(G.a_stages - 2, 0))
        gl.thread_barrier()
        sums = _multiply(a.index(step % G.a_stages), b, step % G.b_stages, sums, G)
        if G.a_stages < G.steps:
            # The step before is then done, and its slots are free.
            hopper.warpgroup_mma_wait(len(b), sums)
            gl.thread_barrier()
        if step > 0:
            if G.a_stages < G.steps and step - 1 + G.a_stages < G.steps:
                _copy_a(args, a, (step - 1) % G.a_stages, place, step - 1 + G.a_stages, G)
            if G.b_stages < G.steps and step - 1 + G.b_stages < G.steps:
                _copy_b(args, b, (step - 1) % G.b_stages, place, step - 1 + G.b_stages, G)
            async_copy.commit_group()
    _store(args, _finished(sums), place, weights, tensors, G)


# Blocks that take tiles in turn


@gluon.jit
def _produce(
    args: gl.tuple, pacing: gl.tuple, a: Ring, b: gl.tuple, full: Ring, empty: Ring, G: gl.constexpr
) -> None:
    first, count = _place(args, gl.program_id(0), G), 0
    early: gl.constexpr = min(G.b_stages, G.steps)
    for step in range(_opaque(early)):
        _copy_b(args, b, step, first, step, G)
    begin(pacing, True)
    for task in range(gl.program_id(0), G.SIZES(args)[2], gl.num_programs(0)):
        place = _place(args, task, G)
        for step in range(_opaque(G.steps)):
            slot = count % G.a_stages
            mbarrier.wait(empty.index(slot), (count // G.a_stages + 1) % 2)
            _copy_a(args, a, slot, place, step, G)
            if not G.keeps_weights and count >= early:
                _copy_b(args, b, slot, place, step, G)
            async_copy.mbarrier_arrive(full.index(slot), increment_count=False)
            count += 1


@gluon.jit
def _consume(
    args: gl.tuple, pacing: gl.tuple, a: Ring, b: gl.tuple, full: Ring, empty: Ring, G: gl.constexpr
) -> None:
    weights, count = _loaded(args, _place(args, gl.program_id(0), G), G.LOAD_WEIGHTS, G), 0
    begin(pacing, True)
    for task in range(gl.program_id(0), G.SIZES(args)[2], gl.num_programs(0)):
        place = _place(args, task, G)
        tensors, sums = _tensors(args, place, G), _no_sums(G)
        for step in range(_opaque(G.steps)):
            slot = count % G.a_stages
            mbarrier.wait(full.index(slot), count // G.a_stages % 2)
            sums = _multiply(a.index(slot), b, step if G.keeps_weights else slot, sums, G)
            hopper.warpgroup_mma_wait(len(b), sums)
            gl.thread_barrier()
            mbarrier.arrive(empty.index((count + G.a_stages - 1) % G.a_stages), pred=step > 0)
            count += 1
        done = _finished(sums)
        gl.thread_barrier()
        mbarrier.arrive(empty.index((count - 1) % G.a_stages))
        _store(args, done, place, weights, tensors, G)


@gluon.jit
def persistent(args: gl.tuple, pacing: gl.tuple, G: gl.constexpr) -> None:
    """Four more warps do the copying, and run ahead into the next tile while the others store the last.

    A block that `keeps_weights` has the same columns in every turn. Otherwise the two rings have one length.
    """
    a, b = _rings(G)
    full = gl.allocate_shared_memory(gl.int64, [G.a_stages, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [G.a_stages, 1], mbarrier.MBarrierLayout())
    for stage in range(G.a_stages):
        mbarrier.init(full.index(stage), 128)
        mbarrier.init(empty.index(stage), 1)
    gl.warp_specialize(
        [(_consume, (args, pacing, a, b, full, empty, G)), (_produce, (args, pacing, a, b, full, empty, G))],
        [4],
        [72],
    )
