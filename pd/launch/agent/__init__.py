"""The part of `pd launch` that runs on each host.

ssh runs `pd launch --agent`, which is `main`. The agent reads the launcher's commands on standard input, and `events`
writes its replies, its heartbeats and the members' log lines to standard output. Before anything starts, `checks` tries
the host's model, memory, addresses and ports.

The agent lives only as long as its ssh connection, so it does not run members itself. It starts a `supervisor` process
for each, which restarts its member after a crash and writes its `logs`:

    sshd -> agent -> supervisor -> router or node

A supervisor exits with the agent unless it has been detached. A later agent, of `--stop` or `--restart`, finds the
supervisors through `pid_locks` and controls them with signals. So a host keeps no state but a directory of locks and
logs, and no daemon listens on it.
"""
