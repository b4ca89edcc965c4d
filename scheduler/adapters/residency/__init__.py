"""Which adapters this server holds in host memory, and which are pinned."""
