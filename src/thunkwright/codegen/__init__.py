"""The kernel language, and the element maths that is written in it once for every lane count."""
