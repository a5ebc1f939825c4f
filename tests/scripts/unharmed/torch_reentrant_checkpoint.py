from common import model, train
from torch.utils.checkpoint import checkpoint

net = model()
train(net, lambda x: checkpoint(net, x, use_reentrant=True))
