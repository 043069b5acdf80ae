"""Its compiler prints the error, and Python raises only that the build failed."""

# status = "compile_error"
# reason = "error: .*total"

import subprocess

subprocess.run(["cc", "-fsyntax-only", "-xc", "-"], input=b"float f(void) { return total; }", check=True)
