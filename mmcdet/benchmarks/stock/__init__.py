"""The baselines, from Detectron2's own modules."""
