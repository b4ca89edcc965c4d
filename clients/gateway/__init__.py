"""An OpenAI-compatible HTTP API in front of a Lorakeet server. The routes are public; these modules are not."""
