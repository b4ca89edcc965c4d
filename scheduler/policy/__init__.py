"""What runs next, as plain data structures: no tensors, no I/O and no clock."""
