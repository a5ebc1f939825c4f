import torch
from common import model, train

train(model(), context=lambda: torch.autocast("cpu"))
