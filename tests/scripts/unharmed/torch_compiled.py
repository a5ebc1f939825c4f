import torch
from common import model, train

net = model()
net[0] = torch.compile(net[0], backend="aot_eager", fullgraph=True)
train(net)
