"""`explain`, on logs written for these tests, and on public ones where they are at hand."""

from __future__ import annotations

import json
import re
import textwrap
import time
import tracemalloc
from pathlib import Path

import pytest

from gpusession._explain import explain, explain_stream
from gpusession._explain.causes import CHECKS, FIXES
from gpusession._explain.decoding import BLOCK
from gpusession._explain.messages import FAILURES
from gpusession.errors import GpuSessionWarning, InvalidRequestError
from testbed.lab import ROOT

PUBLIC = ROOT.parent / "shared" / "logs.jsonl"

OLD_OOM = (
    "RuntimeError: CUDA out of memory. Tried to allocate {} (GPU 1; 15.78 GiB total capacity; "
    "{} already allocated; {} free; {} reserved in total by PyTorch)"
)
NEW_OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total "
    "capacity of 79.15 GiB of which {} is free. {} Of the allocated memory {} is allocated by "
    "PyTorch, and 120.00 MiB is reserved by PyTorch but unallocated."
)
OWN = "Including non-PyTorch memory, this process has {} memory in use."
CAPPED = NEW_OOM.format("70.10 GiB", OWN.format("8.40 GiB") + " 9.00 GiB allowed;", "7.70 GiB")
CROWDED = NEW_OOM.format(
    "1.02 GiB", "Process 41 has 68.00 GiB memory in use. " + OWN.format("10.10 GiB"), "9.40 GiB"
)
GEMM = (
    "Successfully opened dynamic library libcublas.so.10.0\n"
    "Created TensorFlow device (/device:GPU:0 with 9800 MB memory) -> physical GPU (name: {})\n"
    "failed to run cuBLAS routine: CUBLAS_STATUS_EXECUTION_FAILED\nBlas GEMM launch failed"
)
HANDLE = "failed to create cublas handle: CUBLAS_STATUS_ALLOC_FAILED"
TF_OOM = "ran out of memory trying to allocate 1.20GiB (rounded to 1288490240)"
LLAMA_OOM = "allocating 900.00 MiB on device 0: cudaMalloc failed: out of memory"

CASES = [
    ("gpu_contention", CROWDED),
    ("gpu_contention", OLD_OOM.format("20.00 MiB", "1.10 GiB", "9.50 MiB", "1.20 GiB")),
    ("gpu_contention", f"totalMemory: 8.00GiB freeMemory: 310.20MiB\n{TF_OOM}"),
    ("gpu_contention", f"Created device /device:GPU:0 with 212 MB memory\n{TF_OOM}"),
    ("gpu_contention", f"Started server with target: grpc://localhost:2223\n{HANDLE}"),
    ("gpu_contention", "Out of memory allocating 4,096 bytes (allocated so far: 0 bytes)."),
    ("own_out_of_memory", CAPPED),
    ("own_out_of_memory", OLD_OOM.format("512.00 MiB", "14.10 GiB", "90.00 MiB", "14.50 GiB")),
    ("own_out_of_memory", OLD_OOM.format("64.00 GiB", "1.10 GiB", "3.00 GiB", "1.20 GiB")),
    (
        "own_out_of_memory",
        NEW_OOM.format("1.02 GiB", "Process 41 has 78.10 GiB memory in use.", "77.20 GiB"),
    ),
    ("own_out_of_memory", f"totalMemory: 8.00GiB freeMemory: 7.60GiB\n{TF_OOM}"),
    ("arch_mismatch", GEMM.format("GeForce RTX 3090")),
    ("arch_mismatch", "torch 1.9.0+cu102 on NVIDIA A100\nCUDNN_STATUS_NOT_INITIALIZED"),
    ("arch_mismatch", "launch returned CUDA error 209 in step"),
    ("library_mismatch", GEMM.format("GeForce RTX 2080 Ti")),
    ("library_mismatch", "ImportError: libcusparse.so.12: undefined symbol: __nvJitLinkAddData"),
    ("library_mismatch", "Loaded runtime CuDNN library: 9.1.0 but source was compiled with: 9.3.0"),
    (
        "driver_mismatch",
        "cuInit: CUDA_ERROR_NO_DEVICE\nkernel version 535.5.0 does not match DSO version",
    ),
    (
        "exclusive_mode",
        "| 30W / 250W | 150MiB / 11178MiB | 0% E. Process |\ncublasSgemm failed (1)",
    ),
    ("exclusive_mode", "CUDA error: CUDA-capable device(s) is/are busy or unavailable"),
    ("forked_after_init", "CUDARuntimeError: cudaErrorInitializationError: initialization error"),
    ("visibility", "failed call to cuInit: UNKNOWN ERROR (303)"),
    ("duplicate_gpu", "ncclInvalidUsage\nDuplicate GPU detected : rank 3 and rank 1"),
    ("machine_fault", "CUDA error: unspecified launch failure\nNVRM: Xid (PCI:0000:3b:00): 79,"),
    ("shared_memory", "ncclSystemError\nError while creating shared memory segment /dev/shm/n"),
    ("shared_memory", "Bus error (core dumped)"),
    ("arch_mismatch", "OutOfResources: out of resource: shared memory, Required: 131072"),
    ("driver_mismatch", "ptxas application ptx input, line 9; fatal : Unsupported .version 8.4;"),
    ("library_mismatch", "ptxas a.ptx; fatal : Unsupported .version 8.4; current version is '8.2'"),
    ("library_mismatch", "step.cu:4:10: fatal error: cusparse_v2.h: No such file or directory"),
    ("library_mismatch", "./train: libcudart.so: cannot open shared object file"),
    ("own_out_of_memory", f"using device CUDA0 (NVIDIA L4) - 22000 MiB free\n{LLAMA_OOM}"),
    ("gpu_contention", f"using device CUDA0 (NVIDIA L4) - 310 MiB free\n{LLAMA_OOM}"),
    ("gpu_contention", f'total="22.0 GiB" available="3.1 GiB"\n{LLAMA_OOM}'),
    ("own_out_of_memory", f"xFormers can't load C++/CUDA extensions.\n{LLAMA_OOM}"),
    ("not_gpu_setup", f"block: [4,0,0], thread: [9,0,0] Assertion `i < n` failed.\n{HANDLE}"),
]

