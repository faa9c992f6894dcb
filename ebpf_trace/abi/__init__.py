"""How a library lays out the objects behind its handles, found from its file."""
