"""The tests of `make test-exhaustive`: slow ones, most of which repeat a check for more families or back ends."""

import re

PATTERNS = (
    # Triton's interpreter
    r"tests/kernels/.*triton-float16",
    r"tests/models/test_families.py::test_triton\[(?!phi3|olmo3)",
    r"tests/server/test_forms.py::test_triton",
    r"tests/(server/test_vision|loading/test_quantized|models/test_qwen3).py::.*\[triton",
    # The pretend GPU, and the rehearsal for a real one
    r"tests/gpu/test_replays.py::test_(sliding_layers|recurrent_layers|convolutions)",
    r"tests/gpu/test_steady_state.py::test_(a_family\[(?!qwen3_5)|a_quantized_base\[(?!fp8))",
    r"tests/scripts/gpu_check/test_stages.py::test_(models|tune)",
    # A server for each family
    r"tests/server/test_families.py::test_every_form_matches_peft\[(?!qwen3\])",
    r"tests/server/test_mixtures.py::test_every_layout_in_one_batch\[(?!qwen3_moe|gpt_oss)",
    r"tests/server/test_forms.py::test_reference",
    r"tests/server/test_real_model.py::test_exports_to_other_formats",
    # A server for each guide
    r"tests/docs/test_guides.py::.*\[(?!canary|agent)",
)


def is_exhaustive(test_id):
    return any(re.match(pattern, test_id) for pattern in PATTERNS)