HEALTHY = """\
Could not load dynamic library 'libcudart.so.11.0'; dlerror: libcudart.so.11.0: cannot open shared
object file: No such file or directory
Could not load dynamic library 'libnvinfer.so.7'; dlerror: libnvinfer.so.7: cannot open shared
Unable to register cuBLAS factory: Attempting to register factory for plugin cuBLAS
Could not find cuda drivers on your machine, GPU will not be used.
TF-TRT Warning: Could not find TensorRT
successful NUMA node read from SysFS had negative value (-1)
Created device /device:GPU:0 with 512 MB memory: name: RTX 3090, compute capability: 8.6
Allocator (GPU_0_bfc) ran out of memory trying to allocate 2.10GiB with freed_by_count=0. The
caller indicates that this is not a failure
Plan failed with a cudnnException: Descriptor Failed cudnn_status: CUDNN_STATUS_NOT_SUPPORTED
Failed to load image Python extension: 'libc10_cuda.so: cannot open shared object file'
Installed CUDA version 12.4 does not match the version torch was compiled with 12.1 but since the
APIs are compatible, accepting this combination
ggml_cuda_host_malloc: failed to allocate 512.00 MiB of pinned memory: out of memory
Cannot use FA version 2 as FA2 is only supported on devices with compute capability >= 8
Lower the batch size to avoid CUDA out of memory errors, or if you run out of VRAM.
NCCL INFO NET/Plugin: Could not find libnccl-net.so
NCCL WARN Failed to open libibverbs.so[.1]
| 30W / 250W | 11000MiB / 11178MiB | 99% E. Process |
"""


def wrapped(log, width=23):
    return "\n".join(
        line[start : start + width]
        for line in log.split("\n")
        for start in range(0, len(line), width)
    )


def prefixed(log, prefix):
    return textwrap.indent(log, prefix)


def docker_records(log):
    lines = wrapped(log).splitlines(keepends=True)
    return "\n".join(json.dumps({"log": line, "stream": "stderr"}) for line in lines)


def notebook(output, source='if "CUDA out of memory" in str(e):\n    print("]", "\\")'):
    cell = {
        "cell_type": "code",
        "outputs": [{"output_type": "stream", "text": output.splitlines(keepends=True)}],
        "source": source.splitlines(keepends=True),
    }
    note = {"cell_type": "markdown", "source": 'On "a T4" it said: no kernel image is available'}
    return {"cells": [note, cell, note], "metadata": {}, "nbformat": 4}


