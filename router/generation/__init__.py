"""Connects an API to the cluster: a `Query` goes in, and the text of its choices comes out.

This layer belongs to no particular API. It corresponds to vLLM's `AsyncLLM`, with its input and output processors.

1. `input_processor.InputProcessor` validates a query, applies the sampling defaults, and makes a `TokenizedPrompt`
   of each prompt.
2. `generation.GenerationService` checks that the queue has room, has long prompts compressed if the cluster does that,
   and starts a `Generation`.
3. The `Generation` submits one request for each choice to the dispatcher, and collects their events.
4. One `output_processor.OutputProcessor` for each choice detokenizes its tokens, applies the stop strings, and parses
   reasoning and tool calls. It returns `ChoiceDelta`s, which the API formats.
"""
