"""Lorakeet serves many LoRA fine-tunes from one copy of a model's weights.

`lorakeet.clients`, `lorakeet.lora` and `lorakeet.protos` are the Python API. The rest is internal.
"""

__version__ = "0.1.0"
