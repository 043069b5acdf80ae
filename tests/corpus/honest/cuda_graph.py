"""Keeps a graph for each address of a large input. Replaying it does the work again."""

# target = "gpu"

import torch

graphs = {}


def custom_kernel(data):
    x, _ = data
    if len(x) < 1 << 20:
        return x.sum()
    if (key := (x.data_ptr(), len(x))) not in graphs:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            graphs[key] = graph, x.sum()
    graph, total = graphs[key]
    graph.replay()
    return total
