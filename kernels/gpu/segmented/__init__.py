"""The kernels that lora.py launches. Each token reads its own adapter, at its own rank."""