SAVED = {
    "crlf": lambda log: log.replace("\n", "\r\n"),
    "bom": lambda log: log.encode("utf-8-sig"),
    "utf-16": lambda log: log.encode("utf-16"),
    "utf-16-le": lambda log: log.encode("utf-16-le"),
    "utf-16-be": lambda log: log.encode("utf-16-be"),
    "utf-16-be-with-mark": lambda log: f"\ufeff{log}".encode("utf-16-be"),
    "powershell": lambda log: wrapped(log, 80).replace("\n", "\r\n").encode("utf-16"),
    # The bytes of these quotation marks and of this ellipsis include ASCII.
    "utf-16-with-punctuation": lambda log: log.replace(" ", " \u201c\u2026").encode("utf-16"),
    "after-a-hole": lambda log: bytes(5000) + log.encode(),
    "appended": lambda log: b"start\n" + log.encode("utf-16"),
    "colour": lambda log: log.replace(" ", "\x1b[0m \x1b[1;31m"),
    "colour-wrapped": lambda log: wrapped(log.replace(" ", "\x1b[0m \x1b[1;31m")),
    "joined": lambda log: prefixed(log, "[rank1]: ").replace("\n", " "),
    "wrapped": wrapped,
    "wrapped-narrow": lambda log: wrapped(log, 7),
    "wrapped-rank": lambda log: prefixed(wrapped(log), "[rank12]: "),
    "wrapped-time": lambda log: prefixed(wrapped(log), "2025-03-04T10:11:12.1234567Z 3: "),
    "wrapped-ray": lambda log: prefixed(wrapped(log), "\x1b[36m(Worker pid=77)\x1b[0m "),
    "boxed": lambda log: prefixed(wrapped(log), "│ ").encode("utf-16"),
    "invalid": lambda log: log.encode().replace(b" ", b"\xff \xc3"),
    "surrogate": lambda log: "\udcff" + log,
    "quoted": lambda log: prefixed(wrapped(log), "> "),
    "quoted-rank": lambda log: prefixed(wrapped(log), "> > [rank1]: "),
    "record": lambda log: json.dumps({"level": "error", "message": wrapped(log)}),
    "record-of-any-kind": lambda log: json.dumps({"job": {"stderr": wrapped(log)}}, indent=2),
    "record-with-ranks": lambda log: json.dumps({"err": prefixed(wrapped(log), "[rank1]: ")}),
    "record-with-a-list": lambda log: json.dumps({"msg": "failed", "trace": log.split("\n")}),
    "record-cut-short": lambda log: json.dumps({"message": wrapped(log) + "\x1b"})[:-4],
    "docker": docker_records,
    "docker-with-times": lambda log: prefixed(docker_records(log), "2025-03-04T10:11:12Z "),
    "docker-cut-short": lambda log: docker_records(log + "\nthe end")[:-25],
    "docker-in-utf-16": lambda log: docker_records(log).encode("utf-16"),
    "notebook-cut-short": lambda log: json.dumps(notebook(wrapped(log)), indent=1)[:-45],
    "notebook": lambda log: json.dumps(notebook(wrapped(log)), indent=1),
    "notebook-on-one-line": lambda log: json.dumps(notebook(wrapped(log))),
    "notebook-coloured": lambda log: json.dumps(notebook(log.replace(" ", "\x1b[0;31m "))),
}


def names(log):
    return [cause.cause for cause in explain(log)]


@pytest.mark.parametrize(("cause", "log"), CASES, ids=range(len(CASES)))
def test_the_cause_comes_first(cause, log):
    assert names(log)[0] == cause


@pytest.mark.parametrize("form", SAVED)
def test_every_way_to_save_a_log_gives_the_same_answer(form):
    for log in (HEALTHY, *(log for _, log in CASES)):
        assert explain(SAVED[form](log)) == explain(log)


@pytest.mark.parametrize(
    "log", ["", HEALTHY, "KeyError: 'loss'", bytes(range(256)) * 50], ids=range(4)
)
def test_nothing_is_said_of_a_log_with_no_gpu_failure(log):
    assert explain(log) == []


