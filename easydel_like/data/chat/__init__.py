"""Chats: their messages, the template that renders them, and the turns to supervise."""
