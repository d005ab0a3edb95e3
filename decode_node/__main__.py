"""Runs a decode node with the settings in its environment."""

from functools import partial

from decode_node.role import DecodeRole
from decode_node.transfer import KVReceiver
from pd.config.settings import NodeSettings
from pd.node.startup import NodeKind, run_node
from pd.runtime.process import run_service

if __name__ == "__main__":
    run_service("decode", NodeSettings, partial(run_node, NodeKind("decode", DecodeRole, KVReceiver)))
