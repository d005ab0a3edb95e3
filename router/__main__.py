"""Runs a router with the settings in its environment."""

from pd.config.settings import RouterSettings
from pd.runtime.process import run_service
from router.service import run_router

if __name__ == "__main__":
    run_service("router", RouterSettings, run_router)
