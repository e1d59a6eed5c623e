"""Maps a missing module to the optional extra that installs it."""

from semlink.errors import UnavailableError

_MODULES_BY_EXTRA = {
    "train": ("datasets", "matplotlib", "pytorch_msssim", "rapidfuzz", "sacrebleu"),
    "compare": ("av",),
    "bench": ("aiohttp", "litserve", "psutil"),
}


def explain_missing_module(error: ModuleNotFoundError) -> Exception:
    """Return an error that names the extra to install, or `error` itself if no extra provides the module."""
    module_name = (error.name or "").partition(".")[0]
    for extra, module_names in _MODULES_BY_EXTRA.items():
        if module_name in module_names:
            return UnavailableError(
                f'this command requires {module_name}, from the extra "{extra}": run pip install "semlink[{extra}]", '
                f'or in a checkout pip install ".[{extra}]"',
                code="missing_extra",
            )
    return error
