"""Teaching a pretrained OWL."""
