"""Runs the C command inside Python. It is installed in place of the executable bin/tensorweld."""

import importlib
import os
import signal
import sys

signal.signal(signal.SIGINT, signal.SIG_DFL)
command = importlib.import_module("tensorweld._command")
sys.exit(command.run([os.fsencode(word) for word in sys.argv]))