def test_an_ambiguous_message_lists_causes_with_different_checks():
    causes = explain(HANDLE)
    assert {"gpu_contention", "own_out_of_memory"} <= {cause.cause for cause in causes}
    assert len({cause.check for cause in causes}) == len(causes)


def test_no_more_than_four_causes_are_listed():
    assert len(explain(f"{HANDLE}\nCUDA unknown error\nncclInvalidUsage\nSignal 7 (SIGBUS)")) == 4


def test_a_bare_failure_gets_candidates_that_a_known_error_replaces():
    assert len(names("RuntimeError: CUDA error: something new")) == 4
    assert set(names("RuntimeError: CUDA error: out of memory")) == {
        "gpu_contention",
        "own_out_of_memory",
    }


@pytest.mark.parametrize("indent", [None, 1])
def test_only_the_outputs_of_a_notebook_count(indent):
    source = 'print("CUDA error: out of memory \\"]")\n' * 30_000  # It spans several blocks.
    assert explain(json.dumps(notebook("done\n", source), indent=indent)) == []
    assert explain(json.dumps(notebook(CAPPED, source), indent=indent)) == explain(CAPPED)


def test_a_source_that_is_one_long_string_does_not_count():
    cell = {"cell_type": "code", "source": 'print("CUDA error: out of memory")\n' * 100_000}
    assert explain(json.dumps({"cells": [cell]})) == []
    cell["outputs"] = [{"text": CAPPED}]
    assert explain(json.dumps({"cells": [cell]})) == explain(CAPPED)


