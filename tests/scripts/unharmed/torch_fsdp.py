from common import model, process_group, train
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

with process_group():
    net, mesh = model(), init_device_mesh("cpu", (1,))
    for part in (*net, net):
        fully_shard(part, mesh=mesh)
    train(net)
