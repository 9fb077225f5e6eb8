"""SADT: finds the objects in an answer that are probably not in the picture."""
