# Every GPU of this machine, or what torchrun or Slurm has started. They share each batch.
defaults:
  - default
  - _self_

strategy: ddp
devices: ${oc.decode:${oc.env:LOCAL_WORLD_SIZE,${oc.env:SLURM_NTASKS_PER_NODE,auto}}}
num_nodes: ${oc.decode:${oc.env:GROUP_WORLD_SIZE,${oc.env:SLURM_NNODES,"1"}}}
