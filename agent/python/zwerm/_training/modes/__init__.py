"""The training modes: what each does at a step, averages, and does with the mean."""
