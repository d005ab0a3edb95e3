"""The settings of every command, and the features that a process reports.

`settings.py` declares each setting once, as a field of a pydantic class. The field's name gives its flag, its PD_*
variable and its TOML key, and its docstring is its help text. Each command uses one class, and shared fields
live in base classes.

A field's rules stand beside it, as annotations from `rules.py`: which other setting it needs, whether all ranks must
share it, its default on a GPU, and whether a vLLM prefill node can honour it. So a new setting is one new field, and
one row in docs/reference/settings.md.

`loading.py` merges flags, variables and the file into one frozen instance, and turns an instance back into variables
for a child process. `compatibility.py` then checks the rules between settings, before anything is downloaded or loaded.

`capabilities.py` names the features that /capabilities answers for.
"""
