"""Python runs this at its start, since the guard puts this folder on the path of each process that a test starts."""

import os
import runpy

runpy.run_path(os.path.join(os.path.dirname(os.path.dirname(__file__)), "loopback.py"))
