"""Each library that has a table, and the wrappers in which programs print its errors.

A wrapper names the library and says that it failed, and the error follows it. Each is a word and
a regular expression for the rest, both in squeezed text. The word makes the search fast.
"""

from typing import NamedTuple


class Library(NamedTuple):
    title: str
    table: str
    #: A regular expression for the start that its names share, which some bindings leave out.
    prefix: str
    wrappers: dict[str, str]
    has_older_numbers: bool = True


_FAILED = r"(?:error|fail(?:ure|ed))"
_ARGUMENTS = r"(?:\([^;]{0,160}?\))?"
# The rest of a function's name, and then how the call ended.
_CALL = rf"\w{{0,40}}?{_ARGUMENTS}:?(?:{_FAILED}|returned|resultsin|err(?=[:=]))"
_KIND = r"[_:)\]]?(?:runtime|driver|api|call|library|kernel|launch|init(?:iali[sz]ation)?){0,3}"
# Caffe and MXNet print a comparison, and then the two numbers.
_COMPARED = r"success(?:(?=\(\d{1,4}vs)|==\w{1,40}\(0vs\.)"
_RUNTIME_CALLS = (
    "malloc|free|mem(?:cpy|set|get|pool)|get(?:device|last)|set(?:device|valid)|device(?:syn|res"
    "|get|set|ena|can)|stream|event|launch|host|func|ipc|graph|peek|(?:runtime|driver)get|thread"
)
_DRIVER_CALLS = (
    "ctx device mem module launch stream event func link library graph ipc drivergetversion"
)


def _maths_library(title: str, calls: str) -> Library:
    word = title.lower()
    rest = rf"_?status(?:_{_COMPARED})?|{_KIND}{_FAILED}|(?:{calls}){_CALL}|\)"
    return Library(title, word, f"{word}_status_", {word: rest})


LIBRARIES = (
    Library(
        "CUDA",
        "cuda",
        "cuda_?error_?",
        {
            "cuda": rf"{_KIND}{_FAILED}(?:_t(?![a-z]))?|{_COMPARED}|(?:{_RUNTIME_CALLS}){_CALL}"
            r"|(?:runtime|driver)(?=\([a-z])|rtiniterr|rtinitfailure|exception"
            r"|(?:(?<=error\[cuda)\]|(?<=initializecuda)|(?<=unloading:cuda)|(?<=success:cuda)):"
            r"|(?<=error\()",
            "gpuassert": ":",
            "cudart": "error",  # vLLM
            "gpudrivererror": "",  # vLLM
            "deviceapifailed": "",  # bitsandbytes
            "gpuarrayexception": "",  # Theano
            "gpuapicall": r"\)?(?:\(-217\))?",  # OpenCV
            "alreadysetanerror": r"\?error",  # PyTorch
            "implicitinitializationongpu": r":\d{1,2}failed",  # TensorFlow
            "numberofgpusavailable": ":",  # Theano
            "thrust::system": r"::system_error.{0,80}?failed[a-z]{0,20}",
        },
    ),
    Library(
        "the CUDA driver",
        "cuda",
        "cuda_?error_?",
        {f"cu{call}": _CALL for call in _DRIVER_CALLS.split()}
        | {"cuinit": f"{_CALL}|:", "curesult": ""},
        has_older_numbers=False,
    ),
    _maths_library("cuBLAS", "create|lt|[sdhcz]?ge[mt]|set|destroy"),
    _maths_library("cuDNN", "create|conv|[gs]et|find|backend|batch|rnn|pool|destroy"),
    _maths_library("cuRAND", "create|generate|set"),
    _maths_library("cuSOLVER", "dn|sp|mg"),
    _maths_library("cuSPARSE", "create|sp|[sdczx]csr"),
    Library(
        "cuFFT",
        "cufft",
        "cufft_",
        {"cufft": rf"{_KIND}{_FAILED}|(?:plan|exec|make|create){_CALL}|_(?:{_COMPARED})?"},
    ),
    Library(
        "NCCL",
        "nccl",
        "nccl(?:_error_)?",
        {
            "nccl": rf"{_KIND}{_FAILED}|{_COMPARED}|(?:comm|all|group|send|recv|broad|get){_CALL}"
            r"|operation.{0,160}?failed|(?=unhandledcuda|(?:system|internal|remote)error"
            r"|invalid(?:argument|usage))"
        },
    ),
    Library(
        "NVML",
        "nvml",
        "nvml_error_",
        {
            "nvml": rf"{_KIND}{_FAILED}|(?:init|device|system){_CALL}|exception"
            r"|(?:(?<=initializenvml)|(?<=initializingnvml)|(?<=nvidianvml)|(?<=initnvml)):",
            "determinethedevicehandle": r"forgpu.{0,24}?:(?=[g-z])",  # nvidia-smi
        },
    ),
    Library("NVRTC", "nvrtc", "nvrtc_error_", {"nvrtc": rf"_?{_FAILED}|(?:compile|create){_CALL}"}),
    Library(
        "nvJitLink",
        "nvjitlink",
        "nvjitlink_error_",
        {"nvjitlink": rf"_?{_FAILED}|(?:add|complete|create){_CALL}"},
    ),
    Library(
        "the kernel driver",
        "xid",
        "robust_channel_",
        {
            # Without its spaces, "xid" is also the end of "txid" and "box id".
            "xid": r"(?<!sxid)\((?:pci:)?[\da-f]{4,8}:[\da-f:.]{2,10}(?:gpu-i:\d\d)?\)"
            r"|(?<![aot]xid)(?:critical)?error(?::xid)?|(?<=gpuxid)|(?<=nvrm:xid)|(?<=nvidiaxid)"
            r"|(?<![aot]xid)(?=[:=]?\d{1,3}[:,(]?(?:error|detected|occurred|ongpu|pid=))",
            "robust_channel_": "",
        },
    ),
)
