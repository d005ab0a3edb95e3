"""`--dry-run`: the commands, and the ports for a firewall. It connects to no host."""

import shlex

from pd.config import as_variables, flag, variable
from pd.launch.cluster import ClusterPlan
from pd.launch.console import say
from pd.launch.messages import SETTINGS, MemberSpec

_CALLERS = {"port": "clients", "control_port": "nodes", "status_port": "monitoring", "kv_port": "prefill nodes"}


def dry_run(cluster: ClusterPlan) -> None:
    say("# Each host's agent gets its settings, the secret and any API key on standard input.")
    for host in cluster.hosts:
        say()
        say(shlex.join(host.login.command()))
        for member in host.members:
            say(f"#   {member.name}: {shlex.join(_equivalent(member))}")

    rows = [("host", "address", "TCP port", "bound to", "of", "dialled by")]
    for host in cluster.hosts:
        for member, port in host.ports():
            rows.append((host.name, host.address, str(port.number), port.bind, member.name, _CALLERS[port.key]))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    say()
    for row in rows:
        say(f"# {'  '.join(map(str.ljust, row, widths))}".rstrip())


def _equivalent(member: MemberSpec) -> list[str]:
    """The command that would start the same process by hand."""
    kind = SETTINGS[member.role]
    defaults = as_variables(kind, {name: field.default for name, field in kind.model_fields.items()})
    words = ["pd", member.role]
    for name, field in kind.model_fields.items():
        text = member.variables[variable(name)]
        if name != "api_key" and text != defaults[variable(name)]:
            words += [flag(name)] if field.annotation is bool else [flag(name), text]
    return words
