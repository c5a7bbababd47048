"""Our checkpoint format, the importers of others, and models built from them."""
