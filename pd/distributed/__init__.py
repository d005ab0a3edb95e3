"""Tensor parallelism: a node of several processes, one for each rank.

Rank 0 has the scheduler and the connections to routers, and decides everything. The other ranks run its commands.

- `rank_info` tells a process which rank it is. `local_ranks` starts the other ranks of its host.
- `leader` is rank 0's end of the node's membership, and `follower` is every other rank's. Their base class, in
  `process`, sends heartbeats and ends the whole node when any rank is lost.
- `channel` carries commands and replies between rank 0 and one other rank, over an authenticated ZeroMQ socket.
  `messages` is for start-up and forward passes, and `transfer_messages` for KV. `envelope` frames them.
- `executor` broadcasts each forward pass to all ranks, and waits for their replies.
- `collectives` is the all-gather that the model's layers use, over gloo or NCCL.

Start-up: each follower sends Join, and rank 0 checks that the settings agree. It sends LoadModel with the smallest pool
that any rank has room for. Each rank loads, and replies ModelLoaded. Rank 0 checks that weights and arithmetic agree,
and sends InitProcessGroup. From then on the ranks can run collectives.

A node of one rank has no leader, channels or collectives. Its role still sends `transfer_messages` through the
RankHandler interface, so a role works the same way with any number of ranks.
"""
