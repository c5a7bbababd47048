"""AlignDet: ATSS with attentive masking. It plugs into mmcdet through an entry point."""

# Importing these fills the registries that configs choose from.
from aligndet import atss, method  # noqa: F401
