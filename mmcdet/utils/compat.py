"""Workarounds for the newest Python and PyTorch, each with its reason."""

import multiprocessing
import sys

# Since 3.14, Python starts workers from a fork server. They then import everything again, die on
# SIGTERM before a run can save, and outlive a run that is killed. Only Linux forks safely.
WORKERS = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")


class _ScriptStandIn:
    """PyTorch 2.16 has no `torch.jit.script`, which Detectron2 and fvcore call on import as a mere
    speed-up. This waits for their import, since loading PyTorch sooner would slow `--help` down."""

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name in ("fvcore.nn", "detectron2.modeling"):
            import torch

            vars(torch.jit).setdefault("script", lambda function, *_, **__: function)


sys.meta_path.insert(0, _ScriptStandIn())
