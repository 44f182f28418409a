"""Where entries are kept: a folder, and a server behind it."""
