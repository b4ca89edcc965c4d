"""The scheduler process: owns every request, page and adapter. Internal."""
