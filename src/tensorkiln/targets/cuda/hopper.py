"""The Gluon kernels for products on Hopper. They take hooks as the Triton kernels do, and lay out their own memory.

Each operand has a ring of stages in shared memory. The copy engine starts the weights into theirs before the kernel
waits for the one before it. Activations come the same way if they are `boxed`, and else are copied by threads.
Unless a block `keeps_weights`, the two rings have one length. A tile's columns are one or two panels, each a
power of two wide.
"""

from typing import TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier
from triton.language import debug_barrier

from tensorkiln.targets.cuda.kernels import begin

Ring: TypeAlias = gl.shared_memory_descriptor

# Layouts


@gluon.constexpr_function
def in_runs(length: int, run: int, warps: int) -> gl.BlockedLayout:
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
def _arranged(sums: gl.tensor, G: gl.constexpr) -> gl.tensor:
    """As [m, n]. Undoing the order of the packed weights moves nothing, and leaves each thread a run of columns."""
    if G.m < 64:
        return gl.convert_layout(gl.permute(sums, [1, 0]), in_runs(sums.shape[0], G.run, G.warps))
    else:
        split = sums.reshape([G.m, sums.shape[1] // (8 * G.pairs), G.pairs, 4, 2])
        joined = split.permute([0, 1, 3, 2, 4]).reshape(sums.shape)
        layout: gl.constexpr = _columns_first(gl.to_linear_layout(joined.type.layout, joined.shape))
        return gl.convert_layout(joined, layout, assert_trivial=True)


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Ring:
    """A kernel must `keep` them to its end. Their memory would be reused, which PTX leaves undefined."""
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for number in gl.static_range(COUNT):
        mbarrier.init(made.index(number), ARRIVALS)
    gl.inline_asm_elementwise(
        "fence.mbarrier_init.release.cluster; mov.u32 $0, 0;", "=r", [], gl.int32, False, 1
    )
    return made


@gluon.jit
def keep(memory: gl.tuple) -> None:
    for number in gl.static_range(len(memory)):
        memory[number]._keep_alive()


@gluon.jit
def prefetch_maps(G: gl.constexpr) -> None:
    """Gluon has no call for this, and a map that is first read after the wait delays the first copy."""
    gl.inline_asm_elementwise(G.map_prefetches, "=r", [], gl.int32, False, 1)


# The parts of a tile's work


@gluon.jit
def _place(args: gl.tuple, task: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """The part of k, the batch, the number of the rows' tile, and the first column."""
    m_blocks, n_blocks, _ = G.SIZES(args)
    rest = task // (n_blocks * m_blocks)
    return rest % G.parts, rest // G.parts, task // n_blocks % m_blocks, task % n_blocks * G.n


@gluon.jit
def _copy_a(
    given: gl.tuple, block: Ring, full: Ring, place: gl.tuple, step: gl.tensor, G: gl.constexpr
) -> None:
    maps, args = given
    position = place[0] * G.steps + step
    tap, k = position // G.k_blocks, position % G.k_blocks * G.k
    if G.boxed:
        G.COPY_A(args, place[1], place[2], tap, k, maps, full, block)
    else:
        layout: gl.constexpr = in_runs(G.k, G.a_run, gl.num_warps())
        m = G.ROWS(args, place[2], gl.arange(0, G.m, gl.SliceLayout(1, layout)))
        G.COPY_A(
            args, place[1], m[:, None], tap, k + gl.arange(0, G.k, gl.SliceLayout(0, layout))[None, :], block
        )
        async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def _copy_b(
    given: gl.tuple,
    b: gl.tuple,
    slot: gl.tensor,
    full: Ring,
    place: gl.tuple,
    step: gl.tensor,
    G: gl.constexpr,
) -> None:
    """One step's weights; or those of every step, for a block that `keeps_weights`."""
    maps, args = given
    slab = ((place[1] * G.parts + place[0]) * G.steps + step) * G.slabs
    G.COPY_B0(args, slab, place[3], 0, maps, full, b[0].index(slot))
    if len(b) > 1:
        G.COPY_B1(args, slab, place[3] + G.widths[0], 0, maps, full, b[1].index(slot))


@gluon.jit
def _expect(full: Ring, G: gl.constexpr) -> None:
    """One barrier stands for all that a step lacks. Its copies may start before this or after."""
    mbarrier.expect(full, G.a_bytes + (0 if G.keeps_weights else G.b_bytes))


@gluon.jit
def _first_weights(given: gl.tuple, b: gl.tuple, COPIERS: gl.constexpr, G: gl.constexpr) -> gl.tuple:
    """Starts those that there is room for. Gives the barrier of weights that are kept, and those of the stages."""
    place, kept = _place(given[1], gl.program_id(0), G), barriers(1, 1)
    if G.keeps_weights:
        _copy_b(given, b, 0, kept.index(0), place, 0, G)
        mbarrier.expect(kept.index(0), G.steps * G.b_bytes)
    full = barriers(G.a_stages, 1 if G.boxed else 1 + COPIERS)
    if not G.keeps_weights:
        for step in range(_opaque(min(G.b_stages, G.steps))):
            _copy_b(given, b, step, full.index(step), place, step, G)
    return kept, full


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
def _indices(
    args: gl.tuple, like: gl.tensor, place: gl.tuple, FIRST: gl.constexpr, G: gl.constexpr
) -> gl.tuple:
    m = G.ROWS(args, place[2], gl.arange(0, G.m, gl.SliceLayout(1, like.type.layout)))
    n = place[3] + FIRST + gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))
    return m[:, None], n[None, :]


@gluon.jit
def _loaded(args: gl.tuple, place: gl.tuple, LOAD: gl.constexpr, G: gl.constexpr) -> gl.tuple:
    """Operands of the epilogue, for each panel."""
    found = ()
    for panel in gl.static_range(len(G.widths)):
        m, n = _indices(args, _arranged(_zeros(G.widths[panel], G), G), place, panel * G.widths[0], G)
        found += (LOAD(args, place[0], place[1], m, n),)
    return found


@gluon.jit
def _tensors(args: gl.tuple, place: gl.tuple, G: gl.constexpr) -> gl.tuple:
    """The epilogue's operands that are not weights. With no registers for them, they are only brought into L2."""
    if not G.loads_early:
        layout: gl.constexpr = in_runs(8, 1, G.warps)
        m = G.ROWS(args, place[2], gl.arange(0, G.m, gl.SliceLayout(1, layout)))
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
        m, n = _indices(args, sums, place, FIRST, G)
        G.STORE(args, place[0], place[1], m, n, sums, loaded[0], loaded[1])


@gluon.jit
def _store(
    args: gl.tuple, sums: gl.tuple, place: gl.tuple, weights: gl.tuple, tensors: gl.tuple, G: gl.constexpr
) -> None:
    for panel in gl.static_range(len(sums)):
        result = _arranged(sums[panel], G)
        _store_panel(args, result, place, (weights[panel], tensors[panel]), panel * G.widths[0], G)


# One tile to a block


@gluon.jit
def streamed(maps: gl.tuple, args: gl.tuple, pacing: gl.tuple, G: gl.constexpr) -> None:
    """The same warps copy and multiply."""
    a, b = _rings(G)
    given = maps, args
    kept, full = _first_weights(given, b, 32 * G.warps, G)
    prefetch_maps(G)
    place = _place(args, gl.program_id(0), G)
    weights = _loaded(args, place, G.LOAD_WEIGHTS, G)
    begin(pacing, True)

    for step in range(G.a_stages if G.boxed else _opaque(G.a_stages)):
        _copy_a(given, a.index(step), full.index(step), place, step, G)
    tensors, sums = _tensors(args, place, G), _no_sums(G)
    for step in gl.static_range(G.a_stages):
        _expect(full.index(step), G)
    if G.keeps_weights:
        mbarrier.wait(kept.index(0), 0)
    for step in range(_opaque(G.steps)):
        slot = step % G.a_stages if G.a_stages < G.steps else step
        mbarrier.wait(full.index(slot), step // G.a_stages % 2 if G.a_stages < G.steps else 0)
        sums = _multiply(a.index(slot), b, step if G.keeps_weights else slot, sums, G)
        ahead = step - 1 + G.a_stages
        if G.a_stages < G.steps and step > 0 and ahead < G.steps:
            # The step before is then done, and its slots are free.
            hopper.warpgroup_mma_wait(len(b), sums)
            debug_barrier()
            free = ahead % G.a_stages
            _copy_a(given, a.index(free), full.index(free), place, ahead, G)
            if not G.keeps_weights:
                _copy_b(given, b, free, full.index(free), place, ahead, G)
            _expect(full.index(free), G)
    _store(args, _finished(sums), place, weights, tensors, G)
    keep((kept, full))


# Blocks that take tiles in turn


@gluon.jit
def _produce(
    given: gl.tuple, pacing: gl.tuple, a: Ring, b: gl.tuple, signals: gl.tuple, G: gl.constexpr
) -> None:
    full, empty, _ = signals
    args, count = given[1], 0
    begin(pacing, True)
    for task in range(gl.program_id(0), G.SIZES(args)[2], gl.num_programs(0)):
        place = _place(args, task, G)
        for step in range(_opaque(G.steps)):
            slot = count % G.a_stages
            mbarrier.wait(empty.index(slot), (count // G.a_stages + 1) % 2)
            _copy_a(given, a.index(slot), full.index(slot), place, step, G)
            if not G.keeps_weights and count >= min(G.b_stages, G.steps):
                _copy_b(given, b, slot, full.index(slot), place, step, G)
            _expect(full.index(slot), G)
            count += 1


@gluon.jit
def _consume(
    args: gl.tuple, pacing: gl.tuple, a: Ring, b: gl.tuple, signals: gl.tuple, G: gl.constexpr
) -> None:
    full, empty, kept = signals
    weights, count = _loaded(args, _place(args, gl.program_id(0), G), G.LOAD_WEIGHTS, G), 0
    if G.keeps_weights:
        mbarrier.wait(kept.index(0), 0)
    begin(pacing, True)
    for task in range(gl.program_id(0), G.SIZES(args)[2], gl.num_programs(0)):
        place = _place(args, task, G)
        tensors, sums = _tensors(args, place, G), _no_sums(G)
        for step in range(_opaque(G.steps)):
            slot = count % G.a_stages
            mbarrier.wait(full.index(slot), count // G.a_stages % 2)
            sums = _multiply(a.index(slot), b, step if G.keeps_weights else slot, sums, G)
            hopper.warpgroup_mma_wait(len(b), sums)
            debug_barrier()
            mbarrier.arrive(empty.index((count + G.a_stages - 1) % G.a_stages), pred=step > 0)
            count += 1
        done = _finished(sums)
        debug_barrier()
        mbarrier.arrive(empty.index((count - 1) % G.a_stages))
        _store(args, done, place, weights, tensors, G)


@gluon.jit
def persistent(maps: gl.tuple, args: gl.tuple, pacing: gl.tuple, G: gl.constexpr) -> None:
    """Further warps do the copying, and run ahead into the next tile while the others store the last."""
    a, b = _rings(G)
    kept, full = _first_weights((maps, args), b, 128, G)
    prefetch_maps(G)
    signals = full, barriers(G.a_stages, 1), kept
    gl.warp_specialize(
        [(_consume, (args, pacing, a, b, signals, G)), (_produce, ((maps, args), pacing, a, b, signals, G))],
        [1 if G.boxed else 4],
        [40 if G.boxed else 72],
    )
    keep(signals)
