"""Runs a router with the settings in its environment."""

from pd.config import RouterSettings
from pd.process import run_service
from router.service import run_router

if __name__ == "__main__":
    run_service("router", RouterSettings, run_router)
