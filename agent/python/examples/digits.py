"""Learn scikit-learn's digits on several agents, each of which sees its own shard.

It is an ordinary PyTorch script. Each line that was added names zwerm in a comment.
Run it once for each shard:

    zwerm local up --dir /tmp/lab --nodes 4
    for k in 0 1 2 3; do
        ZWERM_AGENT=/tmp/lab/n$k/agent.sock python digits.py --shard $k --shards 4 &
    done; wait

With --gossip, each mixes with its neighbours only. --gossip choco also sends far less.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

import zwerm  # zwerm


def main() -> None:
    parser = argparse.ArgumentParser(description="Learn handwritten digits.")
    parser.add_argument("--shard", type=int, default=0)
    parser.add_argument("--shards", type=int, default=4)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--gossip", metavar="CODEC", nargs="?", const="none")
    args = parser.parse_args()

    # One seed for all, so that every member starts from the same weights.
    torch.manual_seed(0)
    torch.set_num_threads(1)
    pixels, digits = load_digits(return_X_y=True)
    images = torch.tensor(pixels / 16, dtype=torch.float32)
    labels = torch.tensor(digits)
    test, train = torch.randperm(len(labels)).tensor_split([360])
    # A shard holds only some of the digits, so no member could learn all ten alone.
    by_digit = train[labels[train].argsort(stable=True)]
    mine = by_digit.tensor_split(args.shards)[args.shard]

    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    if args.gossip:
        run, codec, size = f"digits-{args.gossip}", args.gossip, args.shards
        member = zwerm.Sharing(model, run, args.shard, codec, min_members=size)  # zwerm
    else:
        member = zwerm.Averager(model, "digits", min_group_size=args.shards)  # zwerm

    for step in range(1, args.steps + 1):
        batch = mine[torch.randint(len(mine), (32,))]
        loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        member.step()  # zwerm
        if step % 250 == 0 or step == args.steps:
            right = model(images[test]).argmax(1) == labels[test]
            sent = f"sent {member.total_data} bytes, " if args.gossip else ""
            accuracy = right.float().mean()
            print(f"shard {args.shard}, step {step}: {sent}accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()
