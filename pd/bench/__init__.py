"""`pd bench`, a load generator that measures the TTFT, ITL, throughput and goodput of any OpenAI-compatible server.

`command` is the entry point. It reads the flags (`options`), and builds a workload (`workloads`), either from fixed
lengths or from a trace (`traces`). `servers` then finds out which requests each server accepts, and warms it up.

`experiment` gives the servers their trials in turn. A trial (`trial`) runs the whole workload against one server at one
load: a request rate (open loop), or a number of concurrent clients (closed loop). Each request goes through `client`,
which timestamps the chunks of its stream. `slo` decides whether a request missed, and with `--goodput`, which rate to
try next. `progress` shows the trial as it runs.

`results` holds every request's times, and saves them as JSON after each trial. `summary` computes statistics from those
records alone, so `report` and `plot` give the same output for a saved file as for a live run.

The flags and the saved results say "first token" for TTFT, "gap" for ITL, and "targets" for the SLO.
"""
