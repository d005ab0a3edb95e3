# Each `runbook` is a section of pd's documentation.
# Set the TTFT and ITL thresholds to what your users need. A threshold is exact if it is a histogram bucket boundary.
groups:
  - name: pd
    rules:
      - alert: PdNoRouter
        expr: absent(pd_queued_requests)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No router of pd answers Prometheus.
          runbook: docs/operating/alerts.md#pdnorouter

      - alert: PdNoDecodeNode
        expr: pd_nodes{role="decode", state="ready"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The router {{ $labels.instance }} has no decode node, and can answer nothing.
          runbook: docs/operating/alerts.md#pdnodecodenode

      # Errors that are the client's fault, such as a prompt that is too long, do not count.
      - alert: PdRequestsFailing
        expr: |
          sum by (job) (
            rate(pd_rejections_total{
              reason=~"no_decode_node|attempts_failed|engine_error|router_stopping|internal"
            }[5m])
          ) > 0.01 * sum by (job) (rate(pd_requests_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of requests fail by the cluster's fault.
          runbook: docs/operating/alerts.md#pdrequestsfailing

      - alert: PdBadChecksums
        expr: increase(pd_bad_checksums_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: KV reached {{ $labels.instance }} damaged.
          runbook: docs/operating/alerts.md#pdbadchecksums

      - alert: PdTargetDown
        expr: up{job=~"pd(-.*)?"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer Prometheus."
          runbook: docs/operating/alerts.md#pdtargetdown

      - alert: PdRouterWorkerDown
        expr: pd_router_worker_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Worker {{ $labels.worker }} of the router at {{ $labels.instance }} does not answer."
          runbook: docs/operating/alerts.md#pdrouterworkerdown

      # This does not fire for a cluster that runs without prefill nodes on purpose, because it never had one.
      - alert: PdNoPrefillNode
        expr: |
          pd_nodes{role="prefill", state="ready"} == 0
            and max_over_time(pd_nodes{role="prefill", state="ready"}[1d]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The router {{ $labels.instance }} has lost its last prefill node.
          runbook: docs/operating/alerts.md#pdnoprefillnode

      - alert: PdNodeWithoutRouter
        expr: pd_node_routers == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.role }} node {{ $labels.instance }} has joined no router.
          runbook: docs/operating/alerts.md#pdnodewithoutrouter

      # Every router counts the same lost node, so their counts must not be added.
      - alert: PdNodesKeepDying
        expr: max by (job) (increase(pd_nodes_lost_total[30m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: Three or more nodes were lost in half an hour.
          runbook: docs/operating/alerts.md#pdnodeskeepdying

      - alert: PdPromptCrashesNodes
        expr: sum by (job) (increase(pd_rejections_total{reason="prompt_crashes_nodes"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A prompt is refused because nodes died while they computed it.
          runbook: docs/operating/alerts.md#pdpromptcrashesnodes

      - alert: PdPoolFull
        expr: sum by (job) (rate(pd_rejections_total{reason="pool_full"}[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Requests keep getting a 429 for lack of room.
          runbook: docs/operating/alerts.md#pdpoolfull

      - alert: PdPreempting
        expr: rate(pd_node_preemptions_total[5m]) * 60 > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs out of pages more than once a minute."
          runbook: docs/operating/alerts.md#pdpreempting

      - alert: PdBottleneck
        expr: max by (job, pool) (avg_over_time(pd_bottleneck[15m])) > 0.8
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests keep waiting for {{ $labels.pool }}.
          runbook: docs/operating/alerts.md#pdbottleneck

      - alert: PdSlowFirstToken
        expr: histogram_quantile(0.95, sum by (job, le) (rate(pd_first_token_seconds_bucket[5m]))) > 8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p95 of the time to the first token is {{ $value | humanizeDuration }}.
          runbook: docs/operating/alerts.md#pdslowfirsttoken

      - alert: PdSlowTokens
        expr: histogram_quantile(0.95, sum by (job, le) (rate(pd_token_gap_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p95 of the gap between tokens is {{ $value | humanizeDuration }}.
          runbook: docs/operating/alerts.md#pdslowtokens

      # This allows time for a rolling upgrade, and ignores a cluster that was never exact, as with the reference backend.
      - alert: PdNotExact
        expr: pd_exact == 0 and max_over_time(pd_exact[1d]) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Seeded requests to {{ $labels.instance }} may no longer repeat bit for bit.
          runbook: docs/operating/alerts.md#pdnotexact
