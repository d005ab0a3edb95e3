"""`pd launch` runs a cluster on many hosts, from one TOML file, over ssh.

A *member* is one router or node of the cluster. The *launcher* is the command on the operator's machine, and an *agent*
is what ssh runs for it on each host.

`command` parses the flags. `schema` checks the cluster file's keys, and `cluster_file` turns it into a plan: each
host's members, with their settings and ports. `actions` then starts, stops or restarts them, or follows their logs.

An action works on `hosts`, which has one `session` for each host. A session runs the command that `ssh` builds, sends
commands to the host's `agent`, and waits for each reply; `messages` defines both. Settings and secrets travel in those
messages, and never in a command line. All that the launcher prints goes through `console`.

Of the files here, only `command` imports `agent`. The agent imports some of the others, so they must not import it.
"""
