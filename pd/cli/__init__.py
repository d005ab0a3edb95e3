"""The `pd` command.

`entry` is the console script. It makes sure of UTF-8 and calls `main`, which builds each subcommand's flags from the
declarations of its settings, and merges the flags with variables and a settings file.

- `pd router`, `pd prefill` and `pd decode` put their settings into the environment and exec the service's package. The
  command line therefore imports no service, and no torch.
- `pd serve` (`serve`) checks what it can, and then supervises a router and its nodes as child processes.
- `pd status` and `pd drain` (`admin`), and `pd probe` (`probe`), are clients of a running router.
- `pd launch` and `pd bench` have packages and parsers of their own, which are imported only when they are run.

A StartupError from any of them becomes one line on standard error, and exit status 1.
"""
