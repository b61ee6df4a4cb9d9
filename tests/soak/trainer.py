"""Trains for ever, and prints a digest of its parameters after each round."""

import hashlib
import itertools
import json
import os
import sys
import time

import zwerm
from training.toy import adam, backward, batch, flat, model

node = int(sys.argv[1])
net = model(seed=0, ballast=200_000)
optimizer = zwerm.Optimizer(adam(net), os.environ["RUN"], min_members=3)
for step in itertools.count():
    began, before = time.monotonic(), optimizer.round
    loss = backward(net, batch(node, step, 256))
    try:
        optimizer.step(samples=256, loss=loss)
    except zwerm.Error as error:
        print(json.dumps({"began": began, "error": str(error)}))
    if optimizer.round != before:
        digest = hashlib.sha1(flat(net).numpy()).hexdigest()
        had = {"round": optimizer.round, "members": optimizer.members}
        print(json.dumps({**had, "digest": digest, "loss": loss}))
    time.sleep(0.2)
