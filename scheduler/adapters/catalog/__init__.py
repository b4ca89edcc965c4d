"""The registered names, and the stored files that each one stands for."""
