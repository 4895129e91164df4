"""The Gluon kernel for products on Hopper. It takes hooks as the Triton kernels do, and lays out its own memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from tensorkiln.targets.cuda.kernels import begin


@gluon.constexpr_function
def _copying(depth: int, run: int, warps: int) -> gl.BlockedLayout:
    """Each thread copies `run` elements along k at a time."""
    across = min(depth // run, 32)
    return gl.BlockedLayout([1, run], [32 // across, across], [warps, 1], [1, 0])


@gluon.constexpr_function
def _summing(rows: int, columns: int, bits: int, warps: int) -> gl.NVMMADistributedLayout:
    down = min(warps, rows // 16)
    return gl.NVMMADistributedLayout(
        [3, 0], [down, warps // down], [16, columns * down // warps, 256 // bits]
    )


@gluon.constexpr_function
def _columns_first(layout: gl.DistributedLinearLayout) -> gl.DistributedLinearLayout:
    """The same, with a thread's registers in the order that lets it store several at once."""
    return gl.DistributedLinearLayout(sorted(layout.reg_bases), layout.lane_bases, layout.warp_bases, [], layout.shape)


@gluon.jit
def _ring(STAGES: gl.constexpr, ROWS: gl.constexpr, G: gl.constexpr) -> gl.shared_memory_descriptor:
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, G.k], G.operands)
    return gl.allocate_shared_memory(G.operands, [STAGES, ROWS, G.k], layout)


