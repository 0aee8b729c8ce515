"""The installed Triton version, and the versions that Tileweld has been tested on."""

import triton

# Add a version after the GPU tests pass on it. On any other, the autotuner compares each non-portable configuration's
# output with a portable one's before using it.
VALIDATED_TRITON_VERSIONS = ("3.6.", "3.9.")


def get_triton_version() -> str:
    return triton.__version__


def is_validated_triton() -> bool:
    return triton.__version__.startswith(VALIDATED_TRITON_VERSIONS)
