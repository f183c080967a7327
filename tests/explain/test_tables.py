"""The libraries' error tables, and the wrappers in which programs print their rows."""

import pytest

from gpusession import explain
from gpusession._explain.causes import CHECKS
from gpusession._explain.decoding import BLOCK
from gpusession._explain.tables.libraries import LIBRARIES
from gpusession._explain.tables.meanings import FIXES, WEIGHTS
from gpusession._explain.tables.rows import rows

from .test_explain import names

WRAPPERS = {
    "cuda": "CUDA failure: {}",
    "cublas": "cuBLAS error: {}",
    "cudnn": "cuDNN error: {}",
    "cufft": "cuFFT error: {}",
    "curand": "cuRAND error: {}",
    "cusolver": "cuSOLVER error: {}",
    "cusparse": "cuSPARSE error: {}",
    "nccl": "NCCL error: {}",
    "nvml": "NVML error: {}",
    "nvrtc": "NVRTC error: {}",
    "nvjitlink": "nvJitLink error: {}",
    "xid": "NVRM: Xid (PCI:0000:3b:00): {}, pid=77",
}
TABLES = sorted({library.table for library in LIBRARIES})


@pytest.mark.parametrize("table", TABLES)
def test_every_row_is_found_by_number_name_and_message(table):
    for row in rows(table):
        # A harmless error's number may have been that of a failure in an older version.
        wrapped = (*row.numbers[: row.meaning != "harmless"], *row.names, *row.messages)
        logs = [WRAPPERS[table].format(word) for word in wrapped] + list(row.distinctive)
        if table != "xid":  # "NCCL timeout", like most names of an Xid, is too common to count.
            logs += [f"step 3 ended in {name}." for name in row.names if name != "ncclTimeout"]
        for log in logs:
            found = names(log)
            if WEIGHTS[row.meaning]:
                assert next(iter(WEIGHTS[row.meaning])) in found[:2], log
            else:
                assert found == [], log


def test_every_meaning_is_used_and_names_real_causes():
    assert {row.meaning for table in TABLES for row in rows(table)} == WEIGHTS.keys()
    assert set(FIXES) <= WEIGHTS.keys()
    assert {cause for weights in WEIGHTS.values() for cause in weights} == CHECKS.keys()


PRINTED = {
    "machine_fault": [
        "NVML works, but cuInit returned 999",
        "cuInit returned 802",
        "GPU is lost",
        "pynvml.NVMLError_GpuIsLost",
        "nvmlDeviceGetHandleByIndex(2) failed: Unknown Error",
        "nvmlInit returned 15",
        "[812.4] NVRM: Xid (PCI:0000:3b:00 GPU-I:02): 95, pid=9",
        "NVRM: Xid (0000:3b:00): 999, pid=9",
        "XidCriticalError: Xid=48 on Device=GPU-1",
        "health check: Xid 79 detected",
        "CUDA_ERROR_ECC_UNCORRECTABLE",
        "cuda runtime error (39) at THCGeneral.cpp:50",
        "cudaGetDeviceCount() failed. Status: unknown error",
    ],
    "driver_mismatch": [
        "cuInit returned 803",
        "cuInit returned 804",
        "Check failed: error == cudaSuccess (35 vs. 0)",
        "Check failed: cudaSuccess == status (0 vs. 35)",
        "[TRT] [E] 6: CUDA initialization failure with error: 35",
        "CudaAPIError: [222] Call to cuLinkAddData",
        "cudaGetDeviceCount returned 35",
        "Did you run some cuda functions that might have already set an error? Error 804",
        "NVMLError: 18",
        "cuDNN failure 3005",
    ],
    "arch_mismatch": [
        "CUDA failure 209 ; GPU=0",
        "CUDA error at main.cu:12 code=209",
        "called `Result::unwrap()` on an `Err` value: DriverError(CUDA_ERROR_NO_BINARY_FOR_GPU)",
        "Check failed: status == CUDNN_STATUS_SUCCESS (6 vs. 0)",
        "cuBLAS API failed with status 8",
        "nvJitLinkError: ERROR_ARCH_MISMATCH (13)",
        "[Cuda] Error in launch: 209",
    ],
    "library_mismatch": [
        "cuInit returned 34",
        "CUDNN failure 1002",
        "CuDNNError: cuDNN Error: CUDNN_STATUS_VERSION_MISMATCH",
        "NVRTCError: NVRTC_ERROR_BUILTIN_OPERATION_FAILURE (7)",
    ],
    "visibility": [
        "cuInit returned 100",
        "cudaSetDevice(3) failed: 101",
        "Cuda Error in allocate: 100",
        "pynvml.NVMLError_NoPermission",
    ],
    "forked_after_init": [
        "CUDA failed with error initialization error",
        "Check failed: e == cudaSuccess (3 vs. 0)",
        "ggml_cuda_init: failed to initialize CUDA: initialization error",
        "src/vector.cu: 25: initialization error",
        "LogicError: cuMemAlloc failed: not initialized",
    ],
    "exclusive_mode": ["CUDA Runtime Error(46)", "Triton Error [CUDA]: device busy or unavailable"],
    "duplicate_gpu": ["NCCL error in: group.cpp:12, invalid usage", "ncclCommInitRank returned 5"],
    "shared_memory": ["NCCL error in: group.cpp:12, unhandled system error"],
    "not_gpu_setup": [
        "GPUassert: misaligned address add.cu 40",
        "NVRM: Xid (PCI:0000:3b:00): 31, pid=9",
        "cudaStreamSynchronize(stream) returned 710",
    ],
}


@pytest.mark.parametrize("cause", PRINTED)
def test_an_error_is_found_in_the_wrappers_of_real_programs(cause):
    assert {log: names(log)[:1] for log in PRINTED[cause]} == {
        log: [cause] for log in PRINTED[cause]
    }


@pytest.mark.parametrize(
    "log",
    [
        "cuInit returned 0",
        "max CUDA error: 1.2e-7",
        "CUDA error: no error",
        "if (status == cudaErrorNoDevice) {",
        "cudaGetDeviceCount returned 4 devices",
        "cuDNN error: 0\nOSError: [Errno 22] Invalid argument",
        "sqlite3.OperationalError: out of memory",
        "txid: 79 detected",
        "Failed to allocate a block: No space left on device",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING: 3, NCCL_TIMEOUT=1",
        "Uncorrectable ECC errors: 0",
        "CUDA test failed: 0, passed: 35",
        "cuda: 1 failed, 3 passed",
    ],
)
def test_what_only_resembles_an_error_is_ignored(log):
    assert explain(log) == []


def test_the_evidence_names_an_error_that_was_given_by_number():
    assert "209 from CUDA, which is cudaErrorNoKernel" in explain("CUDA error 209")[0].evidence


def test_a_number_is_not_cut_at_the_end_of_a_block():
    log = b"\ncuInit returned 209\n"
    for cut in (10, len(log) - 3, len(log) - 2):
        assert explain(b"." * (BLOCK - cut) + log + b"." * 5000) == explain(log)
