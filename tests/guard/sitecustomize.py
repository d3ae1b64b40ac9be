"""Python runs this at its start, since the guard puts this folder on the path of each process that a test starts."""

import importlib.util
import os
import sys

# Under the name that the tests import it by, so that a process has one guard and not two.
_path = os.path.join(os.path.dirname(os.path.dirname(__file__)), "loopback.py")
_spec = importlib.util.spec_from_file_location("tests.loopback", _path)
sys.modules[_spec.name] = _module = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_module)
