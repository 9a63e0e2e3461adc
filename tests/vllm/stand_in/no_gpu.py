"""vLLM finds this through the entry point beside it, before it has a platform to import."""


def choose():
    return "no_gpu_platform.Platform"
