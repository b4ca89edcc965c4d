"""What each stage does. A stage is a function of a `Bench` and a `Report`, and runs in a process of its own."""
