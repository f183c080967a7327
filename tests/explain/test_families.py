"""Families of messages that programs word in their own ways, on logs written for these tests."""

import pytest

from .test_explain import names

NO_OPERATOR = (
    "NotImplementedError: No operator found for `memory_efficient_attention_forward`\n"
    "requires device with capability > (9, 0) but your GPU has capability (8, 6) (too old)\n"
)
ADVICE = "If you get `CUDA error: invalid device function` errors, remove one of the copies.\n"

FIRST = {
    "library_mismatch": [
        "host_config.h(160): #error: -- unsupported Microsoft Visual Studio version!",
        "FileNotFoundError: [Errno 2] No such file or directory: 'nvcc'",
        "blur.cu:(.text+0x1a): undefined reference to `cudaLaunchKernel'",
        "OSError: library nvrtc not found",
        "RuntimeError: pool_forward: implementation for device cuda:1 not found.",
        "RuntimeError: This wheel was built without CUDA",
        "ModuleNotFoundError: No module named 'voxel3_cuda'",
        "RuntimeError: Error building extension 'fused_lamb'",
        NO_OPERATOR + "xFormers wasn't build with CUDA support",
    ],
    "visibility": [
        "ValueError: Sorry, no GPU could be found",
        "RuntimeError: The renderer requires a CUDA GPU",
        "ValueError: 4 workers were requested but only 2 GPUs are visible",
        "AssertionError: world size (8) exceeds the number of visible devices",
        "set_memory_growth(gpus[1], True)\nIndexError: list index out of range",
        "docker: Error response from daemon: Unknown runtime specified nvidia.",
    ],
    "driver_mismatch": ["solver: No CUDA driver found"],
    "arch_mismatch": [
        "OSError: There is no kernel pack for compute capability 61",
        "nvcc fatal : Unsupported gpu architecture 'compute_90'\nError building extension 'a_cuda'",
        NO_OPERATOR,
    ],
    "own_out_of_memory": [
        "RuntimeError: The scene does not fit in GPU memory",
        "MeshCudaPool fail to allocate memory 4096 bytes",
    ],
    "exclusive_mode": ["OpenMMException: No compatible CUDA device is available"],
    "forked_after_init": [
        "You can't initialize the GPU in a subprocess if the parent process already did it"
    ],
    "shared_memory": ["No space left on device while making a shared memory block"],
    "not_gpu_setup": [
        "RuntimeError: expected device cuda:1 but got device cpu",
        "ValueError: Boxes and scores must be on the same device",
        NO_OPERATOR + "device=cpu (supported: {'cuda'})",
    ],
}


@pytest.mark.parametrize(("cause", "log"), [(c, log) for c, logs in FIRST.items() for log in logs])
def test_the_cause_comes_first(cause, log):
    assert names(log)[:1] == [cause]


@pytest.mark.parametrize(
    ("cause", "log"),
    [
        ("library_mismatch", "AssertionError: CUDA is not available"),
        ("machine_fault", "RuntimeError: No CUDA GPUs are available"),
        ("gpu_contention", "INTERNAL: no supported devices found for platform CUDA"),
        ("driver_mismatch", "FAILED_PRECONDITION: DNN library initialization failed."),
        ("duplicate_gpu", "NCCL error in: a.cpp:9, unhandled cuda error, NCCL version 2.4.8"),
        ("exclusive_mode", "InternalError: Failed to create session."),
        ("own_out_of_memory", "detect: ./src/cuda.c:40: check_error: Assertion `0' failed."),
        ("driver_mismatch", "RuntimeError: Could not start the CUDA renderer"),
    ],
)
def test_an_ambiguous_message_has_the_cause_among_its_first_three(cause, log):
    assert cause in names(log)[:3]


@pytest.mark.parametrize(
    "log",
    [
        ADVICE,
        "WARNING (SelectGpuId()) Not in compute-exclusive mode.",
        "[WARNING] NVIDIA Inference is only supported on Ampere and newer architectures",
        "test error: 0.12\nNo GPU found, using the CPU",
        "mean error: 0.2\nCompiling kernels for compute capability 86",
        "ValueError: the settings have no gpu_ids key",
        "ValueError: the batch size must be a multiple of the number of GPUs",
        "ModuleNotFoundError: No module named 'yaml'\n(torch_cuda) $",
        "RuntimeError: failed to load checkpoint\nusing cuda device",
        "RuntimeError: cannot parse config\ngpusession: the job failed with exit code 1 on GPU 0",
        "RuntimeError: The file is empty.\nGPU 0: 0 errors",
    ],
)
def test_a_log_that_only_speaks_of_the_gpu_has_no_cause(log):
    assert names(log) == []


def test_advice_and_guesses_do_not_hide_the_error():
    assert names(ADVICE + "CUDA error: invalid device ordinal")[0] == "visibility"
    assert names("Not Enough GPU memory? DNN library is not found")[0] == "library_mismatch"
