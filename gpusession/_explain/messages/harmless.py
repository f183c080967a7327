"""Messages that hold the words of a failure, though the program goes on. They are cut out first."""

from .rule import expand

PHRASES = expand(
    (
        # TensorFlow looks for these on import, even where no GPU is wanted.
        "Could not <load dynamic|dlopen> library '<libcudart|cudart64_|libnvinfer|nvinfer|libcupti"
        "|cupti>",
        "dlerror: lib<cudart|nvinfer|nvinfer_plugin|cupti>.so{so}: cannot open shared object file",
        "dlerror: <cudart64_|cupti64_|nvinfer> .. not found",
        "Cannot dlopen some TensorRT libraries",
        # PyTorch tries another plan, and torchvision does without its image reader.
        "Plan failed with a cudnnException ... CUDNN_STATUS_NOT_SUPPORTED",
        "Failed to load image Python extension: ... <cannot open shared|undefined symbol: _ZN>",
        # DeepSpeed accepts a different minor version.
        "does not match the version torch was compiled with {version} but since the APIs",
        # llama.cpp tries again with less, and does without pinned memory.
        "cudaMalloc failed: out of memory ... failed to allocate compute buffers .. compute buffer "
        "allocation failed, retrying",
        "failed to allocate {size} of pinned memory: out of memory",
        # vLLM chooses another way to compute attention.
        "Cannot use FA version ... compute capability",
        # DeepSpeed says which of its optional kernels it would not build.
        "NVIDIA Inference is only supported on <Ampere|Pascal> and newer",
        # Kaldi would prefer an exclusive card.
        "Not in compute-exclusive mode",
        # ColabFold puts this guess before every error.
        "Not Enough GPU memory?",
        # This is advice.
        "If you <get|see|encounter> 'CUDA error: .. errors",
        "if you <run|are running> out of",
        "<avoid|prevent|cause|lead to|result in> <CUDA OOM|CUDA out of memory|GPU out of memory>",
        # This is the program's source code, as a traceback shows it.
        "if '<CUDA |CUDA error: >out of memory' in",
        "except <torch.|torch.cuda.|cupy.cuda.memory.|cp.cuda.memory.>OutOfMemoryError",
    )
)
