"""Gives a cluster's members the secret and the API keys: the only things that the operator's variables may supply."""

import os
from dataclasses import replace

from pd.config import ENV_PREFIX, ClusterSettings, KeySettings, load_settings, variable
from pd.folders import cache_directory
from pd.launch.cluster import ClusterPlan
from pd.launch.console import say
from pd.launch.messages import MemberSpec
from pd.secret import SECRET_VARIABLE, load_secrets

API_KEY = variable("api_key")


def drop_variables(*kept: str) -> list[str]:
    """So that nothing that this process reads or starts depends on them unawares. Returns those that were set."""
    names = [name for name in sorted(os.environ) if name.upper().startswith(ENV_PREFIX) and name not in kept]
    return [name for name in names if os.environ.pop(name)]


def with_credentials(cluster: ClusterPlan) -> ClusterPlan:
    kept = [variable("cache_dir")]
    kept += [] if cluster.secret_file else [SECRET_VARIABLE]
    kept += [] if cluster.hosts[0].members[0].variables[API_KEY] else [API_KEY]
    if ignored := drop_variables(*kept):
        say(f"ignoring {', '.join(ignored)}: settings come from {cluster.file}")

    added = {SECRET_VARIABLE: _secret(cluster)}
    if keys := load_settings(KeySettings, {}).api_key:
        say(f"the API key is from {API_KEY}")
        added[API_KEY] = ",".join(keys)

    def entrust(member: MemberSpec) -> MemberSpec:
        return member.model_copy(update={"variables": member.variables | added})

    hosts = (replace(host, members=tuple(map(entrust, host.members))) for host in cluster.hosts)
    return replace(cluster, hosts=tuple(hosts))


def _secret(cluster: ClusterPlan) -> str:
    settings = load_settings(ClusterSettings, {"secret_file": cluster.secret_file})
    if cluster.secret_file is not None or os.environ.get(SECRET_VARIABLE):
        say(f"the secret is from {cluster.secret_file or SECRET_VARIABLE}")
    else:
        folder = cache_directory(settings.cache_dir) / "launch" / cluster.name
        settings = ClusterSettings(cache_dir=folder)
        say(f"the secret is kept in {folder / 'secret'}")
    return " ".join(load_secrets(settings, []))
