"""Converts between text and token ids. Nodes see only token ids, so all of this happens in the router.

`model.ModelTokenizer` is the entry point. It loads a checkpoint's tokenizer, chat templates and stop tokens.

On the way in:

- `template_sources` finds the chat templates, and `chat_template` renders a chat with one.
- `tokenizing` tokenizes a client's text in bounded memory.
- `grammar` writes the grammar for structured output or a required tool call. Decode nodes compile it.

On the way out:

- `vocabulary` knows each token's bytes, and detokenizes incrementally.
- `parsers` finds stop strings, and splits the text into reasoning, content and tool calls.

Nothing here knows of HTTP or of the cluster.
"""
