"""Running the command inside the test's own process, for tests in which a real process is not the point."""

import contextlib
import io
import json
import logging
from unittest import mock

import pytest

from evolve import cli


def evolve(*arguments, status=0):
    """Standard output, or with status 2 the error."""
    output, errors = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(errors),
        mock.patch.object(logging.getLogger("evolve"), "handlers", [cli.terminal.notices]),
        mock.patch.object(cli.terminal.notices, "to_stdout", False),
        pytest.raises(SystemExit) as ended,
    ):
        cli.execute([str(argument) for argument in arguments])
    assert ended.value.code == status, output.getvalue() + errors.getvalue()
    return (errors if status == 2 else output).getvalue()


def shown(*arguments):
    return json.loads(evolve("show", *arguments, "--json"))
