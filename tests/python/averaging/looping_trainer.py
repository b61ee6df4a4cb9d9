"""Averages an array in a loop, and prints each step's outcome as JSON.

looping_trainer.py VALUES [COMPUTE_SECONDS]
"""

import json
import os
import random
import sys
import time

import numpy as np

import zwerm
from harness.waiting import simulate_compute

array = np.zeros(int(sys.argv[1]), np.float32)
averager = zwerm.Averager([array], os.environ["RUN"])
while True:
    value = random.randrange(1 << 20)
    array[:] = value
    step = {"began": time.monotonic(), "expected": value}
    try:
        result = averager.step(gather=str(value).encode())
    except zwerm.Error as error:
        step["error"] = str(error)
    else:
        mean = np.mean([int(given) for given in result.gathered.values()])
        step |= {"id": result.id, "members": result.members}
        step["expected"] = float(np.float32(mean))
    step["ended"] = time.monotonic()
    print(json.dumps({**step, "low": float(array.min()), "high": float(array.max())}))
    if sys.argv[2:]:
        simulate_compute(float(sys.argv[2]))