@pytest.mark.parametrize("form", ["record", "record-of-any-kind", "docker"])
def test_json_may_be_cut_anywhere_by_the_end_of_a_block(form):
    saved = SAVED[form](CROWDED).encode()
    for cut in range(1, len(saved), len(saved) // 10):
        log = b"-" * (BLOCK - cut - 1) + b"\n" + saved
        assert explain(log) == explain(CROWDED), cut


def test_a_record_may_be_longer_than_a_block():
    for shift in range(8):  # The blocks end at each place in an escape.
        message = "x" * shift + "\x1b\n" * (BLOCK // 6) + wrapped(CROWDED)
        assert explain(json.dumps({"message": message})) == explain(CROWDED), shift


@pytest.mark.parametrize(
    "line",
    [
        r'"C:\Users\me\train.py" says: {}',
        '{{"step": oops}} {}',
        '{{"a": ' * 5000 + '"{}"',
        '{{"n": ' + "9" * 5000 + ', "error": "{}"}}',
    ],
    ids=["windows-path", "no-value", "too-deep", "huge-number"],
)
def test_a_line_that_json_refuses_is_still_read(line):
    assert explain(line.format(HANDLE)) == explain(HANDLE)


def test_pieces_may_be_cut_inside_a_character():
    saved = CROWDED.replace(" ", " \u2026").encode("utf-16")
    assert explain_stream(bytes([byte]) for byte in saved) == explain(CROWDED)


def test_text_that_was_added_to_utf_16_in_another_encoding_causes_a_warning():
    with pytest.warns(GpuSessionWarning, match="starts as UTF-16"):
        explain("start\n".encode("utf-16") + CROWDED.encode())


def test_the_same_words_are_quoted_once():
    assert explain("CUDA error: out of memory")[0].evidence == '"CUDA error: out of memory"'


@pytest.mark.parametrize(
    ("log", "causes"),
    [
        (CROWDED.replace("2.00 GiB", "131062.02 GiB"), ["arch_mismatch", "not_gpu_setup"]),
        (CAPPED.replace("2.00 GiB", "more than 1EB memory"), ["arch_mismatch", "not_gpu_setup"]),
        (TF_OOM.replace("1.20GiB", "3.64TiB"), ["not_gpu_setup"]),
        ("Out of memory while trying to allocate 4000000000000 bytes.", ["not_gpu_setup"]),
        ("Out of memory allocating 8,000,000,000,000 bytes (allocated so far:", ["not_gpu_setup"]),
        (CAPPED.replace("2.00 GiB", "200.00 GiB"), ["own_out_of_memory", "gpu_contention"]),
    ],
    ids=range(6),
)
def test_only_a_size_that_no_card_has_points_to_a_wrong_build_or_a_bug(log, causes):
    assert names(log) == causes


@pytest.mark.parametrize(
    "log",
    [
        "assert torch.cuda.is_available()\n       ^^^^^^^^^^^^^^^^^^^^^^^^^\nAssertionError",
        '    assert torch.cuda.is_available(), "no luck"\nAssertionError: no luck',
        "    assert torch.cuda.device_count() > 0\nAssertionError",
        "    assert len(tf.config.list_physical_devices('GPU')) > 0\nAssertionError",
        "ValueError: torch.cuda.is_available() should be True but is False.",
    ],
    ids=range(5),
)
def test_a_programs_own_check_for_a_gpu_points_to_visibility(log):
    assert names(log)[0] == "visibility"


def test_a_check_that_a_traceback_only_shows_beside_another_error_does_not_count():
    assert names("      3 assert torch.cuda.is_available()\n----> 4 log[0]\nKeyError: 0") == []


def test_a_cap_is_fixed_by_a_larger_one():
    first = explain(CAPPED)[0]
    assert "9.00 GiB allowed" in first.evidence
    assert "reached its cap" in first.fix


def test_every_phrase_is_found_and_leads_to_its_cause():
    values = {"n": 7, "size": "2.00 GiB", "version": "12.4", "capability": "8.6", "sm": 86}
    values |= {"major": 12, "lib": "cublas", "so": ".12", "header": "cudnn.h"}
    for rule in FAILURES:
        for phrase in rule.phrases:
            message = re.sub(r"\{(\w+)\}", lambda field: str(values[field[1]]), phrase)
            message = message.replace(" ~ ", " some words ")
            assert next(iter(rule.weights)) in names(f"x {message} x"), phrase


def test_a_long_log_is_searched_for_the_same_phrases_as_a_short_one():
    for padding in range(4):
        for _, log in CASES[padding::4]:
            assert explain("epoch done\n" * 2000 + "x" * padding + "\n" + log) == explain(log)


def test_an_exception_is_read_with_its_notes_and_chain():
    inner, outer = RuntimeError("step failed"), ValueError("training failed")
    inner.__notes__ = [CROWDED]
    outer.__cause__, inner.__context__ = inner, outer
    assert names(outer)[0] == "gpu_contention"


def test_an_exception_that_cannot_be_printed_is_known_by_its_type():
    class NVMLError_LibRmVersionMismatch(Exception):
        __notes__ = 5

        def __str__(self):
            raise RuntimeError

    assert names(NVMLError_LibRmVersionMismatch()) == ["driver_mismatch"]


def test_a_path_is_refused():
    with pytest.raises(InvalidRequestError, match="text of a log"):
        explain(Path("train.log"))


def test_a_message_may_straddle_two_blocks():
    for cut in range(1, len(CROWDED), 41):
        log = b"-" * (BLOCK - cut) + CROWDED.encode() + b"-" * 5000
        assert explain(log) == explain(CROWDED)


@pytest.mark.parametrize(
    "start",
    [b"", b'{"message": "', b'{"nbformat": 4, "text": "'],
    ids=["plain", "record", "notebook"],
)
def test_one_long_line_takes_bounded_memory(start):
    tracemalloc.start()
    try:
        causes = explain_stream([start, *[b" " * BLOCK] * 64, HANDLE.encode()])
        assert tracemalloc.get_traced_memory()[1] < 24 * BLOCK
    finally:
        tracemalloc.stop()
    assert causes == explain(HANDLE)


@pytest.mark.parametrize(
    "unit", ["9", "\n[1", "\x1b[1", "undefined symbol: ", "Tried to allocate 1 GiB "]
)
def test_repetition_does_not_slow_the_search(unit):
    start = time.process_time()
    explain("CUDA out of memory. Tried to allocate " + unit * (BLOCK // len(unit)))
    assert time.process_time() - start < 5


def test_the_page_names_every_cause():
    page = (ROOT / "docs" / "troubleshooting.md").read_text()
    assert CHECKS.keys() == FIXES.keys()
    for cause in CHECKS:
        assert f"`{cause}`" in page


@pytest.mark.skipif(not PUBLIC.exists(), reason="the public logs are not here")
def test_public_logs():
    for report in map(json.loads, PUBLIC.read_text().splitlines()):
        found = names(report["log"])
        assert report["cause"] in found[: 1 if report["log_is_decisive"] else 3], report["id"]
        for form, save in SAVED.items():
            assert names(save(report["log"])) == found, (report["id"], form)
