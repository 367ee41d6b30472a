"""What a pipeline asks of CUDA itself."""

import gc

import torch

from workunits.engines.torch_common import prepare_process

_CONTEXT_BYTES = 500_000_000  # which torch's own count leaves out


def problem(capability: tuple[int, int] | None) -> str | None:
    """Why torch can't compute on the visible card, with the remedy; or None if it can."""
    try:
        prepare_process("cuda")
    except (AssertionError, RuntimeError) as error:  # A CPU build of torch raises the first.
        cause = str(error).splitlines()[0]
        return f"torch {torch.__version__} can't compute on it ({cause}). {_remedy(capability)}"
    return None


def _remedy(capability: tuple[int, int] | None) -> str:
    install = "pip install --force-reinstall --index-url https://download.pytorch.org/whl"
    older = f"{install}/cu126 'torch<2.15'"
    if capability is not None and capability < (7, 5):
        return f"Install a build for older cards: {older}"
    if torch.version.cuda is None:
        return f"Install a CUDA build: {install}/cu130 torch"
    return (
        f"Upgrade the NVIDIA driver to one for CUDA {torch.version.cuda}, or install a build for "
        f"older drivers: {older}"
    )


def limit_memory(most_bytes: int) -> None:
    """Going over then raises an error. Unlimited, Windows would crawl on in system memory."""
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(min(1, max(0, most_bytes - _CONTEXT_BYTES) / total))


def peak_bytes() -> int:
    return torch.cuda.max_memory_reserved() + _CONTEXT_BYTES


def release() -> None:
    """Give back what the last unit used, and start measuring afresh."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def name() -> str:
    return torch.cuda.get_device_name()
