"""The gated delta rule, which interface.py defines. `rule.py` launches the kernels of the other files."""
