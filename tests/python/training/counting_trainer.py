"""A model whose every weight is the number of its rounds, so that damage shows."""

import os

import torch

import zwerm


def train(size):
    """Trains for ever. Prints the first round that it commits after starting."""
    net = torch.nn.ParameterList([torch.zeros(size), torch.zeros(3)])
    inner = torch.optim.SGD(net.parameters(), lr=1)
    optimizer = zwerm.Optimizer(
        inner, os.environ["RUN"], model=net, min_members=3, checkpoint_every=1
    )
    has_started = False
    while True:
        before = optimizer.round
        for weights in net:
            assert (weights == before).all()
            weights.grad = -torch.ones_like(weights)
        optimizer.step()
        if not has_started and optimizer.members and optimizer.round == before + 1:
            has_started = True
            print("round", optimizer.round)
