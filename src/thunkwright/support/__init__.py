"""What any layer may need: forks, cancelling, whole files, and knowing which compiler this is."""
