"""A pretend GPU, on which the executor's CUDA branches run on the CPU.

In a test's own process:

    with install.pretend_gpu() as gpu:
        executor = LocalExecutor(spec, "auto", "cuda:0", "float32", options)
        gpu.forget()
        ...
        assert not gpu.waits

For executors in other processes, see `remote.RemoteGPU`.

It raises where CUDA would, and also where CUDA would only risk a wrong answer. It cannot show races between a kernel's
programs, bfloat16 arithmetic, real memory use, NCCL or speed.
"""
