"""Open-vocabulary object detection from boxes and captions."""
