"""Runs Python and the command line in processes of their own."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)  # of code, in a page


def execute(*command, status=0, **options):
    options = {"capture_output": True, "text": True, "timeout": 280, **options}
    done = subprocess.run([str(word) for word in command], **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def python(code, *arguments, **options):
    """The program's standard output. TVM would spend seconds importing PyTorch into it."""
    program = f"import sys; sys.modules['torch'] = None\n{textwrap.dedent(code)}"
    return execute(sys.executable, "-c", program, *arguments, **options).stdout


def command_line(*arguments, **options):
    done = execute(sys.executable, "-m", "tvm_ext", *arguments, **options)
    assert "Traceback" not in done.stderr
    return done
