"""The threads on which callers' work is done, so that it never holds up the event loop."""
