"""Finding and decoding pictures and videos, and caching what is read."""
