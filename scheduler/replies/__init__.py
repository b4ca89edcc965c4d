"""Parts a chat's reply into reasoning, text and tool calls."""
