"""The one exception that commands show without a traceback."""

import importlib.util

NO_DETECTRON2 = """Detectron2 is not installed, and it is not on PyPI. Run `make env` in a
checkout of mmcdet, which needs no compiler, or build it:
  pip install --no-build-isolation git+https://github.com/facebookresearch/detectron2.git"""


class UserError(Exception):
    """A fault in the user's input. The message names the file, the cause and the fix."""


def require_detectron2() -> None:
    if importlib.util.find_spec("detectron2") is None:
        raise UserError(NO_DETECTRON2)
