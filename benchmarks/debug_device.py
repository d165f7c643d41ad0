"""What `Device("cpu", debug=True)` costs: processor time on one core, beside a plain CPU device."""

import os
import time

import ferrule as fr

THREADS = 1 << 20


@fr.kernel
def saxpy(x: fr.In[fr.f32], y: fr.InOut[fr.f32], a: fr.f32):
    i = fr.global_id()
    y[i] = a * x[i] + y[i]


@fr.kernel(workgroup_size=256)
def tree_sum(x: fr.In[fr.f32], out: fr.Out[fr.f32]):
    tile, i, step = fr.shared(fr.f32, 256), fr.local_id(), 128
    tile[i] = x[fr.global_id()]
    while step > 0:
        fr.barrier()
        if i < step:
            tile[i] += tile[i + step]
        step //= 2
    if i == 0:
        out[fr.group_id()] = tile[0]


def best_milliseconds(dev, record):
    times = []
    for _ in range(5):
        record(cb := dev.command_buffer())
        start = time.process_time()
        cb.commit().wait()
        times.append(time.process_time() - start)
    return 1000 * min(times)


def measure(debug):
    with fr.Device("cpu", debug=debug) as dev:
        x, y = dev.ones(THREADS), dev.ones(THREADS)
        matrices = [dev.ones((256, 256)) for _ in range(3)]
        work = {
            "saxpy": lambda cb: cb.dispatch(saxpy, [x, y, 1.0], THREADS),
            "tree sum": lambda cb: cb.dispatch(tree_sum, [x, y], THREADS),
            "matmul": lambda cb: fr.ops.matmul(cb, *matrices),
        }
        return {name: best_milliseconds(dev, record) for name, record in work.items()}


if __name__ == "__main__":
    os.environ.update(FERRULE_THREADS="1", FERRULE_TUNED="0")
    plain, checked = measure(False), measure(True)
    for name in plain:
        print(f"{name:10} plain {plain[name]:6.2f} ms   debug {checked[name]:6.1f} ms")
