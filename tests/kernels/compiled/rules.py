"""The rules that every compiled kernel is held to, and the exceptions."""

from tests.kernels.compiled.models import MODELS
from tests.kernels.compiled.reports import VECTOR_BYTES

SHARED_MEMORY = 99 << 10  # that a program may have on every GPU from sm_80 on
LEAST_VECTOR_SHARE = 0.5
GATHERING = ("adjust_logits",)  # It reads single logits, at the tokens that a row has seen or lists.
# For Hopper's products from registers, Triton copies bytes of weights to shared memory 8 at a time.
SHORTER_VECTORS = {("product", 90): 8}


def violations(report):
    """Returns the rules that one variant breaks."""
    broken = []
    if report.shared > SHARED_MEMORY:
        broken.append("too much shared memory")
    if report.dtype != "float32":
        if report.spilled > 0:
            broken.append("spills")
        if report.scalar_products > 0:
            broken.append("a product without tensor cores")
    can_load_vectors = MODELS[report.model].is_aligned and report.kernel not in GATHERING
    vector_bytes = SHORTER_VECTORS.get((report.kernel, report.architecture), VECTOR_BYTES)
    if can_load_vectors and report.vector_share(vector_bytes) < LEAST_VECTOR_SHARE:
        broken.append("narrow loads")
    return broken