@gluon.jit
def _zeros(WIDTH: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    """The instruction needs 64 rows. With fewer, the weights are its rows, and the sums are transposed."""
    shape: gl.constexpr = [WIDTH, G.m] if G.m < 64 else [G.m, WIDTH]
    return gl.zeros(
        shape, G.sums, _summing(shape[0], shape[1], G.operands.primitive_bitwidth, gl.num_warps())
    )


@gluon.jit
def _arranged(sums: gl.tensor, G: gl.constexpr) -> gl.tensor:
    """As [m, n], with neighbouring columns in one thread, so that it is stored with no trip through shared memory.

    A thread holds two of every eight columns, so the weights' columns were loaded in an order that makes up for it.
    """
    if G.m < 64:
        return gl.convert_layout(gl.permute(sums, [1, 0]), _copying(sums.shape[0], 8, gl.num_warps()))
    else:
        width: gl.constexpr = sums.shape[1]
        pairs: gl.constexpr = min(width // 8, 4)
        split = sums.reshape([G.m, width // (8 * pairs), pairs, 4, 2])
        joined = split.permute([0, 1, 3, 2, 4]).reshape([G.m, width])
        layout: gl.constexpr = _columns_first(gl.to_linear_layout(joined.type.layout, joined.shape))
        return gl.convert_layout(joined, layout, assert_trivial=True)


@gluon.jit
def _opaque(count: gl.constexpr) -> gl.tensor:
    """A loop of unknown length is not unrolled, which keeps the code short and quick to compile."""
    return count + gl.program_id(2)


@gluon.jit
def _place(task: gl.tensor, sizes: gl.tuple, G: gl.constexpr) -> gl.tuple:
    """The part of k, the batch, and the first row and column."""
    m_blocks, n_blocks = sizes[0], sizes[1]
    rest = task // (n_blocks * m_blocks)
    return rest % G.parts, rest // G.parts, task // n_blocks % m_blocks * G.m, task % n_blocks * G.n


@gluon.jit
def _along_k(
    place: gl.tuple, step: gl.tensor, LAYOUT: gl.constexpr, G: gl.constexpr
) -> gl.tuple:
    position = place[0] * G.steps + step
    return position // G.k_blocks, (position % G.k_blocks * G.k + gl.arange(0, G.k, gl.SliceLayout(0, LAYOUT)))[
        None, :
    ]


@gluon.jit
def _copy_a2(
    args: gl.tuple, ring: gl.tuple, place: gl.tuple, step: gl.tensor, count: gl.tensor, G: gl.constexpr
) -> None:
    layout: gl.constexpr = _copying(G.k, G.a_run, gl.num_warps())
    tap, k = _along_k(place, step, layout, G)
    m = place[2] + gl.arange(0, G.m, gl.SliceLayout(1, layout))
    G.COPY_A(args, place[1], m[:, None], tap, k, ring.index(count % G.a_stages))


@gluon.jit
def _copy_b2(
    args: gl.tuple, rings: gl.tuple, place: gl.tuple, step: gl.tensor, count: gl.tensor, G: gl.constexpr
) -> None:
    layout: gl.constexpr = _copying(G.k, G.b_run, gl.num_warps())
    tap, k = _along_k(place, step, layout, G)
    for panel in gl.static_range(len(rings)):
        n = gl.arange(0, rings[panel].shape[1], gl.SliceLayout(1, layout))
        if G.m >= 64:
            n = _shuffled(n, min(rings[panel].shape[1] // 8, 4))
        n += place[3] + panel * rings[0].shape[1]
        G.COPY_B(args, place[1], tap, k, n[:, None], rings[panel].index(count % G.b_stages))


@gluon.jit
def _shuffled(n: gl.tensor, PAIRS: gl.constexpr) -> gl.tensor:
    return n // (8 * PAIRS) * (8 * PAIRS) + n // 2 % 4 * (2 * PAIRS) + n // 8 % PAIRS * 2 + n % 2


@gluon.jit
def _start_b(args: gl.tuple, rings: gl.tuple, place: gl.tuple, G: gl.constexpr) -> None:
    for step in range(_opaque(G.b_stages) if G.b_stages > G.unrolled else G.b_stages):
        _copy_b(args, rings, place, step, G)


@gluon.jit
def _start_a(args: gl.tuple, ring: gl.tuple, place: gl.tuple, G: gl.constexpr) -> None:
    for step in range(_opaque(G.a_stages) if G.a_stages > G.unrolled else G.a_stages):
        _copy_a(args, ring, place, step, G)
        async_copy.commit_group()


@gluon.jit
def _indices(like: gl.tensor, place: gl.tuple, FIRST: gl.constexpr) -> gl.tuple:
    m = place[2] + gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))
    n = place[3] + FIRST + gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))
    return m[:, None], n[None, :]


@gluon.jit
def _loaded(
    args: gl.tuple, zeros: gl.tuple, place: gl.tuple, LOAD: gl.constexpr, G: gl.constexpr
) -> gl.tuple:
    """Operands of the epilogue, for each panel."""
    found = ()
    for panel in gl.static_range(len(zeros)):
        m, n = _indices(_arranged(zeros[panel], G), place, panel * G.widths[0])
        found += (LOAD(args, place[0], place[1], m, n),)
    return found


@gluon.jit
def _store(
    args: gl.tuple,
    sums: gl.tensor,
    place: gl.tuple,
    weights: gl.tuple,
    tensors: gl.tuple,
    FIRST: gl.constexpr,
    G: gl.constexpr,
) -> None:
    """A large tile goes by halves, which leaves registers for the epilogue's operands."""
    if not G.loads_early and sums.numel > 1024 * gl.num_warps() and sums.shape[1] > 32:
        half: gl.constexpr = sums.shape[1] // 2
        left, right = sums.reshape([G.m, 2, half]).permute([0, 2, 1]).split()
        _store(args, left, place, weights, tensors, FIRST, G)
        _store(args, right, place, weights, tensors, FIRST + half, G)
    else:
        m, n = _indices(sums, place, FIRST)
        G.STORE(args, place[0], place[1], m, n, sums, weights, tensors)


@gluon.jit
def _multiply(
    args: gl.tuple,
    a: gl.tuple,
    b: gl.tuple,
    zeros: gl.tuple,
    place: gl.tuple,
    G: gl.constexpr,
) -> gl.tuple:
    """The rings are full, or on their way. Each slot is filled again as soon as its product is done."""
    sums = ()
    for panel in gl.static_range(len(b)):
        sums += (hopper.warpgroup_mma_init(zeros[panel]),)
    for step in range(_opaque(G.steps) if G.steps > G.unrolled else G.steps):
        async_copy.wait_group(max(G.a_stages - 2, 0))
        gl.thread_barrier()
        left, started = a.index(step % G.a_stages), ()
        for panel in gl.static_range(len(b)):
            right = b[panel].index(step % G.b_stages)
            if G.m < 64:
                started += (hopper.warpgroup_mma(right, left.permute([1, 0]), sums[panel], is_async=True),)
            else:
                started += (hopper.warpgroup_mma(left, right.permute([1, 0]), sums[panel], is_async=True),)
        sums = started
        if G.a_stages < G.steps:
            hopper.warpgroup_mma_wait(len(b), sums)
            gl.thread_barrier()
        if step > 0:
            if G.a_stages < G.steps and step - 1 + G.a_stages < G.steps:
                _copy_a(args, a, place, step - 1 + G.a_stages, G)
            if G.b_stages < G.steps and step - 1 + G.b_stages < G.steps:
                _copy_b(args, b, place, step - 1 + G.b_stages, G)
            async_copy.commit_group()
    done = hopper.warpgroup_mma_wait(0, sums)
    if len(b) == 1:
        return (done,)
    else:
        return done


@gluon.jit
def streamed(args: gl.tuple, pacing: gl.tuple, G: gl.constexpr) -> None:
    """A product whose weights are in shared memory, as far as they fit, before it waits for the kernel before.

    A block that has several tiles starts the loads of the next before it stores the last.
    """
    sizes = G.SIZES(args)
    a, b, zeros = _ring(G.a_stages, G.m, G), (), ()
    for panel in gl.static_range(len(G.widths)):
        b += (_ring(G.b_stages, G.widths[panel], G),)
        zeros += (_zeros(G.widths[panel], G),)
    place = _place(gl.program_id(0), sizes, G)
    _start_b(args, b, place, G)
    weights = _loaded(args, zeros, place, G.LOAD_WEIGHTS, G)
    begin(pacing, True)

    _start_a(args, a, place, G)
    for turn in range(gl.cdiv(sizes[2] - gl.program_id(0), gl.num_programs(0)) if G.persists else 1):
        place = _place(gl.program_id(0) + turn * gl.num_programs(0), sizes, G)
        tensors = _loaded(args, zeros, place, G.LOAD_TENSORS, G)
        sums = _multiply(args, a, b, zeros, place, G)
        if G.persists:
            following = gl.program_id(0) + (turn + 1) * gl.num_programs(0)
            if following < sizes[2]:
                gl.thread_barrier()
                _start_b(args, b, _place(following, sizes, G), G)
                _start_a(args, a, _place(following, sizes, G), G)
        for panel in gl.static_range(len(b)):
            _store(
                args, _arranged(sums[panel], G), place, weights[panel], tensors[panel], panel * G.widths[0], G
            )


@gluon.jit
def _turns(sizes: gl.tuple, G: gl.constexpr) -> gl.tensor:
    if G.persists:
        return gl.cdiv(sizes[2] - gl.program_id(0), gl.num_programs(0))
    else:
        return gl.to_tensor(1)


@gluon.jit
def _produce(args: gl.tuple, pacing: gl.tuple, a: gl.tuple, b: gl.tuple, full: gl.tuple, empty: gl.tuple, G: gl.constexpr) -> None:
    sizes, count = G.SIZES(args), 0
    for step in range(_opaque(min(G.b_stages, G.steps))):
        _copy_b2(args, b, _place(gl.program_id(0), sizes, G), step, step, G)
    begin(pacing, True)
    for turn in range(_turns(sizes, G)):
        place = _place(gl.program_id(0) + turn * gl.num_programs(0), sizes, G)
        for step in range(_opaque(G.steps)):
            if G.refills:
                mbarrier.wait(empty.index(count % G.a_stages), (count // G.a_stages + 1) % 2)
            _copy_a2(args, a, place, step, count, G)
            if G.persists or G.b_stages < G.steps:
                lead: gl.constexpr = G.b_stages - G.a_stages
                if count >= min(G.a_stages, G.steps) and step + lead < G.steps:
                    _copy_b2(args, b, place, step + lead, count + lead, G)
            async_copy.mbarrier_arrive(full.index(count % G.a_stages), increment_count=False)
            count += 1


@gluon.jit
def _consume(args: gl.tuple, pacing: gl.tuple, a: gl.tuple, b: gl.tuple, full: gl.tuple, empty: gl.tuple, G: gl.constexpr) -> None:
    sizes, count, zeros = G.SIZES(args), 0, ()
    for panel in gl.static_range(len(b)):
        zeros += (_zeros(G.widths[panel], G),)
    weights = _loaded(args, zeros, _place(gl.program_id(0), sizes, G), G.LOAD_WEIGHTS, G)
    begin(pacing, True)
    for turn in range(_turns(sizes, G)):
        place = _place(gl.program_id(0) + turn * gl.num_programs(0), sizes, G)
        tensors, sums = _loaded(args, zeros, place, G.LOAD_TENSORS, G), ()
        for panel in gl.static_range(len(b)):
            sums += (hopper.warpgroup_mma_init(zeros[panel]),)
        for step in range(_opaque(G.steps)):
            mbarrier.wait(full.index(count % G.a_stages), count // G.a_stages % 2)
            left, started = a.index(count % G.a_stages), ()
            for panel in gl.static_range(len(b)):
                right = b[panel].index(count % G.b_stages)
                if G.m < 64:
                    started += (hopper.warpgroup_mma(right, left.permute([1, 0]), sums[panel], is_async=True),)
                else:
                    started += (hopper.warpgroup_mma(left, right.permute([1, 0]), sums[panel], is_async=True),)
            sums = started
            if G.refills:
                hopper.warpgroup_mma_wait(len(b), sums)
                gl.thread_barrier()
                mbarrier.arrive(empty.index((count + G.a_stages - 1) % G.a_stages), pred=step > 0)
            count += 1
        done = hopper.warpgroup_mma_wait(0, sums)
        if G.persists:
            gl.thread_barrier()
            mbarrier.arrive(empty.index((count - 1) % G.a_stages))
        for panel in gl.static_range(len(b)):
            result = _arranged(done if len(b) == 1 else done[panel], G)
            _store(args, result, place, weights[panel], tensors[panel], panel * G.widths[0], G)


@gluon.jit
def specialised(args: gl.tuple, pacing: gl.tuple, G: gl.constexpr) -> None:
    a, b = _ring(G.a_stages, G.m, G), ()
    for panel in gl.static_range(len(G.widths)):
        b += (_ring(G.b_stages, G.widths[panel], G),)
    full = gl.allocate_shared_memory(gl.int64, [G.a_stages, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [G.a_stages, 1], mbarrier.MBarrierLayout())
    for stage in range(G.a_stages):
        mbarrier.init(full.index(stage), 128)
        mbarrier.init(empty.index(stage), 1)
    gl.warp_specialize(
        [(_consume, (args, pacing, a, b, full, empty, G)), (_produce, (args, pacing, a, b, full, empty, G))], [4], [G.copying_registers]
    )


@gluon.jit
def _copy_a(args: gl.tuple, ring: gl.tuple, place: gl.tuple, step: gl.tensor, G: gl.constexpr) -> None:
    _copy_a2(args, ring, place, step, step, G)


@gluon.jit
def _copy_b(args: gl.tuple, ring: gl.tuple, place: gl.tuple, step: gl.tensor, G: gl.constexpr) -> None:
    _copy_b2(args, ring, place, step, step, G)
