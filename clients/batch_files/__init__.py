"""Runs files in the format of OpenAI's Batch API, through the gateway's routes."""
