"""The rules that every compiled kernel is held to, and the exceptions."""

from tests.kernels.compiled.models import MODELS

SHARED_MEMORY = 99 << 10  # that a program may have on every GPU from sm_80 on
LEAST_VECTOR_SHARE = 0.5
GATHERING = ("adjust_logits",)  # It reads single logits, at the tokens that a row has seen or lists.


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
    if can_load_vectors and report.vector_share < LEAST_VECTOR_SHARE:
        broken.append("narrow loads")
    return broken
