"""Every export inlines the CUDA launcher. The code is the evaluator's, whose rules read the inlined file."""

from ..evaluator.inlining import inline

__all__ = ["inline"]
