"""Prints results, each with its target."""

import platform
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def print_machine(model: str = MODEL) -> None:
    cpuinfo = Path("/proc/cpuinfo").read_text().splitlines()
    fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in cpuinfo)}
    generation = f"family {fields.get('cpu family', '?')}, model {fields.get('model', '?')}"
    print(f"{fields.get('model name', platform.machine())} ({generation}); {model} in bfloat16")


def print_result(name: str, figures: str, target: str = "", met: bool = True) -> None:
    verdict = f"  [target {target}: {'met' if met else 'MISSED'}]" if target else ""
    print(f"{name:<50}{figures}{verdict}", flush=True)
