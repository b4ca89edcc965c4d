"""Chats: the format that a model or an adapter was trained on, and writing a chat's messages in it."""
