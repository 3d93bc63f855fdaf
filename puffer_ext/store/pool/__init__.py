"""The frame pool: each distinct frame once, as it is or as a pixel record."""
