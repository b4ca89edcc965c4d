"""The Triton back end. With TRITON_INTERPRET=1 set before it is imported, it runs on the CPU."""
