"""From a chat to token ids, in such a way that a user's text never becomes a control token."""
