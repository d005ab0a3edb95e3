"""Runs a router, or one of its workers, with the settings in its environment."""

from functools import partial

from pd.config.settings import RouterSettings
from pd.runtime.process import run_service
from pd.runtime.router_workers import WorkerContext
from router.service import run_router

if __name__ == "__main__":
    worker = WorkerContext.from_environment()
    run_service(worker.name if worker else "router", RouterSettings, partial(run_router, worker=worker))
