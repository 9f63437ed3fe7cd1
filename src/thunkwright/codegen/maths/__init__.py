"""The arithmetic behind `elements`: branch-free vector code, written once for every lane count and target."""
