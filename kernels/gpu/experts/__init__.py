"""A layer of routed experts: choosing them, and the grouped products that apply each token's own adapter."""
