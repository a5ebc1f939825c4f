import torch
from common import model, process_group, train

with process_group():
    train(torch.nn.parallel.DistributedDataParallel(model(), gradient_as_bucket_view=True))
