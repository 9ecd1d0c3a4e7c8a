"""Actors that are written in Python. Each has a thread, with an asyncio loop of its own."""
