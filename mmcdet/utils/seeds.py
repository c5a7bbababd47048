"""Seeds that depend on what is drawn, not on the order in which things run."""

from mmcdet.utils.files import digest


def derive_seed(*parts: int | str) -> int:
    return int(digest(*parts)[:15], 16)
