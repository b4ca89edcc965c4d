"""Adapters by name, from their folders to shared memory.

The registry orders the work of three parts, and knows each only by its interface:

    catalog/     which names exist, and each one's versions
    blobs/       the files themselves
    residency/   what this server holds in memory
"""
