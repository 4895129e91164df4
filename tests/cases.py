"""Small models that between them reach every kind of kernel. Each runs on every target."""

from dataclasses import dataclass, field

import numpy as np
from support import graph_of, model, random_feeds

LOWEST = float(np.finfo(np.float32).min)


@dataclass
class Case:
    proto: object
    sizes: list = field(default_factory=lambda: [{}])

    def feeds(self):
        return [random_feeds(self.proto, seed, **sizes) for seed, sizes in enumerate(self.sizes)]


def conv(channels, outputs, kernel, attributes="", size="11,9", group=1):
    text = f"""(float[2,{channels},{size}] x) => (y) {{
        positive = Abs(x)
        c = Conv<group={group}{"," * bool(attributes)}{attributes}>(positive, w, b)
        y = Relu(c)
    }}"""
    return Case(model(text, w=(outputs, channels // group, *kernel), b=(outputs,)))


def attention(masking, inputs="", width=40, after="p = Identity(soft)", end="y = Identity(a)", **weights):
    text = f"""(float[B,S,{width}] x {inputs}) => (y) {{
        q0 = MatMul(x, wq) q1 = Add(q0, bq) q2 = Reshape(q1, heads) q = Transpose<perm=[0,2,1,3]>(q2)
        k0 = MatMul(x, wk) k1 = Add(k0, bk) k2 = Reshape(k1, heads) k = Transpose<perm=[0,2,3,1]>(k2)
        v0 = MatMul(x, wv) v1 = Add(v0, bv) v2 = Reshape(v1, heads) v = Transpose<perm=[0,2,1,3]>(v2)
        qk = MatMul(q, k) scaled = Div(qk, root)
        {masking}
        soft = Softmax<axis=-1>(scores) {after}
        o = MatMul(p, v) t = Transpose<perm=[0,2,1,3]>(o) a = Reshape(t, joined) {end}
    }}"""
    weights |= {f"w{name}": (width, width) for name in "qkv"} | {f"b{name}": (width,) for name in "qkv"}
    proto = model(text, heads=[0, 0, 2, width // 2], joined=[0, 0, width], root=4.0, **weights)
    return Case(proto, [{"B": 2, "S": 19}, {"B": 1, "S": 1}, {"B": 1, "S": 133}])


LAYER_NORM = """mean = ReduceMean<axes=[-1]>(h) d = Sub(h, mean) sq = Pow(d, two) var = ReduceMean<axes=[-1]>(sq)
    shifted = Add(var, epsilon) deviation = Sqrt(shifted) n = Div(d, deviation) g = Mul(n, gamma) y = Add(g, beta)"""
ROWS = [{"N": 5}, {"N": 1}, {"N": 70}, {"N": 0}]

CASES = {
    "conv3x3": conv(16, 40, (3, 3), "pads=[1,1,1,1]"),
    "conv_strided_dilated": conv(9, 17, (3, 2), "pads=[2,0,1,1],strides=[2,1],dilations=[1,2]"),
    "conv_pointwise": conv(24, 96, (1, 1)),
    "conv_pointwise_thin": conv(3, 20, (1, 1)),
    "conv_stem": conv(3, 32, (7, 7), "pads=[3,3,3,3],strides=[2,2]", size="20,18"),
    "conv_same_lower": conv(8, 8, (2, 2), 'auto_pad="SAME_LOWER",strides=[2,2]'),
    "conv_grouped": conv(16, 24, (3, 3), "pads=[1,1,1,1]", size="5,4", group=2),
    "conv_1d_deep": conv(800, 20, (3,), "pads=[1,1]", size="7"),
    "conv_3d": conv(8, 4, (2, 3, 2), "pads=[1,1,0,0,1,1]", size="3,4,3"),
    "depthwise": conv(40, 40, (3, 3), "pads=[1,1,1,1],strides=[2,2]", group=40),
    "depthwise_7x7_multiplier": conv(8, 16, (7, 7), "pads=[3,3,3,3]", size="6,5", group=8),
    "residual_block": Case(
        model(
            """(float[N,16,H,W] x) => (y) {
                a = Conv<pads=[1,1,1,1]>(x, w1) n = BatchNormalization(a, scale, bias, mean, var) r = Relu(n)
                b = Conv(r, w2) s = Add(b, x) m = MaxPool<kernel_shape=[3,3],strides=[2,2],pads=[1,1,1,1]>(s)
                g = GlobalAveragePool(m) f = Flatten(g) y = Gemm<transB=1>(f, w3, b3)
            }""",
            w1=(24, 16, 3, 3),
            w2=(16, 24, 1, 1),
            w3=(10, 16),
            b3=(10,),
            scale=(24,),
            bias=(24,),
            mean=(24,),
            var=np.linspace(0.5, 2, 24, dtype=np.float32),
        ),
        [{"N": 2, "H": 7, "W": 6}, {"N": 1, "H": 1, "W": 13}],
    ),
    "statistics_of_weights_and_of_the_batch": Case(
        model(
            """(float[N,8,H,5] x) => (y, mean, var) {
                rows = Constant<value_ints=[1,16,-1]>() shape = Shape(w) flat = Reshape(w, rows)
                s, m, v = BatchNormalization<training_mode=1>(flat, gain, bias, m0, v0) k = Reshape(s, shape)
                c = Conv<pads=[1,1,1,1]>(x, k)
                y, mean, var = BatchNormalization<training_mode=1, momentum=0.7>(c, gain, bias, m1, v1)
            }""",
            w=(16, 8, 3, 3),
            **dict.fromkeys(["gain", "bias", "m0", "v0", "m1", "v1"], (16,)),
        ),
        [{"N": 3, "H": 4}, {"N": 1, "H": 1}],
    ),
    "squeeze_excite_and_concat": Case(
        model(
            """(float[1,16,6,5] x) => (y) {
                a = Conv(x, w1) b = Conv<pads=[1,1,1,1]>(x, w2) c = Concat<axis=1>(a, x, b, a)
                g = GlobalAveragePool(c) e = Conv(g, w3) s = Sigmoid(e) m = Mul(c, s)
                y = AveragePool<kernel_shape=[3,3],strides=[2,2],pads=[1,1,1,1],ceil_mode=1>(m)
            }""",
            w1=(8, 16, 1, 1),
            w2=(20, 16, 3, 3),
            w3=(52, 52, 1, 1),
        )
    ),
    "residual_of_a_split": Case(
        model(
            """(float[N,16,5,6] x) => (y) {
                c = Conv(x, w1) r = Relu(c) kept, worked = Split<axis=1,num_outputs=2>(r)
                d = Conv<pads=[1,1,1,1]>(worked, w2) s = Add(d, worked)
                j = Concat<axis=1>(kept, worked, s) y = Conv(j, w3)
            }""",
            w1=(32, 16, 1, 1),
            w2=(16, 16, 3, 3),
            w3=(8, 48, 1, 1),
        ),
        [{"N": 2}, {"N": 1}],
    ),
    "rotary_embedding_and_cache": Case(
        model(
            """(float[S,6,32] x, float[P,6,32] past) => (q_turned, k_turned, present) {
                q, k = Split<axis=1>(x, heads)"""
            + "".join(
                f"""
                {n}0, {n}1 = Split<axis=2,num_outputs=2>({n}) {n}2 = Neg({n}1) {n}3 = Concat<axis=2>({n}2, {n}0)
                {n}4 = Mul({n}, cos) {n}5 = Mul({n}3, sin) {n}_turned = Add({n}4, {n}5)"""
                for n in "qk"
            )
            + " present = Concat<axis=0>(past, x) }",
            heads=[4, 2],
            cos=(32,),
            sin=(32,),
        ),
        [{"S": 5, "P": 0}, {"S": 1, "P": 37}],
    ),
    "matmul_gelu": Case(
        model(
            """(float[N,37] x) => (y) {
                m = MatMul(x, w) h = Add(m, b) d = Div(h, root) e = Erf(d) a = Add(e, one) t = Mul(h, a)
                y = Mul(t, half)
            }""",
            w=(37, 70),
            b=(70,),
            root=2**0.5,
            one=1.0,
            half=0.5,
        ),
        ROWS,
    ),
    "matmul_residual_norm": Case(
        model(
            f"(float[N,1024] x, float[N,48] r) => (y, h) {{ m = MatMul(x, w) h = Add(m, r) {LAYER_NORM} }}",
            opset=13,
            w=(1024, 48),
            gamma=(48,),
            beta=(48,),
            two=2.0,
            epsilon=1e-5,
        ),
        ROWS,
    ),
    "matmul_of_activations": Case(
        model(
            "(float[3,1,M,K] a, float[2,N,K] b) => (y) { t = Transpose<perm=[0,2,1]>(b) y = MatMul(a, t) }"
        ),
        [{"M": 5, "K": 7, "N": 19}, {"M": 17, "K": 800, "N": 1}],
    ),
    "matmul_and_norm_of_weights": Case(
        model(
            "(float[5,16] x) => (y) { m = MatMul(queries, w) n = LayerNormalization(m, gamma) y = Add(x, n) }",
            queries=(5, 512),
            w=(512, 16),
            gamma=(16,),
        )
    ),
    "matmul_over_nothing": Case(
        model("(float[2,K] a, float[K,3] b) => (y) { y = MatMul(a, b) }"), [{"K": 0}]
    ),
    "patch_embedding": Case(
        model(
            """(float[N,3,8,12] x) => (y) {
                c = Conv<strides=[4,4]>(x, w) r = Reshape(c, tokens) t = Transpose<perm=[0,2,1]>(r)
                p = Add(t, positions) y = LayerNormalization(p, gamma)
            }""",
            w=(32, 3, 4, 4),
            tokens=[0, 32, -1],
            positions=(1, 6, 32),
            gamma=(32,),
        ),
        [{"N": 2}],
    ),
    "matmul_of_vectors": Case(
        model("(float[9] a, float[9] b) => (y, z) { y = MatMul(a, b) z = MatMul(a, w) }", w=(9, 4))
    ),
    "matmul_int64": Case(model("(int64[5,7] a, int64[7,18] b) => (y) { y = MatMul(a, b) }")),
    "matmul_float64": Case(
        model("(double[5,70] a, double[70,18] b) => (y) { m = MatMul(a, b) y = Softmax(m) }")
    ),
    "attention": attention("scores = Identity(scaled)", width=128),
    "attention_lowest_mask": attention(
        "m = Unsqueeze(mask, axes) bias = Where(m, zero, lowest) scores = Add(scaled, bias)",
        ", bool[B,S] mask",
        axes=[1, 2],
        zero=0.0,
        lowest=LOWEST,
    ),
    "attention_infinite_mask": attention(
        "m = Unsqueeze(mask, axes) scores = Where(m, scaled, minus_infinity)",
        ", bool[B,S,S] mask",
        after="nan = IsNaN(soft) p = Where(nan, zero, soft)",
        axes=[1],
        zero=0.0,
        minus_infinity=-np.inf,
    ),
    "attention_as_one_operator": Case(
        model(
            """(float[B,4,S,16] q, float[B,2,S,16] k, float[B,2,S,16] v, float[S,S] bias) => (y) {
                y = Attention<is_causal=1, softcap=5.0>(q, k, v, bias)
            }""",
            23,
        ),
        [{"B": 2, "S": 19}, {"B": 1, "S": 70}],
    ),
    "attention_with_rows_left_out": attention(
        "m = Unsqueeze(rows, axes) scores = Where(m, minus_infinity, scaled)",
        ", bool[B,S] rows",
        after="p = Where(m, zero, soft)",
        axes=[1, 3],
        zero=0.0,
        minus_infinity=-np.inf,
    ),
    "attention_regrouped_with_two_biases": Case(
        model(
            """(float[6,S,16] x) => (y) {
            q0 = MatMul(x, wq) q = Add(q0, bq) k0 = MatMul(x, wk) v0 = MatMul(x, wv) v = Add(v0, bv)
            k = Transpose<perm=[0,2,1]>(k0) qk = MatMul(q, k) flat = Shape(qk) square = Shape<start=1>(qk)
            by_head = Concat<axis=0>(heads, square) apart = Reshape(qk, by_head) scores = Add(apart, slopes)
            soft = Softmax(scores) p = Reshape(soft, flat) y = MatMul(p, v) }""",
            **{f"w{name}": (16, 16) for name in "qkv"},
            bq=(16,),
            bv=(16,),
            heads=[2, 3],
            slopes=(3, 1, 1),
        ),
        [{"S": 9}, {"S": 1}],
    ),
    "attention_transposed": Case(
        model(
            """(float[2,16,S] q, float[2,16,T] k, float[2,24,T] v) => (y) {
            rows = Transpose<perm=[0,2,1]>(q) qk = MatMul(rows, k) scores = Div(qk, root) soft = Softmax(scores)
            p = Transpose<perm=[0,2,1]>(soft) y = MatMul(v, p) }""",
            root=4.0,
        ),
        [{"S": 9, "T": 21}, {"S": 24, "T": 24}],
    ),
    "attention_in_shifted_windows": Case(
        model(
            """(float[B,6,4,16] x) => (y) {
            end = Slice(x, two, far, one) start = Slice(x, zero, two, one) rolled = Concat<axis=1>(end, start)
            windows = Reshape(rolled, cut) q = MatMul(windows, w) k = Transpose<perm=[0,2,1]>(windows)
            qk = MatMul(q, k) apart = Reshape(qk, by_image) masked = Add(apart, mask)
            scores = Reshape(masked, together) p = Softmax(scores) y = MatMul(p, windows) }""",
            zero=[0],
            one=[1],
            two=[2],
            far=[99],
            cut=[-1, 8, 16],
            by_image=[-1, 3, 8, 8],
            together=[-1, 8, 8],
            w=(16, 16),
            mask=(3, 8, 8),
        ),
        [{"B": 2}, {"B": 1}],
    ),
    "last_token": attention(
        "m = Unsqueeze(mask, axes) scores = Where(m, scaled, lowest)",
        ", bool[B,S,S] mask",
        end="""r = Add(a, x) n = LayerNormalization(r, bq) f = MatMul(n, wv) g = Tanh(f) s = Add(g, r)
            y = Gather<axis=1>(s, last)""",
        axes=[1],
        lowest=LOWEST,
        last=-1,
    ),
    "group_norm": Case(
        model(
            """(float[N,24,H,5] x) => (y) {
                c = Conv(x, w) s = Shape(c) r = Reshape(c, groups) n = InstanceNormalization(r, gamma, beta)
                b = Reshape(n, s) y = Conv(b, w)
            }""",
            w=(24, 24, 1, 1),
            groups=[0, 8, -1],
            gamma=(8,),
            beta=(8,),
        ),
        [{"N": 2, "H": 7}, {"N": 1, "H": 1}],
    ),
    "norms_of_one_group_and_of_each_channel": Case(
        model(
            """(float[N,8,17,19] x) => (y) {
                c = Conv(x, w) s = Shape(c) r = Reshape(c, whole) n = InstanceNormalization(r, gain, shift)
                b = Reshape(n, s) d = Conv(b, w) i = InstanceNormalization(d, gamma, beta) y = Conv(i, w)
            }""",
            w=(8, 8, 1, 1),
            whole=[0, 1, -1],
            gain=(1,),
            shift=(1,),
            gamma=(8,),
            beta=(8,),
        ),
        [{"N": 2}, {"N": 1}],
    ),
    "rows_of_one_element_or_none": Case(
        model(
            """(float[3,N] x) => (running, shares, y) {
                first = Slice(x, zero, one, one) running = CumSum(first, last) shares = Softmax(first)
                both = Concat<axis=1>(shares, x) y = ReduceSum(both, one)
            }""",
            zero=[0],
            one=[1],
            last=1,
        ),
        [{"N": 4}, {"N": 0}],
    ),
    "large_pools": Case(
        model(
            """(float[1,18,H,11] x) => (y, z) {
                y = MaxPool<kernel_shape=[9,7],pads=[4,2,3,4]>(x) z = AveragePool<kernel_shape=[7,8],pads=[3,3,3,4]>(x)
            }"""
        ),
        [{"H": 12}, {"H": 2}],
    ),
    "embedding": Case(
        model(
            """(int64[B,S] ids) => (y) {
                back = Neg(ids) e = Gather(table, back) length = Shape<start=1>(ids)
                p = Slice(positions, zero, length, zero) h = Add(e, p) y = LayerNormalization(h, gamma)
            }""",
            table=(5, 24),
            positions=(12, 24),
            gamma=(24,),
            zero=[0],
        ),
        [{"B": 2, "S": 12}, {"B": 1, "S": 3}],
    ),
    "softmax_long_rows": Case(
        model("(float[3,N] x) => (y, z) { y = Softmax(x) z = LogSoftmax<axis=0>(x) }"),
        [{"N": 5000}, {"N": 3}],
    ),
    "reductions": Case(
        model(
            """(float[4,N,19] x) => (a, b, c, d, e) {
                a = ReduceSum(x, middle) b = ReduceMax<keepdims=0>(x, ends) c = ReduceL2(x)
                d = ArgMax<axis=2>(x) e = ReduceProd(x, first)
            }""",
            middle=[1],
            ends=[0, 2],
            first=[0],
        ),
        [{"N": 33}, {"N": 1}],
    ),
    "views": Case(
        model(
            """(float[N,6,10] x) => (y, z, u) {
                t = Transpose<perm=[2,0,1]>(x) r = Reshape(t, shape) s = Slice(r, start, end, axis, step)
                y = Pad(s, pads, seven) tiled = Tile(x, repeats) z = Pad<mode="reflect">(tiled, border)
                a, b = Split<axis=2,num_outputs=2>(x) u = Mul(a, b)
            }""",
            shape=[-1, 15],
            start=[-2],
            end=[-100],
            axis=[1],
            step=[-3],
            seven=7.0,
            pads=[1, 2, 0, -1],
            repeats=[1, 2, 1],
            border=[0, 1, 3, 0, 2, 0],
        ),
        [{"N": 3}, {"N": 1}],
    ),
    "dynamic_broadcast": Case(
        model("(float[A,B] x, float[C,D] z) => (y) { y = Sub(x, z) }"),
        [
            {"A": 3, "B": 1, "C": 1, "D": 20},
            {"A": 2, "B": 17, "C": 2, "D": 17},
            {"A": 1, "B": 1, "C": 0, "D": 2},
        ],
    ),
    "float_functions": Case(
        model(
            """(float[50] x) => (a, b, c, d, e, f, g, h, i, j) {
                p = Abs(x) a = Tanh(x) b = Erf(x) c = Log(p) d = Pow(p, x) e = Sin(x) f = Round(x) g = Sqrt(x)
                h = Max(g, x) i = ReduceMax(x) j = Mod<fmod=1>(x, b)
            }"""
        )
    ),
    "integers_and_bools": Case(
        model(
            """(int64[21] n, bool[21] flag, uint8[21] small, float[21] x) => (q, r, t, c, k, half, any) {
                big = Mul(n, large) minus = Sub(big, large) q = Div(minus, three) r = Mod(minus, three)
                more = Greater(n, one) t = Xor(more, flag) c = Add(small, small) k = Cast<to=6>(x)
                half = Cast<to=10>(x) any = ReduceMax(flag)
            }""",
            opset=20,
            large=2**53 + 1,
            three=3,
            one=1,
        )
    ),
    "outputs_that_need_no_work": Case(
        model(
            "(float[N] x) => (float[N] x, a, b, float[3] w, size) { a = Relu(x) b = Identity(a) size = Shape(x) }",
            w=(3,),
        ),
        [{"N": 4}],
    ),
}


def case(text, *sizes, opset=18, **weights):
    return Case(model(text, opset, **weights), list(sizes) or [{}])


CASES |= {
    "conv_float16": case(
        "(float16[1,3,6,6] x) => (y) { c = Conv<pads=[1,1,1,1]>(x, w) r = Relu(c) y = MatMul(r, v) }",
        w=np.linspace(-1, 1, 16 * 27, dtype=np.float16).reshape(16, 3, 3, 3),
        v=np.linspace(0, 1, 30, dtype=np.float16).reshape(6, 5),
    ),
    "transposes": case(
        "(float[2,N,19] x) => (y, z) { t = Transpose<perm=[0,2,1]>(x) y = Add(t, b) z = MatMul(w, y) }",
        *({"N": 35}, {"N": 1}),
        b=(19, 1),
        w=(3, 19),
    ),
    "running_totals": case(
        """(float[N,20] x, int64[3,N] n) => (a, b, c) {
            a = CumSum(x, zero) b = CumSum<exclusive=1,reverse=1>(x, one) c = CumSum(n, one)
        }""",
        *({"N": 300}, {"N": 1}),
        zero=0,
        one=1,
    ),
    "scatter_with_repeats": case(
        """(float[3,20] x, int64[N,20] i, float[N,20] u, int64[N,1] rows) => (a, b, c) {
            a = ScatterElements<reduction="add">(x, i, u) b = ScatterND<reduction="max">(x, rows, u)
            row = Slice(u, zero, one) c = ScatterND(x, last, row)
        }""",
        *({"N": 7}, {"N": 1}),
        zero=[0],
        one=[1],
        last=[[-1]],
    ),
    "top_k_with_ties": case(
        """(float[2,N] x, int64[N] n) => (a, b, c, d) {
            rounded = Round(x) a, b = TopK(rounded, five) c, d = TopK<largest=0>(n, five)
        }""",
        *({"N": 400}, {"N": 5}),
        five=[5],
    ),
    "sizes_from_data": case(
        """(float[N,4] x) => (y, z, where) {
            positive = Greater(x, zero) where = NonZero(positive) t = Transpose(where) picked = GatherND(x, t)
            y = Exp(picked) first = Gather<axis=1>(positive, one) z = Compress<axis=0>(x, first)
        }""",
        *({"N": 9}, {"N": 1}, {"N": 0}),
        zero=0.0,
        one=1,
    ),
    "resize": case(
        """(float[1,16,H,5] x) => (a, b, c) {
            f = Conv(x, w) a = Resize<mode="nearest",nearest_mode="floor">(f, "", double)
            b = Resize<mode="linear">(f, "", odd) c = Resize<mode="cubic",antialias=1>(f, "", "", small)
        }""",
        *({"H": 7}, {"H": 10}),
        w=(16, 16, 1, 1),
        small=[1, 16, 3, 2],
        double=np.float32([1, 1, 2, 2]),
        odd=np.float32([1, 1, 0.7, 1.9]),
    ),
    "conv_transpose": case(
        """(float[1,8,H,4] x) => (y) {
            y = ConvTranspose<group=2,strides=[2,3],dilations=[2,1],pads=[1,0,2,1],output_padding=[1,2]>(x, w, b)
        }""",
        {"H": 5},
        w=(8, 3, 3, 4),
        b=(6,),
    ),
    "narrow_types": case(
        """(float[40] x) => (a, b, c) {
            brain = Cast<to=16>(x) a = Cast<to=1>(brain) eight = Cast<to=17>(x) b = Cast<to=1>(eight)
            q = QuantizeLinear<output_dtype=22>(x, step) c = DequantizeLinear(q, step)
        }""",
        opset=21,
        step=0.2,
    ),
    "nested_branches": case(
        """(float[N,8] x) => (y) {
            h = MatMul(x, w) mean = ReduceMean<keepdims=0>(h) up = Greater(mean, zero)
            r = If(up) <
                then_branch = a () => (p) {
                    n = Size(x) long = Greater(n, many)
                    p = If(long) <then_branch = c () => (u) { u = Tanh(h) }, else_branch = d () => (v) { v = Neg(x) }>
                },
                else_branch = b () => (q) { q = Concat<axis=1>(h, x) }
            >
            y = Softmax(r)
        }""",
        *({"N": n} for n in (1, 2, 5, 6, 7, 1)),
        w=(8, 8),
        zero=0.0,
        many=20,
    ),
    "loop_that_grows": case(
        """(float[2,N] x, int64 trips) => (grown, float[T,2] sums) {
            scale = Sigmoid(x)
            grown, sums = Loop(trips, "", x) <
                body = b (int64 i, bool go, float[2,M] before) => (bool again, float[2,K] after, float[2] sum) {
                    again = Identity(go) f = Cast<to=1>(i) more = Mul(scale, f)
                    after = Concat<axis=1>(before, more) sum = ReduceSum<keepdims=0>(after, one)
                }
            >
        }""",
        *({"N": n} for n in (3, 1, 2, 4)),
        one=[1],
    ),
    "lstm": case(
        """(float[T,3,5] x, int32[3] lengths, float[2,3,4] h) => (y, last, cell) {
            y, last, cell = LSTM<hidden_size=4,direction="bidirectional",clip=1.5>(x, w, r, b, lengths, h, "", p)
        }""",
        *({"T": 4}, {"T": 2}),
        w=(2, 16, 5),
        r=(2, 16, 4),
        b=(2, 32),
        p=(2, 12),
    ),
}

#: Those that are one straight run of kernels, which is what the passes take.
STRAIGHT = [name for name, each in CASES.items() if not graph_of(each.proto).steps]
