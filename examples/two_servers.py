"""Two TensorFlow servers on one card. Without the claim, the first would take all of it."""

import multiprocessing
import socket

import gpusession


def serve(index, addresses, both):
    with gpusession.acquire(mem=0.5, label=f"worker {index}") as dev:
        import tensorflow as tf

        server = tf.distribute.Server({"worker": addresses}, task_index=index)
        with tf.Graph().as_default(), tf.device(f"/job:worker/task:{index}/device:GPU:0"):
            block = tf.raw_ops.Empty(shape=[2**28], dtype=tf.float32)
            tf.compat.v1.Session(server.target).run(block.op)
        print(f"worker {index} holds 1 GiB on GPU {dev.index}", flush=True)
        both.wait(120)  # Each needs the other's server until both have run.


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return "{}:{}".format(*listener.getsockname())


if __name__ == "__main__":
    spawn = multiprocessing.get_context("spawn")
    addresses, both = [free_address(), free_address()], spawn.Barrier(2)
    workers = [spawn.Process(target=serve, args=(n, addresses, both)) for n in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    raise SystemExit(any(worker.exitcode for worker in workers))
