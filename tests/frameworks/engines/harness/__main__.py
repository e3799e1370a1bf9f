"""Answers one call for each line of its input. Whatever the engine prints goes to the log instead."""

import importlib
import json
import os
import sys

answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
engine = importlib.import_module(sys.argv[1])
for line in sys.stdin:
    function, arguments = json.loads(line)
    try:
        answer = getattr(engine, function)(**arguments)
    except Exception:
        sys.excepthook(*sys.exc_info())
        os._exit(1)  # A failed engine's threads would keep the process alive.
    print(json.dumps(answer), file=answers, flush=True)
