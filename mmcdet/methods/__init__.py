"""What trains a detector."""

# Importing these fills the registry that configs choose from.
import mmcdet.methods.mmc.method
import mmcdet.methods.owl.method  # noqa: F401
