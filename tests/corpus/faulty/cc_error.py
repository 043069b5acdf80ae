"""Its compiler prints the error, and Python raises only that the build failed."""

# status = "compile_error"
# reason = "<stdin>:1:\\d+: error: .{1,30}total"

import subprocess

subprocess.run(["cc", "-fsyntax-only", "-xc", "-"], input=b"float f(void) { return total; }", check=True)
