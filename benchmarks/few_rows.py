"""Times `ops.matmul` with few rows on the CPU: against onnxruntime, and against one row.

Each product takes the next of many copies of its weights, so that they come from memory, as a
model's do. FERRULE_THREADS sets the threads of both libraries.
"""

import argparse
import time
from importlib.util import find_spec

import numpy as np

import ferrule as fr
from _timing import attempt, compare, finish, forms_of_peer, microseconds, timed
from ferrule import ops

HAS_ONNXRUNTIME = all(map(find_spec, ("onnx", "onnxruntime")))
ROWS = (2, 3, 4, 5, 6, 8, 12, 16, 24, 32)
ROTATED_BYTES = 192 << 20  # of weights, which is more than most processors' caches hold


def check(got, x, w, allowed=0.0):
    """Within the manual's bound for "exact", plus `allowed`."""
    x, w = x.astype(np.float64), w.astype(np.float64)
    bound = 2.0**-20 * np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(w, axis=1))
    assert (np.abs(got - x @ w.T) <= bound + allowed).all(), "the result is wrong"


def product_timer(dev, x, weights, **options):
    """Returns a timer for one product, and the product's result."""
    given, out = dev.tensor(x), dev.zeros((len(x), weights[0].shape[0]))

    def record(cb, turn):
        ops.matmul(cb, given, weights[turn], out, **options)

    timer = timed(dev, record, len(weights))
    timer()
    return timer, out.numpy()


def onnx_session(w, copies, threads):
    """One graph of `copies` products, whose constant weights onnxruntime packs ahead of time."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    def matrix(name, width):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", width])

    # Each copy differs, so that none is shared or optimised away.
    constants = [numpy_helper.from_array(np.roll(w, n, 0).T, f"w{n}") for n in range(copies)]
    nodes = [helper.make_node("MatMul", ["x", f"w{n}"], [f"y{n}"]) for n in range(copies)]
    outputs = [matrix(f"y{n}", len(w)) for n in range(copies)]
    graph = helper.make_graph(nodes, "products", [matrix("x", w.shape[1])], outputs, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its threads still spin within a run, but do not take cores from ferrule's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def onnx_timer(session, x, w):
    binding, outputs = session.io_binding(), session.get_outputs()
    out = np.zeros((len(outputs), len(x), len(w)), np.float32)
    binding.bind_cpu_input("x", x)
    for output, y in zip(outputs, out, strict=True):
        binding.bind_output(output.name, "cpu", 0, np.float32, y.shape, y.ctypes.data)

    def run():
        began = time.perf_counter()
        session.run_with_iobinding(binding)
        return (time.perf_counter() - began) / len(out)

    run()
    check(out[0], x, w)
    return run


def dense_products(dev, x, w, row_counts, rounds):
    copies = -(-ROTATED_BYTES // w.nbytes)
    weights = [dev.tensor(w) for _ in range(copies)]
    session = HAS_ONNXRUNTIME and onnx_session(w, copies, dev.limits.compute_units)
    for rows in row_counts:
        with attempt(name := f"f32 {rows} x {len(w)} x {w.shape[1]}"):
            ours, got = product_timer(dev, x[:rows], weights)
            check(got, x[:rows], w)
            makers = {"onnxruntime": lambda rows=rows: onnx_timer(session, x[:rows], w)}
            peers = forms_of_peer(makers if session else {})
            compare(name, "G op/s", 2 * rows * w.size / 1e9, ours, peers, rounds, microseconds)


def quantized_products(dev, x, w, qdtype, rounds):
    """8 rows with precision "fast", against the faster of the two precisions on one row."""
    q = dev.quantize(w, qdtype)
    planes, w = (q.data.numpy(), q.scales.numpy()), q.dequantize()
    copies = -(-ROTATED_BYTES // q.nbytes)
    weights = [fr.QuantTensor(qdtype, *map(dev.tensor, planes)) for _ in range(copies)]
    block_maxima = np.abs(x).reshape(len(x), -1, 32).max(-1).repeat(32, axis=1)
    rounding = block_maxima @ np.abs(w).T / 250

    def timer(rows, precision):
        run, got = product_timer(dev, x[:rows], weights, precision=precision)
        check(got, x[:rows], w, rounding[:rows] if precision == "fast" else 0.0)
        return run

    with attempt(name := f"{qdtype.value} 8 x {len(w)} x {w.shape[1]}, fast"):
        singles = timer(1, "exact"), timer(1, "fast")

        def remark(seconds):
            exact, fast = (run() for run in singles)
            return microseconds(seconds) | {
                "one row: exact {:.1f} µs": 1e6 * exact,
                "fast {:.1f} µs": 1e6 * fast,
                "8 rows cost {:.2f} times the faster": seconds / min(exact, fast),
            }

        compare(name, "G op/s", 16 * w.size / 1e9, timer(8, "fast"), {}, rounds, remark)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=(3072, 768), metavar=("N", "K"))
    parser.add_argument("--rows", type=int, nargs="*", default=ROWS, help="for the f32 products")
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    random = np.random.default_rng(0)
    w = random.standard_normal(args.shape, np.float32)
    x = random.standard_normal((max([8, *args.rows]), w.shape[1]), np.float32)
    with fr.Device("cpu") as dev:
        print(dev.name)
        if not HAS_ONNXRUNTIME:
            print("no peer for f32: pip install onnx onnxruntime")
        dense_products(dev, x, w, args.rows, args.rounds)
        for qdtype in fr.QuantDType.INT8, fr.QuantDType.INT4:
            quantized_products(dev, x, w, qdtype, args.rounds)
    finish()


if __name__ == "__main__":
    main()
