"""CUDA code could not be compiled, or an extension was built without it."""

from ..causes import ARCH, DRIVER, LIBRARY, OWN_CODE, OWN_MEMORY, VISIBILITY
from .rule import Rule

RULES = (
    # The toolkit is missing, incomplete or too old, or does not accept the host's compiler.
    Rule(
        {LIBRARY: 80},
        (
            "unsupported <Microsoft Visual Studio|clang> version",
            "nvcc fatal : <Cannot find compiler|Unknown option|Host compiler|Failed to preprocess"
            "|Path to libdevice>",
            "nvcc fatal : Value .. is not defined for option 'std",
            "CUDA compiler ... is not able to compile a simple test program",
            "CMakeCUDACompilerId.cu' failed",
            "<Could not find|Unable to run|Failed to find|error invoking|No such file or "
            "directory:> ~ nvcc",
            "nvcc <compiler not found|is required but not found|version could not be determined>",
            "Could NOT find CUDAToolkit",
            "CUDA_TOOLKIT_ROOT_DIR not found",
            "<Cannot find the env|Unable to locate the> <CUDA_PATH|CUDA SDK>",
            "CUDA could not be found on your system",
            "CUDA <|Toolkit |runtime >{version} is <unsupported|not supported|too old>",
            "<CUDA|cuDNN|NCCL> version <is |>too old",
            "<Error:|ERROR]> ~ requires <CUDA|cuDNN|NCCL> <|version ><=|>{version}",
            "need newer version of nvJitLink",
            "undefined reference to '<cuda|__cuda|cublas|cudnn|cusparse|nccl>",
            "error: identifier '<cuda|CUDA_|CUBLAS_|CUDNN_|__nv_> .. is undefined",
        ),
    ),
    # A framework looked for one of the toolkit's libraries, or for its own layer above them.
    Rule(
        {LIBRARY: 78, VISIBILITY: 30},
        (
            "library {lib} not found",
            "failed to open <nvvm|nvrtc|cudart|cublas>",
            "Could not <find|load> {lib} library",
            "{lib} <cannot|could not> be loaded",
            "Failed to load NCCL <from path|symbol>",
            "Could not find module '{lib}",
            "CUDA environment is not correctly set up",
            "You enabled cuDNN, but we aren't able to use it",
            "pygpu was configured but could not be imported",
            "version of <pygpu|libgpuarray> .. <is too old|is not in sync>",
            "version of your CUDA header does not match",
            "No supported GPU compute capabilities found",
            "Could not find <|registered >compiler for platform CUDA",
            "UNKNOWN: JIT compilation failed",
        ),
    ),
    # An extension that finds no toolkit or no card as it is built leaves its CUDA code out.
    Rule(
        {LIBRARY: 63, VISIBILITY: 36},
        (
            "implementation for device cuda:{n} not found",
            "<Error:|ERROR]> ~ <compiled|built> without <CUDA|GPU|cuDNN|NCCL>",
            "<Error:|ERROR]> ~ not <compiled|built> with <CUDA|GPU|cuDNN|NCCL>",
            "<XGBoost|Paddle> ~ not compiled with <CUDA|GPU|NCCL>",
            "<Error:|ERROR]> ~ <GPU|CUDA> <|support >is not enabled",
            "Cannot use GPU because you have installed CPU version",
            "Device API <cuda|gpu> is not enabled",
            "GPU use was not compiled in",
            "no registered Platform called 'CUDA'",
            "module 'faiss' has no attribute 'StandardGpuResources'",
        ),
        "Install a build with CUDA support, or build it again where nvcc and a GPU are visible.",
    ),
    # The program goes on after these, so a plain failure later in the log comes first.
    Rule({LIBRARY: 53}, ("Failed to load custom C++ ops", "cannot compile with cuDNN")),
    # Either the build left the operator's CUDA kernel out, or the operator has none.
    Rule(
        {LIBRARY: 60, OWN_CODE: 46},
        ("Could not run .. with arguments from the '<CUDA|SparseCUDA>' backend",),
    ),
    # xFormers lists why each of its kernels was refused, and some need a newer card in any case.
    Rule({LIBRARY: 94}, ("xFormers wasn't <build|built> with CUDA support",)),
    # These say that a build failed, and yield to whatever says why.
    Rule(
        {LIBRARY: 48, ARCH: 40, OWN_CODE: 36},
        (
            "nvcc <compilation|preprocessing> of ... failed",
            "nvcc<|.exe>' failed with exit",
            "nvcc <fatal|error> :",
            "detected in the compilation of ... .cu",
            "FAILED: .. .cuda.o",
            "Error building extension '<fused_|transformer|quantizer|bias_act|upfirdn>",
            "Error building extension ~ cuda",
            "cpp_extension.py ... Error compiling objects for extension",
            "No operator found for 'memory_efficient_attention",
        ),
    ),
    Rule(
        {LIBRARY: 46, OWN_CODE: 34},
        (
            "Error: No module named <cupy|pycuda|nvidia.cu>",
            "Error: No module named ~ <_cuda|{n}_cuda>",
            "DLL load failed while importing ~ cuda",
        ),
    ),
    # The library's choice of kernels depends on the card, the build and the inputs.
    Rule({ARCH: 48, OWN_CODE: 46, LIBRARY: 44}, ("No available kernel. Aborting execution",)),
    Rule(
        {OWN_MEMORY: 46, LIBRARY: 44, OWN_CODE: 42, ARCH: 36},
        ("Could not find any implementation for node",),
    ),
    Rule(
        {LIBRARY: 50, DRIVER: 40, VISIBILITY: 38},
        ("GpuArrayException: .. Error loading library",),
    ),
)
