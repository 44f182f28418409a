"""The bytes and tables of a payload. Nothing here imports torch."""
