"""Text encoders, class names and the concepts of captions."""
