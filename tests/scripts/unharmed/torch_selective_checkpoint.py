from functools import partial

import torch
from common import model, train
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

net, aten = model(), torch.ops.aten
kept = [aten._to_copy.default, aten.amax.default, aten.clone.default]
contexts = partial(create_selective_checkpoint_contexts, kept)
run = partial(checkpoint, net, use_reentrant=False, context_fn=contexts)
train(net, run, partial(torch.autocast, "cpu", cache_enabled=False))
