"""Files as runs of bytes: reading them in pieces, and writing them whole or not at all."""
